"""The process group behind `torch.distributed.init_process_group("gradweld")`."""

import contextlib
import functools
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Store
from torch.autograd import profiler

from gradweld import _native
from gradweld._native import Collective, Manner, Reduction
from gradweld._profiling import record
from gradweld._rendezvous import PROBE_TAG, Rendezvous
from gradweld._sparse import add_up
from gradweld._work import Work, Works
from gradweld.client import Client
from gradweld.errors import Error, InvalidArgumentError, UnavailableError

_WAITED, _ASYNC = Manner.waited, Manner.urged_if_dropped
# Keyed by torch's hash, which is its number for the reduction and far quicker to get than `op`.
_REDUCTIONS = {
    hash(dist.ReduceOp(getattr(dist.ReduceOp, each.name.upper()))): (each, 1.0)
    for each in Reduction
}
_OPTIONS = frozenset(
    each for name, each in vars(torch._C._distributed_c10d).items() if name.endswith("Options")
)


def client_of(group: dist.ProcessGroup | None = None) -> Client:
    """The client behind a "gradweld" process group, by default the world's."""
    group = dist.distributed_c10d._get_default_group() if group is None else group
    if not isinstance(group, ProcessGroup):
        raise TypeError("that is not a process group of the gradweld backend with this rank in it")
    return group.client


def _with_options(method: Callable[..., Work]) -> Any:
    """torch's other spellings of a call, such as `allreduce(tensor, op)`, go through torch."""

    @functools.wraps(method)
    def call(self: "ProcessGroup", *arguments: Any, **named: Any) -> Any:
        if arguments and type(arguments[-1]) in _OPTIONS:
            return method(self, *arguments)
        if "opts" in named:
            return method(self, *arguments, **named)
        name = next(n for n, each in vars(ProcessGroup).items() if each is call and n in _BASE)
        return _BASE[name](self, *arguments, **named)

    return call


_BASE = vars(dist.ProcessGroup)


def _reduction(op: Any) -> tuple[Reduction, float]:
    if plain := _REDUCTIONS.get(hash(op)):
        return plain
    if op.op.name != "PREMUL_SUM":
        raise ValueError(f"gradweld has no reduction {op.op}")
    return Reduction.sum, float(op.__getstate__()[1])


def _by_rank(lists: list[list[Tensor]]) -> list[Tensor]:
    """From a list of the ranks' parts for each tensor, to all tensors of each rank in turn."""
    if len(lists) == 1:
        return list(lists[0])
    return [part for parts in zip(*lists, strict=True) for part in parts]


class ProcessGroup(dist.ProcessGroup):
    """Each group is a job of its own, which takes CPU and CUDA tensors alike."""

    def __init__(self, options: Any) -> None:
        rank, size = options.group_rank, options.group_size
        super().__init__(rank, size)
        self._store: Store = options.store
        settings = _native.Settings(None, options.timeout.total_seconds() or float("inf"))
        rendezvous = Rendezvous(options.store, rank, size, "group", settings.timeout)
        self.client = Client(rendezvous.open(settings))
        self._session = self.client.session
        self._name, self._description = options.group_id, "undefined"
        self._backend = SimpleNamespace(
            supports_coalescing=False,
            supports_splitting=False,
            options=SimpleNamespace(backend="gradweld", _timeout=options.timeout),
        )
        self._succeeded = Work(None, [])
        self._coalesced: list[Work] | None = None
        self._probes: dict[int, Work] = {}

    def _run(
        self,
        kind: Collective,
        inputs: list[Tensor],
        outputs: list[Tensor],
        opts: Any,
        *arguments: Any,
        **named: Any,
    ) -> Work:
        manner = _ASYNC if opts.asyncOp else _WAITED
        work = _native.submit(self._session, kind, inputs, outputs, manner, *arguments, **named)
        if not profiler._is_profiler_enabled:
            if manner is _ASYNC:
                return self._wrap(work, "", inputs, outputs)
            work.wait(None)
            return self._succeeded
        wrapped = self._wrap(work, kind.name, inputs, outputs)
        if manner is _WAITED:
            wrapped.wait()
        return wrapped

    def _pairwise(
        self, kind: Collective, inputs: list[Tensor], outputs: list[Tensor], peer: int, tag: int
    ) -> Work:
        work = _native.submit(self._session, kind, inputs, outputs, _ASYNC, root=peer, tag=tag)
        title = ""
        if profiler._is_profiler_enabled:
            title = "recvAnySource" if peer == _native.ANY_RANK else kind.name
        return self._wrap(work, title, inputs, outputs)

    def _wrap(
        self, work: _native.Work, title: str, inputs: list[Tensor], outputs: list[Tensor]
    ) -> Work:
        """With a title, the profiler shows it."""
        shown = (
            record(f"{dist.get_backend(self)}:{title}", inputs or outputs, work) if title else None
        )
        wrapped = Work(work, outputs or inputs, shown)
        if self._coalesced is not None:
            self._coalesced.append(wrapped)
        return wrapped

    @_with_options
    def allreduce(self, tensors: list[Tensor], opts: Any) -> Work:
        if tensors and tensors[0].is_sparse:
            return self._allreduce_sparse(tensors, opts)
        return self._run(Collective.all_reduce, tensors, [], opts, *_reduction(opts.reduceOp))

    @_with_options
    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any) -> Work:
        return self._run(Collective.all_reduce, list(tensors), [], opts, *_reduction(opts.reduceOp))

    @_with_options
    def reduce(self, tensors: list[Tensor], opts: Any) -> Work:
        reduction = _reduction(opts.reduceOp)
        return self._run(Collective.reduce, tensors, [], opts, *reduction, opts.rootRank)

    @_with_options
    def broadcast(self, tensors: list[Tensor], opts: Any) -> Work:
        return self._run(Collective.broadcast, tensors, [], opts, root=opts.rootRank)

    @_with_options
    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Work:
        return self._run(Collective.all_gather, inputs, _by_rank(outputs), opts)

    @_with_options
    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any
    ) -> Work:
        parts = [part for of_rank in outputs for part in of_rank]
        return self._run(Collective.all_gather, list(inputs), parts, opts)

    @_with_options
    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        return self._run(Collective.all_gather, [input], [output], opts)

    @_with_options
    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any
    ) -> Work:
        return self._run(Collective.all_gather, inputs, outputs, opts)

    @_with_options
    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Work:
        return self._run(Collective.gather, inputs, _by_rank(outputs), opts, root=opts.rootRank)

    @_with_options
    def gather_single(self, output: Tensor | None, input: Tensor, opts: Any) -> Work:
        outputs = [] if output is None else [output]
        return self._run(Collective.gather, [input], outputs, opts, root=opts.rootRank)

    @_with_options
    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Work:
        return self._run(Collective.scatter, _by_rank(inputs), outputs, opts, root=opts.rootRank)

    @_with_options
    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Work:
        reduction = _reduction(opts.reduceOp)
        return self._run(Collective.reduce_scatter, _by_rank(inputs), outputs, opts, *reduction)

    @_with_options
    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        reduction = _reduction(opts.reduceOp)
        return self._run(Collective.reduce_scatter, [input], [output], opts, *reduction)

    @_with_options
    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any
    ) -> Work:
        reduction = _reduction(opts.reduceOp)
        return self._run(Collective.reduce_scatter, inputs, outputs, opts, *reduction)

    @_with_options
    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any) -> Work:
        return self._run(Collective.all_to_all, list(inputs), list(outputs), opts)

    @_with_options
    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_splits: list[int],
        input_splits: list[int],
        opts: Any,
    ) -> Work:
        splits = {"input_splits": input_splits, "output_splits": output_splits}
        return self._run(Collective.all_to_all, [input], [output], opts, **splits)

    # The names that PyTorch had for these before 2.13.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    gather_into_tensor = gather_single
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    @_with_options
    def barrier(self, opts: Any) -> Work:
        seconds = opts.timeout.total_seconds()
        if seconds <= 0 or opts.asyncOp:
            return self._run(Collective.barrier, [], [], opts, timeout=max(seconds, 0) or None)
        # Behind earlier collectives, its own clock does not run.
        work = _native.submit(self._session, Collective.barrier, [], [], _WAITED, timeout=seconds)
        Work(work, []).wait(opts.timeout + timedelta(seconds=1))
        return self._succeeded

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """The error names every missing rank, whatever `wait_all_ranks` says."""
        seconds = None if timeout is None else timeout.total_seconds()
        arguments = (self._session, Collective.barrier)
        _native.submit(*arguments, [], [], _WAITED, name="monitored", timeout=seconds).wait(None)

    def send(self, tensors: list[Tensor], peer: int, tag: int = 0) -> Work:
        return self._pairwise(Collective.send, tensors, [], peer, tag)

    def recv(self, tensors: list[Tensor], peer: int, tag: int = 0) -> Work:
        return self._pairwise(Collective.recv, [], tensors, peer, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int = 0) -> Work:
        return self.recv(tensors, _native.ANY_RANK, tag)

    def _allreduce_sparse(self, tensors: list[Tensor], opts: Any) -> Work:
        if len(tensors) != 1 or _reduction(opts.reduceOp) != (Reduction.sum, 1):
            raise InvalidArgumentError("a sparse all_reduce takes one tensor, and only sums")
        add_up(tensors[0], self.client, self)
        return Work(None, tensors)

    def has_lost(self, rank: int) -> bool:
        """Whether `rank` has exited. Nothing is ever sent with this tag."""
        if rank not in self._probes:
            self._probes[rank] = self.recv([], rank, PROBE_TAG)
            time.sleep(0.05)
        return isinstance(self._probes[rank].exception(), UnavailableError)

    def shutdown(self) -> None:
        """Finishes the collectives under way, unless an exception is, and leaves the job."""
        if sys.exc_info()[1] is None:
            with contextlib.suppress(Error):
                _native.drain(self._session).wait(None)
        self.client.close()

    def set_timeout(self, timeout: timedelta) -> None:
        self._session.timeout = timeout.total_seconds() or float("inf")

    def abort(self) -> None:
        self.client.close()

    # What torch would otherwise ask of a group's C++ backends, of which this one has none.

    def getBackendName(self) -> str:
        return "gradweld"

    def getGroupName(self) -> str:
        return str(self._name)

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> Store:
        return self._store

    def _get_backend(self, device: torch.device) -> Any:
        return self._backend

    @property
    def _device_types(self) -> list[torch.device]:
        # While torch builds the group, none: it would attach a recorder that needs a C++ backend.
        built = self in dist.distributed_c10d._world.pg_map
        return [torch.device("cpu"), torch.device("cuda")] if built else []

    def _start_coalescing(self, device: torch.device) -> None:
        """Fusion groups the calls that follow in any case."""
        self._coalesced = []

    def _end_coalescing(self, device: torch.device) -> Works:
        works, self._coalesced = self._coalesced or [], None
        return Works(works)
