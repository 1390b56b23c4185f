"""Times gradweld's update beside PyTorch's and beside the memory floor, and prints a table."""

import argparse
import contextlib
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import spawn

from cases import CASES, Case
from measure import Result, measure

CORES = len(os.sched_getaffinity(0))


def run_rank(
    rank: int, case: Case, args: argparse.Namespace, folder: Path, environment: dict[str, str]
) -> None:
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo", GRADWELD_LOG_LEVEL="warning")
    torch.set_num_threads(max(1, CORES // case.ranks))
    if case.ranks > 1 or case.form == "sharded":
        store = f"file://{folder}/store"
        backend = "nccl" if case.device == "cuda" and case.form == "sharded" else "gloo"
        if backend == "nccl":
            torch.cuda.init()
        dist.init_process_group(backend, init_method=store, rank=rank, world_size=case.ranks)
    result = measure(case, rank, args.rounds, lambda c: floor_of(c, args.floors))
    if rank == 0:
        (folder / "result").write_bytes(pickle.dumps(result))


@contextlib.contextmanager
def deployed(case: Case, program: Path, folder: Path) -> Iterator[dict[str, str]]:
    """Yields the environment that sends a trainer to this case's workers."""
    environment = {
        "GRADWELD_ADDRESS": "",
        "GRADWELD_TRANSPORT": "tcp" if case.deployment == "tcp" else "auto",
        "XDG_CONFIG_HOME": str(folder),
    }
    if case.deployment != "daemons":
        yield environment
        return
    command = [str(program), "up", "--workers=2", "--listen=127.0.0.1:0", "--log-level=warning"]
    with subprocess.Popen(
        command, env=os.environ | environment, stdout=subprocess.PIPE, text=True
    ) as cluster:
        try:
            ready = next(line for line in cluster.stdout or () if line.startswith("ready"))
            yield environment | {"GRADWELD_ADDRESS": ready.split("=")[1].strip()}
        finally:
            cluster.terminate()


def run_case(case: Case, args: argparse.Namespace) -> Result:
    with (
        tempfile.TemporaryDirectory() as name,
        deployed(case, args.program, Path(name)) as environment,
    ):
        spawn(run_rank, (case, args, Path(name), environment), nprocs=case.ranks)
        result: Result = pickle.loads((Path(name) / "result").read_bytes())
        return result


def floor_of(case: Case, floors: Path) -> float:
    """A GPU's floor is that of one rank."""
    program = floors / ("gpu_floor" if case.device == "cuda" else "cpu_floor")
    floats = case.elements * (2 if case.form == "float64" else 1)
    arguments = [str(program), str(floats), str(case.ranks if case.averages else 1), case.mode]
    return float(subprocess.check_output(arguments))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="run the cases whose names contain any of these")
    parser.add_argument("--rounds", type=int, default=3, help="turns for each contender")
    parser.add_argument("--program", type=Path, default=Path(sys.executable).with_name("gradweld"))
    parser.add_argument("--floors", type=Path, default=Path(__file__).parents[1] / "build/bench")
    args = parser.parse_args()

    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    print(f"torch {torch.__version__}, {CORES} cores, {gpu or 'no GPU'}\n")
    print(
        "| Case | gradweld, ms | Peer's best, ms | Ratio | Floor, ms | State, B/param | Buffers |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|")
    for case in CASES:
        if not any(word in case.name for word in args.only or [""]):
            continue
        if (case.device == "cuda" and not gpu) or case.ranks > CORES:
            print(f"| {case.name} | not run: needs {'more cores' if case.ranks > 1 else 'a GPU'} |")
            continue
        result = run_case(case, args)
        ours, peer = statistics.median(result.ours), min(result.peer)
        floor = statistics.median(result.floor or [floor_of(case, args.floors)])
        print(
            f"| {case.name} | {ours:.4g} | {peer:.4g} | {peer / ours:.2f}x "
            f"| {floor:.3g} | {result.state_bytes / case.elements:.2f} "
            f"| {result.buffer_bytes / 2**20:.1f} MiB |",
            flush=True,
        )


if __name__ == "__main__":
    main()
