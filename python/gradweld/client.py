"""One rank's connection to a job, and its collectives."""

import functools
import json
import multiprocessing.util
import os
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from gradweld import _native
from gradweld._rendezvous import Ranks, Rendezvous
from gradweld._tensors import check_writable
from gradweld.errors import DeadlineError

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
        # Unlike weakref's finalizer, this also runs when a multiprocessing child ends.
        self._close = multiprocessing.util.Finalize(self, self.session.close, exitpriority=0)
        if self.world_size > 1 and multiprocessing.parent_process() is not None:
            _linger_in_os_exit()

    def all_reduce(self, tensors: _Tensors, op: str = "sum", name: str = "") -> Handle:
        """Replaces each tensor by its "sum" or "avg" over the ranks. A list is one operation."""
        if op not in ("sum", "avg"):
            raise ValueError(f"op must be 'sum' or 'avg', not {op!r}")
        pairs = self._pairs(tensors)
        check_writable([tensor for tensor, _ in pairs])
        written = [tensor for _, tensor in pairs]
        return Handle(
            self.session.all_reduce(written, op == "avg", name, self.stream()), tensors, pairs
        )

    def broadcast(self, tensors: _Tensors, root: int = 0, name: str = "") -> Handle:
        """Replaces each tensor by rank `root`'s. A list is one operation."""
        if not 0 <= root < self.world_size:
            raise ValueError(f"root must be from 0 to {self.world_size - 1}, not {root}")
        pairs = self._pairs(tensors)
        written = [tensor for _, tensor in pairs]
        return Handle(self.session.broadcast(written, root, name, self.stream()), tensors, pairs)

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

    def _pairs(self, tensors: _Tensors) -> list[tuple[Tensor, Tensor]]:
        items = [tensors] if isinstance(tensors, Tensor) else list(tensors)
        for item in items:
            if not isinstance(item, Tensor):
                raise TypeError(
                    f"expected a tensor or a list of tensors, not {type(item).__name__}"
                )
        return [(tensor, self._reachable(tensor)) for tensor in dict.fromkeys(items)]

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


@functools.cache
def _linger_in_os_exit() -> None:
    """An embedded rank waits for the others in a C exit handler, which a forked child skips."""
    exit_now = os._exit

    def exit_after_the_others(status: int) -> NoReturn:
        if status == 0:
            _native.await_closed()
        exit_now(status)

    os._exit = exit_after_the_others
