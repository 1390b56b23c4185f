"""One rank of a collective benchmark: collective_rank.py PLAN RANK. Rank 0 prints the results."""

import json
import os
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from collective_work import WORK, Tensors, Work


def median_ms(call: Callable[[], object], group: Any, calls: int, gpu: bool) -> float:
    """A call lasts until its slowest rank is done."""
    times = []
    for _ in range(calls + 1):
        dist.barrier(group)
        start = time.perf_counter()
        call()
        if gpu:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    slowest = torch.tensor(times[1:])
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return 1e3 * float(statistics.median(slowest.tolist()))


def mpi_ms(command: list[str], work: Work) -> float:
    """The ranks sleep meanwhile."""
    arguments = [*command, str(work.size), str(work.calls)]
    result = float(subprocess.check_output(arguments)) if dist.get_rank() == 0 else 0.0
    dist.barrier()
    return result


def compare(work: Work, groups: dict[str, Any], plan: Any) -> dict[str, list[float]]:
    tensors = Tensors(work, plan["device"])
    expected = tensors.outcome(groups["Gloo"])
    for name, group in list(groups.items())[1:]:
        if not all(map(torch.equal, tensors.outcome(group), expected)):
            raise AssertionError(f"{work.name}: {name} and Gloo give different results")
    tensors.fill(0)
    rounds: dict[str, list[float]] = {}
    for _ in range(plan["rounds"]):
        for name, group in groups.items():
            ms = median_ms(tensors.call(group), group, work.calls, plan["device"] == "cuda")
            rounds.setdefault(name, []).append(ms)
        if plan["mpi"] and work.collective == "all_reduce":
            rounds.setdefault("Open MPI", []).append(mpi_ms(plan["mpi"], work))
    return rounds


def main(plan: Any, rank: int) -> None:
    warnings.simplefilter("ignore", FutureWarning)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", plan["store"], rank=rank, world_size=plan["ranks"])
    groups: dict[str, Any] = {"Gloo": dist.group.WORLD}
    for name, environment in plan["contenders"].items():
        with mock.patch.dict(os.environ, environment):
            groups[name] = dist.new_group(backend="gradweld")
    for work in WORK:
        if work.name in plan["work"]:
            rounds = compare(work, groups, plan)
            if rank == 0:
                print(json.dumps([work.name, rounds]), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), int(sys.argv[2]))
