"""`optimizer.state`: torch's defaultdict in front, and the workers behind."""

import collections
import weakref
from collections.abc import ItemsView, Iterator, Mapping, MutableMapping, ValuesView
from typing import Any

import torch
from torch import Tensor

from gradweld import _native, _offload
from gradweld._entry import Entry
from gradweld._shards import Packed, Shards, Values, fits, plane_keys

_BATCH_BYTES = 256 << 20


class State(MutableMapping[Any, Any]):
    """Fetches a parameter's state when it is asked for, and sends edits back before the next step.

    A parameter's truth is its entry in `_open`. Failing that, it is what the workers hold, unless
    that is `_superseded`, together with its entry in `_kept`. Changes are made in an order that
    keeps this so if an interrupt comes between any two.
    """

    def __init__(self, rule: str) -> None:
        self.rule = rule
        self.shards: Shards | None = None
        self.users: weakref.WeakSet[Any] = weakref.WeakSet()  # The Steppers that share it.
        self.touched = False  # Since the last `flush`.
        self._planes = plane_keys(rule)
        self._workers_keys = {*self._planes, *(["step"] if rule == "adam" else [])}
        self._open: dict[Any, Any] = {}  # The caller has these, and may edit them.
        self._kept: dict[Tensor, Values] = {}  # Planes are in host memory.
        self._superseded: dict[Tensor, None] = {}
        self._as_fetched: dict[Tensor, object] = {}
        self._entries: weakref.WeakValueDictionary[int, Entry] = weakref.WeakValueDictionary()

    @classmethod
    def holding(cls, rule: str, entries: Mapping[Any, Any]) -> "State":
        state = cls(rule)
        state.update(entries.copy() if type(entries) is cls else entries)
        return state

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return collections.defaultdict

    def open(self, key: Any) -> Any:
        if key not in self._open:
            self._bring([key])
            values = self._kept_for(key)
            self.touched |= isinstance(key, Tensor)
            if self._is_offloaded():
                _offload.hand_out([values], may_edit=True)
            elif values:
                values = self._moved(values, key.device)
            self._open[key] = values
        return self._open[key]

    def __getitem__(self, key: Any) -> Any:
        values = self.open(key)
        if not isinstance(key, Tensor):
            return values
        entry = self._entries.setdefault(id(key), Entry())
        entry.place = self, key
        return entry

    def __setitem__(self, key: Any, values: Any) -> None:
        entry = values if type(values) is Entry else None
        values = values if entry is None else entry.current()
        self._detach(key)
        self.touched |= isinstance(key, Tensor)
        self._open[key] = values
        if entry is not None and isinstance(key, Tensor):  # It follows its values to their new key.
            if entry.place is not None:
                entry.place[0]._detach(entry.place[1])
            entry.own, entry.place = {}, (self, key)
            self._entries[id(key)] = entry

    def __delitem__(self, key: Any) -> None:
        if key not in self:
            raise KeyError(key)
        self._detach(key)
        if isinstance(key, Tensor):
            self.keep(key, {})
        self._open.pop(key, None)

    def __contains__(self, key: object) -> bool:
        return key in self._open or bool(self._kept_for(key)) or self._is_on_workers(key)

    def __iter__(self) -> Iterator[Any]:
        stepped = {} if self.shards is None else self.shards.stepped()
        return iter([key for key in stepped | self._kept | self._open if key in self])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return repr(self.copy())

    def __reduce__(self) -> Any:
        return self.copy().__reduce__()

    def items(self) -> ItemsView[Any, Any]:
        self._bring(list(self))
        return super().items()

    def values(self) -> ValuesView[Any]:
        self._bring(list(self))
        return super().values()

    # Mapping's own versions of these would take a default for an entry.
    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def pop(self, key: Any, *default: Any) -> Any:
        return super().pop(key) if key in self else {}.pop(key, *default)

    def clear(self) -> None:
        for key in self:
            del self[key]
        self._as_fetched.clear()

    def copy(self) -> collections.defaultdict[Any, Any]:
        """All of it at once. What has not been asked for since the last step is in host memory."""
        keys = list(self)
        fetched = self._fetch(keys)
        closed = {key: fetched.get(key, {}) | self._kept_for(key) for key in keys}
        if self._is_offloaded():
            _offload.hand_out(closed.values(), may_edit=False)
        return collections.defaultdict(dict, closed | self._open)

    def take_over(self, shards: Shards) -> None:
        """Starts to use a job whose workers hold some other state."""
        for p in shards.stepped():
            if p not in self._superseded and p not in self._open:
                self.keep(p, self._kept_for(p))
        self.shards, self.touched = shards, True

    def detach_entries(self) -> None:
        for entry in list(self._entries.values()):
            if entry.place is not None:
                self._detach(entry.place[1])

    def keep(self, p: Tensor, values: Values) -> None:
        """Sets an entry that the caller does not hold. Its planes stay off the GPU until needed."""
        self.touched = True
        self._kept[p] = self._moved(values, torch.device("cpu"))
        self._superseded[p] = None
        self._open.pop(p, None)

    def close_entries(self) -> dict[Tensor, Values]:
        """Takes back the open entries. Returns all that the workers have yet to be told of."""
        for key, values in list(self._open.items()):
            if isinstance(key, Tensor):
                self.keep(key, values)
        return {p: self._kept[p] for p in self._superseded}

    def withdraw(self) -> None:
        """Brings everything into this process, and stops using the job."""
        self._bring(list(self))
        self._as_fetched.clear()
        self.shards = None

    def flush(self, shards: Shards) -> None:
        """Sends the workers what has changed, for the parameters that they hold."""
        held, size = shards.held(), 0
        batch: list[Tensor] = []
        changed: dict[Tensor, Packed] = {}
        # A batch at a time, so that what was loaded is freed as the workers' memory fills.
        for p in [p for p in self.close_entries() if p in held]:
            packed = shards.pack(p, self._kept[p])
            batch.append(p)
            if self._differs(shards, p, packed):
                changed[p] = packed
                size += sum(plane.nbytes for plane in packed.planes.values())
            if size >= _BATCH_BYTES:
                self._pass_on(shards, batch, changed)
                batch, changed, size = [], {}, 0
        self._pass_on(shards, batch, changed)
        self._as_fetched.clear()
        self.touched = False

    def _differs(self, shards: Shards, p: Tensor, packed: Packed) -> bool:
        if p not in shards.stepped():
            return bool(packed.steps or packed.planes)
        return p not in self._as_fetched or self._as_fetched[p] != shards.fingerprint(p, packed)

    def _pass_on(self, shards: Shards, batch: list[Tensor], changed: dict[Tensor, Packed]) -> None:
        if was_loaded := bool(changed):
            shards.load(changed)
        for p in batch:
            del self._superseded[p]
            if others := self._kept_for(p):
                self._kept[p] = others
            else:
                del self._kept[p]
        changed.clear()
        if was_loaded and self._is_offloaded():
            _native.release_freed_memory()

    def _is_offloaded(self) -> bool:
        return any(user.offload for user in self.users)

    def _detach(self, key: Any) -> None:
        if (entry := self._entries.pop(id(key), None)) is not None:
            entry.detach()

    def _kept_for(self, key: Any) -> Values:
        is_whole = key in self._superseded
        kept = self._kept.get(key, {}).items()
        return {name: value for name, value in kept if is_whole or name not in self._workers_keys}

    def _bring(self, keys: list[Any]) -> None:
        """Moves the truth about these from the workers to `_kept`."""
        for p, values in self._fetch(keys).items():
            if self.shards is not None and self._fits(p, values):
                self._as_fetched[p] = self.shards.fingerprint(p, self.shards.pack(p, values))
            self.keep(p, values | self._kept_for(p))

    def _is_on_workers(self, key: Any) -> bool:
        if self.shards is None or key in self._superseded or key in self._open:
            return False
        return key in self.shards.stepped()

    def _fetch(self, keys: list[Any]) -> dict[Tensor, Values]:
        return {} if self.shards is None else self.shards.read(filter(self._is_on_workers, keys))

    def _fits(self, p: Tensor, values: Values) -> bool:
        """False if the parameter has changed its form since the last step."""
        return all(fits(values[key], p) for key in self._planes if key in values)

    def _moved(self, values: Values, device: torch.device) -> Values:
        planes = (key for key in self._planes if isinstance(values.get(key), Tensor))
        return values | {key: values[key].to(device) for key in planes}
