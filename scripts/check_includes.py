"""Rejects includes that go against the dependency table in docs/architecture.md."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

MAY_USE = {
    "common": {"common"},
    "coordinator": {"common", "coordinator"},
    "worker": {"common", "worker"},
    "client": {"common", "client"},
    "node": {"common", "coordinator", "worker", "client", "node"},
    # The binding also names the types that the client's and the node's headers expose.
    "python": {"common", "client", "node", "python"},
}
_FOLDERS = {*MAY_USE, "tests", "bench"}
_INCLUDE = re.compile(r'^\s*#\s*include\s*[<"](.+?)[>"]', re.MULTILINE)


def objection(file: str, include: str) -> str | None:
    folder, used = file.partition("/")[0], include.partition("/")[0]
    if folder not in MAY_USE:
        return None
    if ".." in include.split("/"):
        return "includes are written from the root"
    if used in _FOLDERS and used not in MAY_USE[folder]:
        return f"{folder}/ may not use {used}/"
    if used in ("gradweld", "grpc", "grpcpp") and not file.startswith("common/rpc/"):
        return "only common/rpc/ may use gRPC and the generated code"
    heavy = include.startswith(("grpc", "boost/asio")) or include.endswith(".grpc.pb.h")
    if heavy and not file.endswith(".cc"):
        return "gRPC and Asio stay out of headers"
    if used in ("torch", "ATen", "c10"):
        return "nothing links to libtorch"
    return None


def problems(files: list[str]) -> Iterator[str]:
    for file in files:
        for include in _INCLUDE.findall(Path(file).read_text()):
            if reason := objection(file, include):
                yield f"{file}: {include}: {reason}"


if __name__ == "__main__":
    sys.exit("\n".join(problems(sys.argv[1:])) or None)
