"""One rank's connection to a job, and its collectives."""

import json
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import torch
from torch import Tensor

from gradweld import _native
from gradweld._leaving import close_with
from gradweld._native import Collective, Manner, Reduction
from gradweld._rendezvous import Ranks, Rendezvous
from gradweld.errors import DeadlineError
from gradweld.fusion import Fusion

if TYPE_CHECKING:
    from numpy.typing import NDArray

Array: TypeAlias = "Tensor | NDArray[Any]"
Arrays: TypeAlias = "Array | Sequence[Array]"
Op = Literal["sum", "avg", "min", "max", "product", "band", "bor", "bxor"]


class Handle:
    """The result of a collective. Leave its tensors alone until it is done."""

    def __init__(
        self, client: "Client", work: _native.Work, result: Any, written: list[Any]
    ) -> None:
        self._client = client  # Which would otherwise leave the job when it is collected.
        self._work = work
        self._result = result
        self._written = written

    def done(self) -> bool:
        """Whether `result` would return or raise at once.

        Asking leaves the collective in its fusion group, unless it goes on for two seconds.
        """
        return self._work.done()

    def result(self, timeout: float | None = None) -> Any:
        """Waits, and returns what the collective wrote. After a timeout the collective goes on."""
        if not self._work.wait(timeout):
            raise DeadlineError(f"the collective was not done after {timeout} seconds")
        if written := [each for each in self._written if isinstance(each, Tensor)]:
            torch.autograd.graph.increment_version(written)
        self._written = []
        return self._result

    def source(self) -> int:
        """Waits for a `recv`, and returns the rank that sent."""
        self.result()
        return self._work.source()


class Client:
    """One rank of a job. Make one with `connect`.

    The collectives take torch tensors and NumPy arrays, and return at once. Every rank must submit
    the same ones: in any order if their `name`s differ, and otherwise in the same order. One with
    a lower `priority` number runs first.
    """

    def __init__(self, session: _native.Session) -> None:
        self.session = session
        self.rank = session.rank
        self.world_size = session.world_size
        self._close = close_with(self, session)

    @property
    def fusion(self) -> Fusion:
        return Fusion(self.session, self)

    def all_reduce(
        self, tensors: Arrays, op: Op = "sum", *, name: str = "", priority: int = 0
    ) -> Handle:
        """Replaces each tensor by its reduction over the ranks. A list is one operation."""
        return self._in_place(Collective.all_reduce, tensors, True, name, priority, op)

    def reduce(
        self, tensors: Arrays, root: int = 0, op: Op = "sum", *, name: str = "", priority: int = 0
    ) -> Handle:
        """As `all_reduce`, but only the root's tensors change."""
        writes = self.rank == root
        return self._in_place(Collective.reduce, tensors, writes, name, priority, op, root)

    def broadcast(
        self, tensors: Arrays, root: int = 0, *, name: str = "", priority: int = 0
    ) -> Handle:
        """Replaces each tensor by the root's. A list is one operation."""
        writes = self.rank != root
        return self._in_place(Collective.broadcast, tensors, writes, name, priority, "sum", root)

    def all_gather(
        self, tensor: Arrays, out: "Arrays | None" = None, *, name: str = "", priority: int = 0
    ) -> Handle:
        """Gives every rank all ranks' tensors, stacked along a new first dimension.

        `out` may be one tensor of that size, or a list of one for each rank, and then the ranks'
        sizes may differ. A list as `tensor` is one operation, with an `out` for each.
        """
        out = self._stacked(tensor) if out is None else out
        return self._apart(Collective.all_gather, tensor, out, name, priority)

    def gather(
        self,
        tensor: Arrays,
        root: int = 0,
        out: "Arrays | None" = None,
        *,
        name: str = "",
        priority: int = 0,
    ) -> Handle:
        """As `all_gather`, but the result is None except on the root."""
        if self.rank == root and out is None:
            out = self._stacked(tensor)
        out = out if self.rank == root else None
        return self._apart(Collective.gather, tensor, out, name, priority, root=root)

    def reduce_scatter(
        self,
        parts: Arrays,
        op: Op = "sum",
        out: "Arrays | None" = None,
        *,
        name: str = "",
        priority: int = 0,
    ) -> Handle:
        """Gives each rank the reduction of its part.

        `parts` is one tensor whose rows are split equally, or a list of one for each rank.
        """
        out = self._own_part(parts) if out is None else out
        kind = Collective.reduce_scatter
        return self._apart(kind, parts, out, name, priority, reduction=_reduction(op))

    def scatter(
        self,
        parts: "Arrays | None",
        root: int = 0,
        out: "Arrays | None" = None,
        *,
        name: str = "",
        priority: int = 0,
    ) -> Handle:
        """Gives each rank its part of the root's `parts`. The others may pass None, and `out`."""
        if out is None:
            if parts is None:
                raise TypeError("scatter needs `parts` or `out`, to know the shape of a part")
            out = self._own_part(parts)
        return self._apart(Collective.scatter, parts, out, name, priority, root=root)

    def all_to_all(
        self,
        parts: Arrays,
        out: "Arrays | None" = None,
        *,
        input_splits: Sequence[int] = (),
        output_splits: Sequence[int] = (),
        name: str = "",
        priority: int = 0,
    ) -> Handle:
        """Sends each rank its part, and collects the ranks' parts for this one.

        `parts` and `out` are each a list of one tensor for each rank, or one tensor whose rows are
        split equally or as the splits say.
        """
        if out is None:
            rows = [sum(output_splits)] if len(output_splits) else []
            out = _like(parts, lambda shape: (*rows, *shape[len(rows) :]))
        splits = {"input_splits": input_splits, "output_splits": output_splits}
        return self._apart(Collective.all_to_all, parts, out, name, priority, **splits)

    def barrier(self, *, name: str = "", priority: int = 0) -> Handle:
        """Done once every rank has come. Without a name, it follows earlier unnamed collectives."""
        return self._apart(Collective.barrier, None, None, name, priority)

    def send(
        self, tensors: Arrays, to: int, *, tag: int = 0, name: str = "", priority: int = 0
    ) -> Handle:
        """Done once rank `to` has received it, with the same tag and name."""
        return self._apart(Collective.send, tensors, None, name, priority, root=to, tag=tag)

    def recv(
        self,
        tensors: Arrays,
        source: int | None = None,
        *,
        tag: int = 0,
        name: str = "",
        priority: int = 0,
    ) -> Handle:
        """Fills the tensors from rank `source`, or from the first rank to send."""
        root = _native.ANY_RANK if source is None else source
        return self._apart(Collective.recv, None, tensors, name, priority, root=root, tag=tag)

    def status(self) -> Any:
        """The cluster's workers and jobs, as `gradweld status --json` gives them."""
        return json.loads(self.session.status())

    def close(self) -> None:
        """Leaves the job. Unfinished collectives fail."""
        self._close()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _in_place(
        self,
        kind: Collective,
        tensors: Arrays,
        writes: bool,
        name: str,
        priority: int,
        op: Op,
        root: int = 0,
    ) -> Handle:
        if tensors is None:
            raise TypeError("expected a tensor or a list of tensors, not None")
        items = _listed(tensors)
        if len(items) > 1:  # Tied weights are listed twice.
            items = list({id(item): item for item in items}.values())
        work = _native.submit(
            self.session, kind, items, [], Manner.kept, _reduction(op), 1, root, 0, name, priority
        )
        return Handle(self, work, tensors, items if writes else [])

    def _apart(
        self, kind: Collective, inputs: Any, out: Any, name: str, priority: int, **more: Any
    ) -> Handle:
        outputs = _listed(out)
        arguments = (self.session, kind, _listed(inputs), outputs, Manner.kept)
        return Handle(
            self, _native.submit(*arguments, name=name, priority=priority, **more), out, outputs
        )

    def _stacked(self, tensors: Arrays) -> Any:
        return _like(tensors, lambda shape: (self.world_size, *shape))

    def _own_part(self, parts: Arrays) -> Any:
        # Where the parts do not fit the ranks, this makes an `out` that every rank is told of.
        if isinstance(parts, Sequence):
            return _like(parts[self.rank % len(parts)], tuple) if parts else []
        return _like(parts, lambda shape: (*(n // self.world_size for n in shape[:1]), *shape[1:]))


def _listed(tensors: Any) -> list[Any]:
    if tensors is None:
        return []
    return [tensors] if hasattr(tensors, "shape") else list(tensors)


def _like(tensors: Any, reshape: Any) -> Any:
    if isinstance(tensors, Tensor):
        return tensors.new_empty(reshape(tensors.shape))
    if hasattr(tensors, "shape"):
        import numpy

        return numpy.empty(reshape(tensors.shape), tensors.dtype)
    if not isinstance(tensors, list | tuple):
        raise TypeError(f"expected a tensor or a list of tensors, not {type(tensors).__name__}")
    return [_like(each, reshape) for each in tensors]


_REDUCTIONS = dict(Reduction.__members__)


def _reduction(op: str) -> Reduction:
    if op not in _REDUCTIONS:
        raise ValueError(f"op must be one of {', '.join(_REDUCTIONS)}, not {op!r}")
    return _REDUCTIONS[op]


def connect(
    address: str | None = None,
    *,
    ranks: Ranks = True,
    job: str | None = None,
    rank: int | None = None,
    world_size: int | None = None,
) -> Client:
    """Starts a job together with the other ranks, all of which must call this.

    Args:
        address: The coordinator. By default `GRADWELD_ADDRESS`; with neither, the job is embedded.
        ranks: True for all of torch.distributed's or torchrun's ranks, a process group for some of
            them, or False for this process alone.
        job: On daemons, a name by which the ranks find each other instead, with no launcher.
        rank: With `job`. By default `RANK`, or 0.
        world_size: With `job`. By default `WORLD_SIZE`, or 1.
    """
    settings = _native.Settings(address)
    if job is None:
        if rank is not None or world_size is not None:
            raise TypeError("`rank` and `world_size` need `job`, the name that the ranks share")
        return Client(Rendezvous.among(ranks, settings.timeout).open(settings))
    if not job:
        raise ValueError("a job's name cannot be empty")
    rank = int(os.environ.get("RANK", 0)) if rank is None else rank
    world_size = int(os.environ.get("WORLD_SIZE", 1)) if world_size is None else world_size
    return Client(_native.Session(settings, rank, world_size, job=job))
