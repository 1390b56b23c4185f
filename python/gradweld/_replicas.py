"""What DDP does for a model besides averaging: equal starts, equal buffers and uneven ends."""

import collections
import contextlib
import io
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from gradweld import _dtensors
from gradweld._shards import Groups, parameters_in
from gradweld._stepper import Stepper
from gradweld.errors import InvalidArgumentError

_STEP, _OVERFLOW, _DISCARD = "step", "check for an overflow", "zero_grad() of shipped gradients"


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state_dict: Any, /) -> Any: ...


class Replicas:
    """One `data_parallel` optimizer's dealings with its copies on the other ranks."""

    live: ClassVar["weakref.WeakSet[Replicas]"] = weakref.WeakSet()
    _made: ClassVar[collections.Counter[str]] = collections.Counter()

    def __init__(self, optimizer: torch.optim.Optimizer, stepper: Stepper) -> None:
        self.stepper = stepper
        self.models: list[torch.nn.Module] = []
        self.scaler: Stateful | None = None
        self.missed_scale: Any = None
        self.name: tuple[str, int] | None = None
        self._optimizer = weakref.proxy(optimizer)
        self.live.add(self)

    @property
    def groups(self) -> Groups:
        groups: Groups = self._optimizer.param_groups
        return groups

    def identify(self) -> tuple[str, int]:
        """Its ranks, and its number among their optimizers, which they all build in one order."""
        if self.name is None:
            scope = self.stepper.shards().scope
            self._made[scope] += 1
            self.name = scope, self._made[scope]
        return self.name

    def meet(self, name: str, note: bytes = b"") -> list[bytes]:
        return self.stepper.shards().table.meet(name, note)

    def start_alike(self, call: str, tensors: Sequence[Tensor]) -> None:
        if any(_dtensors.is_dtensor(t) or getattr(t, "_fsdp_flattened", False) for t in tensors):
            raise ValueError(
                "data_parallel needs whole parameters. FSDP averages the gradients itself, so "
                "leave data_parallel off."
            )
        if any(torch.nn.parameter.is_lazy(t) or t.is_meta for t in tensors):
            raise ValueError(
                "data_parallel starts from rank 0's weights, so lazy and meta parameters must be "
                "given values before the optimizer is built"
            )
        self.identify()
        self.stepper.await_weights()
        self.meet(call)
        self.broadcast(tensors, 0)

    def attach(self, model: torch.nn.Module, call: str) -> None:
        own = set(parameters_in(self.groups))
        others = [p for p in _kept_alike(model, model.named_parameters()) if p not in own]
        self.start_alike(call, others + _kept_alike(model, model.named_buffers()))
        if model not in self.models:
            self.models.append(model)

    def broadcast(self, tensors: Iterable[Tensor], root: int) -> None:
        client = self.stepper.shards().client
        if client.world_size == 1:
            return
        by_device = collections.defaultdict(list)
        for tensor in dict.fromkeys(tensors):
            by_device[tensor.device].append(tensor)
        try:
            for alike in list(by_device.values()) or [[]]:
                client.broadcast(alike, root).result()
        except InvalidArgumentError as error:
            raise InvalidArgumentError(
                f"the ranks' models differ, or cannot be copied: {error}"
            ) from None

    def step(self, scale: object, found_inf: object) -> None:
        if self.stepper.overlap is not None:
            self.stepper.overlap.notice_discards()
        self.step_from(self._announce(_STEP), scale, found_inf)

    def announce_discard(self) -> None:
        self._announce(_DISCARD)

    def step_from(self, root: int, scale: object, found_inf: object, idle: bool = False) -> None:
        if not self.models:
            return self.stepper.step(self.groups, scale, found_inf, idle)
        before = self.stepper.steps()
        try:
            self.stepper.step(self.groups, scale, found_inf, idle)
        finally:
            # Also after an interrupt, since the other ranks go on to this. Unlike DDP's before each
            # forward pass, it lets one rank evaluate alone. Through `.data`, it does not spoil a
            # graph that another optimizer has yet to use.
            if self.stepper.steps() != before:
                self.broadcast([buffer.data for buffer in self.buffers()], root)

    def follow(self, scaler: Stateful) -> None:
        """Call once its gradients are unscaled. It may have missed steps before it was known."""
        self.scaler = scaler
        if self.missed_scale is not None:
            scaler.load_state_dict(self.missed_scale)
            self.missed_scale = None

    def buffers(self) -> list[Tensor]:
        found = (b for model in self.models for b in _kept_alike(model, model.named_buffers()))
        return list(dict.fromkeys(found))

    def any_overflow(self, here: bool) -> bool:
        self._announce(_OVERFLOW)
        return self.share_overflow(here)

    def share_overflow(self, here: bool) -> bool:
        return any(self.meet("GradScaler.step()", b"1" if here else b""))

    @contextlib.contextmanager
    def join(self, tracked: Sequence[Stateful]) -> Iterator[None]:
        scope, _ = self.identify()
        if scope in _joins:
            _joins[scope].track(tracked)
            yield
            return
        self.meet("entry into join()")
        _joins[scope] = join = _Join(self)
        join.track(tracked)
        try:
            yield
            join.finish()
        except InvalidArgumentError as error:
            if not join.is_uneven:
                raise
            raise InvalidArgumentError(
                f"{error} A rank that has run out of data in join() can only follow steps: thaw or "
                "add parameters, and edit their state, outside the block."
            ) from error
        finally:
            del _joins[scope]

    def _announce(self, work: str) -> int:
        """Tells ranks that have run out what comes next. Returns the rank whose buffers count."""
        scope, number = self.identify()
        join = _joins.get(scope)
        return 0 if join is None else join.announce(number, work)


class _Join:
    """While it lasts, every operation of these ranks' optimizers is announced first."""

    def __init__(self, host: Replicas) -> None:
        self._host = host
        self._tracked: dict[int, Stateful] = {}
        self._involved = {host.identify()[1]: host}
        self._last = 0  # The lowest rank that had data for the latest operation.
        self.is_uneven = False

    def track(self, objects: Sequence[Stateful]) -> None:
        self._tracked |= {id(each): each for each in objects}

    def announce(self, number: int, work: str) -> int:
        self._hear(f"{work} of optimizer {number}".encode())
        return self._last

    def finish(self) -> None:
        while heard := self._hear(b""):
            replicas, work = heard
            if work == _STEP:
                replicas.step_from(self._last, None, None, idle=True)
            elif work == _DISCARD and replicas.stepper.overlap is not None:
                replicas.stepper.overlap.discard(replicas.stepper.shards(), [])
            else:
                replicas.share_overflow(False)
        if self.is_uneven:
            self._catch_up()

    def _hear(self, own: bytes) -> tuple[Replicas, str] | None:
        notes = {
            r: n.decode()
            for r, n in enumerate(self._host.meet("next operation in join()", own))
            if n
        }
        if not notes:
            return None
        self._last = min(notes)
        self.is_uneven |= len(notes) < self._host.stepper.shards().client.world_size
        for rank, note in notes.items():
            if note != notes[self._last]:
                raise InvalidArgumentError(
                    f"the next operation is the {note} on rank {rank} but the {notes[self._last]} "
                    f"on rank {self._last}. Every rank must run the same ones in the same order."
                )
        work, _, number = notes[self._last].partition(" of optimizer ")
        name = self._host.identify()[0], int(number)
        for replicas in Replicas.live:
            if replicas.name == name:
                return self._involved.setdefault(name[1], replicas), work
        raise InvalidArgumentError(f"rank {self._last} steps an optimizer that this rank lacks")

    def _catch_up(self) -> None:
        """Gives every rank what the last one changed after the others had run out."""
        involved, tracked = self._involved.values(), self._tracked.values()
        is_last = self._host.stepper.shards().client.rank == self._last
        file = io.BytesIO()
        if is_last:
            torch.save([list(map(_settings_of, involved)), [t.state_dict() for t in tracked]], file)
        sizes = self._host.meet(
            f"exit from join() with {len(tracked)} objects", b"%d" % file.tell()
        )
        saved = bytearray(file.getbuffer() if is_last else int(sizes[self._last]))
        self._host.broadcast([torch.frombuffer(saved, dtype=torch.uint8)], self._last)
        for replicas in involved:
            replicas.stepper.await_weights()
            weights = (p for m in replicas.models for p in _kept_alike(m, m.named_parameters()))
            tensors = [*parameters_in(replicas.groups), *weights, *replicas.buffers()]
            replicas.broadcast(tensors, self._last)
        if is_last:
            return
        settings, states = torch.load(io.BytesIO(saved), "cpu", weights_only=False)
        for each, state in zip(tracked, states, strict=True):
            each.load_state_dict(state)
        for replicas, (groups, limit, scaler) in zip(involved, settings, strict=True):
            replicas.stepper.max_grad_norm = limit
            for group, values in zip(replicas.groups, groups, strict=True):
                _update(group, values)
            replicas.missed_scale = scaler
            if replicas.scaler is not None:
                replicas.follow(replicas.scaler)


_joins: dict[str, _Join] = {}  # By scope.


def _settings_of(replicas: Replicas) -> tuple[Groups, float | None, Any]:
    groups = [{k: v for k, v in group.items() if k != "params"} for group in replicas.groups]
    return (
        groups,
        replicas.stepper.max_grad_norm,
        replicas.missed_scale if replicas.scaler is None else replicas.scaler.state_dict(),
    )


def _update(group: dict[str, Any], values: dict[str, Any]) -> None:
    for key, value in values.items():
        if isinstance(value, Tensor) and isinstance(group.get(key), Tensor):
            group[key].data.copy_(value)
        else:
            group[key] = value


def _kept_alike(model: torch.nn.Module, named: Iterable[tuple[str, Tensor]]) -> list[Tensor]:
    ignored = getattr(model, "_ddp_params_and_buffers_to_ignore", ())
    return [tensor for name, tensor in named if name not in ignored]
