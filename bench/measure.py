"""Times one case on one rank, and checks what was computed."""

import dataclasses
import math
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from cases import MODELS, Case
from contenders import Contender, Gradweld, Torch

_WARM_UP_STEPS = 2


@dataclasses.dataclass(frozen=True)
class Result:
    ours: list[float]  # Each round's median, in milliseconds.
    peer: list[float]
    floor: list[float]
    state_bytes: int
    buffer_bytes: int


def measure(case: Case, rank: int, rounds: int, floor_of: Callable[[Case], float]) -> Result:
    ours = Gradweld(case, [w.requires_grad_() for w in _random(case, seed=0, scale=0.02)])
    peer = Torch(case, [w.requires_grad_() for w in _random(case, seed=0, scale=0.02)])
    gradients = list(_random(case, seed=1 + rank, scale=0.1))
    steps = 5 if case.device == "cpu" and case.elements > 50_000_000 else 15

    for contender in (ours, peer):
        _round(case, contender, gradients, _WARM_UP_STEPS)
    medians, floor = [], []
    for _ in range(rounds):
        medians.append([_round(case, c, gradients, steps) for c in (ours, peer)])
        # A host's memory bandwidth drifts, so its floor takes turns too. A GPU lacks the room.
        if rank == 0 and case.device == "cpu":
            floor.append(floor_of(case))

    _check_weights(case, ours, peer)
    stats = [worker["stats"] for worker in ours.optimizer.cluster_status()["workers"]]
    _check_counters(case, stats, _WARM_UP_STEPS + rounds * steps)
    if case.ranks > 1:
        dist.barrier()
    return Result(
        ours=[pair[0] for pair in medians],
        peer=[pair[1] for pair in medians],
        floor=floor,
        state_bytes=sum(int(s["state_bytes"]) for s in stats),
        buffer_bytes=sum(int(s["buffer_bytes"]) for s in stats),
    )


def _random(case: Case, seed: int, scale: float) -> Iterator[Tensor]:
    generator = torch.Generator(case.device).manual_seed(seed)
    dtype = torch.bfloat16 if case.mode == "mixed" else torch.float32
    for shape in MODELS[case.model]():
        yield torch.randn(shape, generator=generator, device=case.device).mul_(scale).to(dtype)


def _round(case: Case, contender: Contender, gradients: list[Tensor], steps: int) -> float:
    """A step lasts until its slowest rank, or the GPU, is done."""
    times = torch.zeros(steps, dtype=torch.float64)
    finish: Callable[[], None] = torch.cuda.synchronize if case.device == "cuda" else lambda: None
    for step in range(steps):
        contender.receive(gradients)
        if case.ranks > 1:
            dist.barrier()
        finish()
        start = time.perf_counter()
        contender.update()
        finish()
        times[step] = time.perf_counter() - start
        if case.ranks > 1:
            dist.barrier()
    if case.ranks > 1:
        dist.all_reduce(times, dist.ReduceOp.MAX)
    return 1e3 * float(statistics.median(times.tolist()))


@torch.no_grad()
def _check_weights(case: Case, ours: Contender, peer: Contender) -> None:
    error = distance = 0.0
    for a, b, start in zip(ours.weights, peer.weights, _random(case, 0, 0.02), strict=True):
        error += float((a.float() - b.float()).square().sum())
        distance += float((b.float() - start.float()).square().sum())
    relative = math.sqrt(error / distance)
    if not relative < 1e-3:
        raise AssertionError(
            f"{case.name}: off by {relative:.1e} of the way that the weights moved"
        )


def _check_counters(case: Case, stats: list[Any], steps: int) -> None:
    size = case.elements * (2 if case.mode == "mixed" else 4)
    broadcasts = 1 if case.ranks > 1 else 0
    # Workers read each rank's gradients and one rank's weights. A rank on its own keeps no sum, so
    # with clipping its gradients are read twice.
    reads = case.ranks + 1 + (case.ranks == 1 and case.mode != "plain")
    expected = {
        "updated_elements": steps * case.elements,
        "received_bytes": size * (steps * reads + broadcasts),
        "sent_bytes": size * (steps * case.ranks + broadcasts * (case.ranks - 1)),
    }
    counters = [*stats, *(traffic for s in stats for traffic in s["traffic"])]
    counted = {key: sum(int(c.get(key, 0)) for c in counters) for key in expected}
    if counted != expected:
        raise AssertionError(f"{case.name}: the workers counted {counted}, not {expected}")
