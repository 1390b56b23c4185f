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
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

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
    own = [_own_part(weight) for weight in ours.weights]
    _check_counters(case, own, stats, _WARM_UP_STEPS + rounds * steps)
    if case.ranks > 1:
        dist.barrier()
    return Result(
        ours=[pair[0] for pair in medians],
        peer=[pair[1] for pair in medians],
        floor=floor,
        state_bytes=sum(int(s["state_bytes"]) for s in stats)
        * case.elements
        // sum(map(torch.numel, own)),
        buffer_bytes=sum(int(s["buffer_bytes"]) for s in stats),
    )


def _random(case: Case, seed: int, scale: float) -> Iterator[Tensor]:
    generator = torch.Generator(case.device).manual_seed(seed)
    dtype = torch.bfloat16 if case.mode == "mixed" else torch.float32
    dtype = torch.float64 if case.form == "float64" else dtype
    mesh = init_device_mesh(case.device, (case.ranks,)) if case.form == "sharded" else None
    for shape in MODELS[case.model]():
        tensor = torch.randn(shape, generator=generator, device=case.device).mul_(scale).to(dtype)
        if case.form == "channels-last" and tensor.ndim == 4:
            tensor = tensor.contiguous(memory_format=torch.channels_last)
        yield distribute_tensor(tensor, mesh, [Shard(0)], src_data_rank=None) if mesh else tensor


def _own_part(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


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
    for each in zip(ours.weights, peer.weights, _random(case, 0, 0.02), strict=True):
        a, b, start = map(_own_part, each)
        error += float((a.float() - b.float()).square().sum())
        distance += float((b.float() - start.float()).square().sum())
    relative = math.sqrt(error / distance)
    if not relative < 1e-3:
        raise AssertionError(
            f"{case.name}: off by {relative:.1e} of the way that the weights moved"
        )


def _check_counters(case: Case, weights: list[Tensor], stats: list[Any], steps: int) -> None:
    size, ranks = sum(weight.nbytes for weight in weights), case.ranks if case.averages else 1
    broadcasts = 1 if case.averages else 0
    # Workers read each rank's gradients and one rank's weights. A rank on its own keeps no sum, so
    # with clipping its gradients are read twice.
    reads = ranks + 1 + (ranks == 1 and case.mode != "plain")
    expected = {
        "updated_elements": steps * sum(map(torch.numel, weights)),
        "received_bytes": size * (steps * reads + broadcasts),
        "sent_bytes": size * (steps * ranks + broadcasts * (ranks - 1)),
    }
    counters = [*stats, *(traffic for s in stats for traffic in s["traffic"])]
    counted = {key: sum(int(c.get(key, 0)) for c in counters) for key in expected}
    if counted != expected:
        raise AssertionError(f"{case.name}: the workers counted {counted}, not {expected}")
