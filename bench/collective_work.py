"""The collectives that are timed. Each makes its tensors, and says what they must then hold."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

KIB, MIB = 1 << 10, 1 << 20
_SMALL = [64 + (i * 7919) % 8128 for i in range(2000)]  # Elements: 31 MiB in all.
_OTHERS = ("all_gather", "reduce_scatter", "broadcast", "reduce", "scatter", "gather", "all_to_all")


@dataclasses.dataclass(frozen=True)
class Work:
    collective: str
    size: int = 0  # Of a rank's larger side, in bytes.

    @property
    def name(self) -> str:
        size = f"{self.size // MIB} MiB" if self.size >= MIB else f"{self.size // KIB} KiB"
        return f"{self.collective} {size}" if self.size else self.collective

    @property
    def calls(self) -> int:
        if self.collective.startswith("2,000"):
            return 3
        return 3 if self.size >= 64 * MIB else 10 if self.size >= 4 * MIB else 60


ALL_REDUCES = [4 * KIB, 16 * KIB, 64 * KIB, 256 * KIB, MIB, 4 * MIB, 16 * MIB, 64 * MIB, 256 * MIB]
WORK = [
    *(Work("all_reduce", size) for size in ALL_REDUCES),
    *(Work(c, size) for c in (*_OTHERS, "send") for size in (4 * KIB, MIB, 64 * MIB)),
    Work("barrier"),
    Work("2,000 small, async"),
    Work("2,000 small, grouped"),
]


class Tensors:
    """Rank r's inputs hold r + 1."""

    def __init__(self, work: Work, device: str) -> None:
        self._kind, self._rank, self._ranks = (
            work.collective,
            dist.get_rank(),
            dist.get_world_size(),
        )
        part = work.size // 4 // self._ranks
        self._whole, self._other = (torch.empty(part * self._ranks, device=device) for _ in "ab")
        self._part = torch.empty(part, device=device)
        self._parts = list(self._whole.view(self._ranks, part))
        sizes = _SMALL if self._kind.startswith("2,000") else []
        self._small = [torch.empty(count, device=device) for count in sizes]

    def fill(self, value: float) -> None:
        for tensor in (self._whole, self._other, self._part, *self._small):
            tensor.fill_(value)

    def call(self, group: Any) -> Callable[[], object]:
        whole, part, small = self._whole, self._part, self._small
        parts = self._parts if self._rank == 0 else None
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

        def each_async() -> None:
            for work in [dist.all_reduce(t, group=group, async_op=True) for t in small]:
                work.wait()

        def there_and_back() -> None:
            peer = self._rank ^ 1
            for move in (dist.send, dist.recv)[:: -1 if self._rank % 2 else 1]:
                if peer < self._ranks:
                    move(whole, peer, group)

        calls: dict[str, Callable[[], object]] = {
            "all_reduce": lambda: dist.all_reduce(whole, group=group),
            "all_gather": lambda: gather(whole, part, group=group),
            "reduce_scatter": lambda: scatter(part, whole, group=group),
            "broadcast": lambda: dist.broadcast(whole, 0, group=group),
            "reduce": lambda: dist.reduce(whole, 0, group=group),
            "scatter": lambda: dist.scatter(part, parts, 0, group=group),
            "gather": lambda: dist.gather(part, parts, 0, group=group),
            "all_to_all": lambda: dist.all_to_all_single(self._other, whole, group=group),
            "send": there_and_back,
            "barrier": lambda: dist.barrier(group),
            "2,000 small, async": each_async,
            "2,000 small, grouped": lambda: dist.all_reduce_coalesced(small, group=group),
        }
        return calls[self._kind]

    def outcome(self, group: Any) -> list[Tensor]:
        """Samples of every tensor after one call on fresh inputs."""
        self.fill(self._rank + 1)
        self.call(group)()
        tensors = [self._whole, self._other, self._part, *self._small]
        if self._kind == "reduce" and self._rank != 0:  # Gloo leaves partial sums there.
            tensors = []
        return [tensor[::61].clone() for tensor in tensors]
