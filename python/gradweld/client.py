"""One rank's connection to a job, and its collectives."""

import collections
import functools
import json
import multiprocessing.util
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradweld import _native
from gradweld._rendezvous import Ranks, Rendezvous
from gradweld.errors import DeadlineError

FLOATING_TYPES = (torch.float32, torch.bfloat16, torch.float16)

_Tensors = Tensor | Sequence[Tensor]


class Handle:
    """The result of a collective. Leave its tensors alone until it is done."""

    def __init__(self, work: _native.Work, result: _Tensors, pairs: list[tuple[Tensor, Tensor]]):
        self._work = work
        self._result = result
        self._pairs = pairs  # Each tensor, and what the workers write in its place.

    def done(self) -> bool:
        """Whether `result` would return or raise at once."""
        return self._work.done()

    def result(self, timeout: float | None = None) -> _Tensors:
        """Waits, and returns the tensors. After a timeout the collective goes on."""
        if not self._work.wait(timeout):
            raise DeadlineError(f"the collective was not done after {timeout} seconds")
        while self._pairs:
            tensor, written = self._pairs.pop()
            if written is tensor:
                torch.autograd.graph.increment_version(tensor)
            else:
                tensor.detach().copy_(written)
        return self._result


class Client:
    """One rank of a job. Make one with `connect`."""

    def __init__(self, address: str | None, device: torch.device, ranks: Ranks) -> None:
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        settings = _native.Settings(address)
        rendezvous = Rendezvous(ranks, settings.timeout)
        self.device = torch.device("cpu") if device.type == "cpu" else device
        self.rank = rendezvous.rank
        self.world_size = rendezvous.world_size
        self.session = _native.Session(
            settings,
            self.rank,
            self.world_size,
            str(self.device),
            rendezvous.gather,
            rendezvous.host,
        )
        # Keeps tensors alive while workers may write to them, even if their Handle is dropped.
        self._unfinished: collections.deque[Handle] = collections.deque()
        # Unlike weakref's finalizer, this also runs when a multiprocessing child ends.
        self._close = multiprocessing.util.Finalize(
            self, _close, (self.session, self._unfinished), exitpriority=1
        )
        _linger_at_exit(os.getpid())

    def all_reduce(self, tensors: _Tensors, op: str = "sum") -> Handle:
        """Replaces each tensor by its "sum" or "avg" over the ranks. A list is one operation."""
        if op not in ("sum", "avg"):
            raise ValueError(f"op must be 'sum' or 'avg', not {op!r}")
        for tensor in _as_list(tensors):
            if tensor.dtype not in FLOATING_TYPES:
                raise TypeError(
                    f"all_reduce takes float32, bfloat16 or float16, not {tensor.dtype}"
                )
        return self._start(
            tensors, lambda t: self.session.all_reduce(t, op == "avg", self.stream())
        )

    def broadcast(self, tensors: _Tensors, root: int = 0) -> Handle:
        """Replaces each tensor by rank `root`'s. A list is one operation."""
        if not 0 <= root < self.world_size:
            raise ValueError(f"root must be from 0 to {self.world_size - 1}, not {root}")
        return self._start(tensors, lambda t: self.session.broadcast(t, root, self.stream()))

    def status(self) -> Any:
        """The cluster's workers and jobs, as `gradweld status --json` gives them."""
        return json.loads(self.session.status())

    def stream(self) -> int:
        """The caller's CUDA stream, on which this rank's GPU work is queued."""
        on_gpu = self.device.type == "cuda"
        return torch._C._cuda_getCurrentRawStream(self.device.index) if on_gpu else 0

    def close(self) -> None:
        """Leaves the job. Unfinished collectives fail."""
        self._close()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start(self, tensors: _Tensors, submit: Callable[[list[Tensor]], _native.Work]) -> Handle:
        while self._unfinished and self._unfinished[0].done():
            self._unfinished.popleft()
        pairs = [(t, self._reachable(t)) for t in _as_list(tensors)]
        handle = Handle(submit([written for _, written in pairs]), tensors, pairs)
        self._unfinished.append(handle)
        return handle

    def _reachable(self, tensor: Tensor) -> Tensor:
        if tensor.device == self.device and tensor.is_contiguous():
            return tensor
        return tensor.detach().to(self.device).contiguous()


def connect(
    address: str | None = None, *, device: str | torch.device = "cpu", ranks: Ranks = True
) -> Client:
    """Starts a job together with the other ranks, all of which must call this.

    Args:
        address: The coordinator. By default `GRADWELD_ADDRESS`; with neither, the job is embedded.
        device: Where this rank's tensors are.
        ranks: True for all of torch.distributed's or torchrun's ranks, a process group for some of
            them, or False for this process alone.
    """
    return Client(address, torch.device(device), ranks)


def _as_list(tensors: _Tensors) -> list[Tensor]:
    items = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    for item in items:
        if not isinstance(item, Tensor):
            raise TypeError(f"expected a tensor or a list of tensors, not {type(item).__name__}")
    return items


def _close(session: _native.Session, unfinished: collections.deque[Handle]) -> None:
    session.close()
    unfinished.clear()


@functools.cache
def _linger_at_exit(pid: int) -> None:
    # A forked multiprocessing child skips the C exit handlers, where a rank waits for the others.
    if multiprocessing.parent_process() is not None:
        multiprocessing.util.Finalize(None, _native.await_closed, (3.0,), exitpriority=0)
