"""Times collectives through torch.distributed, beside Gloo and Open MPI, and prints a table."""

import argparse
import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from collective_work import WORK
from hosts import Host, network

HERE = Path(__file__).parent
CORES = len(os.sched_getaffinity(0))
PEERS = ("Gloo", "Open MPI")
CONTENDERS = {
    "embedded": {},
    "daemons": {},
    "TCP": {"GRADWELD_TRANSPORT": "tcp"},
    "TCP, no fusion": {"GRADWELD_TRANSPORT": "tcp", "GRADWELD_FUSION": "none"},
}


@contextlib.contextmanager
def started(host: Host, *command: object) -> Iterator["subprocess.Popen[str]"]:
    interfaces = dict.fromkeys(("GLOO_SOCKET_IFNAME", "GRADWELD_INTERFACE"), host.interface)
    arguments = [*host.enter, *map(str, command)]
    environment = os.environ | interfaces
    with subprocess.Popen(arguments, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextlib.contextmanager
def daemons(program: Path, hosts: list[Host]) -> Iterator[dict[str, str]]:
    """A worker on each host, which share this machine's cores. Yields a trainer's environment."""

    def start(host: Host, *command: object) -> str:
        listen = ("--listen", f"{host.address}:0", "--plaintext")
        process = stack.enter_context(started(host, program, *command, *listen))
        return next(iter(process.stdout or ())).split()[3].rstrip(",")

    with contextlib.ExitStack() as stack:
        address = start(hosts[0], "coordinator")
        for host in hosts:
            start(host, "worker", "--coordinator", address, "--streams", CORES // len(hosts) or 1)
        yield {"GRADWELD_ADDRESS": address}


def build_mpi_peer(folder: Path, ranks: int) -> list[str]:
    if not shutil.which("mpicxx"):
        return []
    program = str(folder / "mpi_peer")
    subprocess.run(["mpicxx", "-O2", HERE / "mpi_peer.cc", "-o", program], check=True)
    return ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", str(ranks), program]


def run(title: str, hosts: list[Host], **plan: Any) -> None:
    """Runs a rank on each host. A peer's figure is its best round, and ours the median round."""
    columns = [*PEERS[: 2 if plan["mpi"] else 1], *plan["contenders"]]
    print(f"\n{title}. Milliseconds, and how many times faster than Gloo.\n")
    print(f"| | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}", flush=True)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        text = json.dumps(plan | {"store": f"file://{folder}/store", "ranks": len(hosts)})
        ranks = [
            stack.enter_context(started(host, sys.executable, HERE / "collective_rank.py", text, r))
            for r, host in enumerate(hosts)
        ]
        for line in ranks[0].stdout or ():
            if line.startswith('["'):
                name, rounds = json.loads(line)
                cells = (cell(column, rounds) for column in columns)
                print(f"| {name} | {' | '.join(cells)} |", flush=True)
        if any(rank.wait(60) for rank in ranks):
            sys.exit("a rank failed")


def cell(column: str, rounds: dict[str, list[float]]) -> str:
    if column in PEERS:
        return f"{min(rounds[column]):.4g}" if column in rounds else ""
    ms = statistics.median(rounds[column])
    return f"{ms:.4g} ({min(rounds['Gloo']) / ms:.2f}x)"


def on_one_host(args: argparse.Namespace, folder: Path, **plan: Any) -> None:
    work = [w.name for w in WORK if any(word in w.name for word in args.only or [""])]
    if args.device == "cuda":  # Gloo has no such call there.
        work = [name for name in work if "grouped" not in name]
    with daemons(args.program, [Host()] * args.ranks) as environment:
        contenders = {name: (CONTENDERS | {"daemons": environment})[name] for name in args.through}
        mpi = [] if args.no_mpi or args.device != "cpu" else build_mpi_peer(folder, args.ranks)
        title = f"{args.ranks} ranks on {CORES} cores, tensors on {args.device}"
        run(title, [Host()] * args.ranks, work=work, contenders=contenders, mpi=mpi, **plan)


def across_hosts(args: argparse.Namespace, **plan: Any) -> None:
    plan |= {"work": args.only or ["all_reduce 64 MiB"], "mpi": []}
    with network(8) as hosts, daemons(args.program, hosts[4:]) as environment:
        run("4 trainer and 4 worker hosts", hosts[:4], contenders={"daemons": environment}, **plan)
    with network(2) as hosts:
        ranks = [host for host in hosts for _ in range(4)]
        run("2 hosts of 4 ranks", ranks, contenders={"embedded": {}}, **plan)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="run the rows whose names contain any of these")
    parser.add_argument("--ranks", type=int, default=4 if CORES >= 8 else 2)
    parser.add_argument("--rounds", type=int, default=3, help="turns for each contender")
    parser.add_argument("--through", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--no-mpi", action="store_true", help="leave Open MPI out")
    parser.add_argument("--hosts", action="store_true", help="use 500 Mbit/s links; needs root")
    parser.add_argument("--program", type=Path, default=Path(sys.executable).with_name("gradweld"))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ.pop("GRADWELD_ADDRESS", None)
        os.environ.update(XDG_CONFIG_HOME=folder, GRADWELD_LOG_LEVEL="warning")
        if args.hosts:
            across_hosts(args, rounds=args.rounds, device=args.device)
        else:
            on_one_host(args, Path(folder), rounds=args.rounds, device=args.device)


if __name__ == "__main__":
    main()
