"""One rank of a job that has only gRPC and the .proto file: no gradweld package, and no torch.

    gradweld up &
    python examples/plain_grpc.py --rank 0 & python examples/plain_grpc.py --rank 1

It needs grpcio and grpcio-tools.
"""

import argparse
import array
import importlib
import os
import queue
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import grpc

PROTO = Path(__file__).parents[1] / "proto/gradweld/v1/gradweld.proto"

with tempfile.TemporaryDirectory() as folder:
    flags = [f"-I{PROTO.parent}", f"--python_out={folder}", f"--grpc_python_out={folder}"]
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *flags, PROTO], check=True)
    sys.path.append(folder)
    messages, services = map(importlib.import_module, ("gradweld_pb2", "gradweld_pb2_grpc"))


class Rank:
    def __init__(self, address: str, token: str, job: str, rank: int, world_size: int) -> None:
        self._channel = grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
        self._requests: queue.Queue[Any] = queue.Queue()
        self._replies = services.CoordinatorStub(self._channel).Collect(
            iter(self._requests.get, None), metadata=[("authorization", f"Bearer {token}")]
        )
        self.call(join={"job": job, "rank": rank, "world_size": world_size})

    def call(self, **request: Any) -> Any:
        self._requests.put(messages.CollectRequest(**request))
        return next(self._replies)

    def leave(self) -> None:
        self._requests.put(None)
        list(self._replies)


def floats(*values: float) -> dict[str, object]:
    data = array.array("f", values).tobytes()
    return {"dtype": "DTYPE_FLOAT32", "shape": [len(values)], "data": data}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--address", default=os.environ.get("GRADWELD_ADDRESS", "127.0.0.1:7411"))
    parser.add_argument("--job", default="plain-grpc")
    parser.add_argument("--rank", type=int, required=True)
    parser.add_argument("--world-size", type=int, default=2)
    args = parser.parse_args()
    config = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    token = os.environ.get("GRADWELD_TOKEN") or (config / "gradweld/token").read_text().strip()

    rank = Rank(args.address, token, args.job, args.rank, args.world_size)
    operations = [
        {
            "name": "loss",
            "collective": "COLLECTIVE_ALL_REDUCE",
            "reduction": "REDUCTION_AVG",
            "tensor": floats(args.rank, 10 * args.rank),
        },
        {"name": "ranks", "collective": "COLLECTIVE_ALL_GATHER", "tensor": floats(args.rank)},
    ]
    for operation, result in zip(operations, rank.call(operations=operations).results, strict=True):
        if result.error.code:
            sys.exit(result.error.message)
        print(operation["name"], array.array("f", result.tensor.data).tolist())
    rank.leave()


if __name__ == "__main__":
    main()
