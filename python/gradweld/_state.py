"""`optimizer.state`: torch's defaultdict in front, and the workers behind."""

import collections
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor

from gradweld._shards import Packed, Shards, Values, plane_keys

_BLANK = Packed(0, {}).fingerprint()


class State(MutableMapping[Any, Any]):
    """Fetches a parameter's state when it is asked for, and sends edits back before the next step.

    A parameter's truth is its entry in `_open`. Failing that, it is what the workers hold, unless
    that is `_superseded`, together with its entry in `_kept`.
    """

    def __init__(self, rule: str) -> None:
        self.shards: Shards | None = None
        self.touched = False  # Since the last `flush`.
        self._planes = plane_keys(rule)
        self._workers_keys = {*self._planes, *(["step"] if rule == "adam" else [])}
        self._open: dict[Any, Any] = {}  # The caller has these, and may edit them.
        self._kept: dict[Tensor, Values] = {}  # Planes are in host memory.
        self._superseded: dict[Tensor, None] = {}
        self._as_fetched: dict[Tensor, object] = {}

    def __getitem__(self, key: Any) -> Any:
        if key not in self._open:
            values = self._fetch([key]).get(key, {})
            if values and self.shards is not None and self._fits(key, values):
                self._as_fetched[key] = self.shards.pack(key, values).fingerprint()
            values |= self._kept.get(key, {})
            self[key] = self._moved(values, key.device) if values else values
        return self._open[key]

    def __setitem__(self, key: Any, values: Any) -> None:
        self._open[key] = values
        self._supersede(key)

    def __delitem__(self, key: Any) -> None:
        if key not in self:
            raise KeyError(key)
        self._open.pop(key, None)
        self._supersede(key)

    def __contains__(self, key: object) -> bool:
        return key in self._open or key in self._kept or self._is_on_workers(key)

    def __iter__(self) -> Iterator[Any]:
        stepped = {} if self.shards is None else self.shards.stepped()
        return iter([key for key in stepped | self._kept | self._open if key in self])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return repr(self.copy())

    def __reduce__(self) -> Any:
        return self.copy().__reduce__()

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
        closed = {key: fetched.get(key, {}) | self._kept.get(key, {}) for key in keys}
        return collections.defaultdict(dict, closed | self._open)

    def replace(self, state: Mapping[Any, Any]) -> None:
        if state is not self:
            entries = dict(state.items())
            self.clear()
            self.update(entries)

    def keep(self, p: Tensor, values: Values) -> None:
        """Sets an entry that the caller does not hold. Its planes stay off the GPU until needed."""
        moved = self._moved(values, torch.device("cpu"))
        self._supersede(p)
        if moved:
            self._kept[p] = moved
        self._open.pop(p, None)

    def close_entries(self) -> dict[Tensor, Values]:
        """Takes back the open entries. Returns all that the workers have yet to be told of."""
        for key, values in list(self._open.items()):
            if isinstance(key, Tensor):
                self.keep(key, values)
        return {p: self._kept.get(p, {}) for p in self._superseded}

    def withdraw(self) -> None:
        """Brings everything into this process, and leaves the job."""
        for p, values in self._fetch(list(self)).items():
            self.keep(p, values | self._kept.get(p, {}))
        self._as_fetched.clear()
        shards, self.shards = self.shards, None
        if shards is not None:
            shards.client.close()

    def flush(self, shards: Shards) -> None:
        """Sends the workers what has changed, for the parameters that they hold."""
        held, changed = shards.held(), {}
        pending = {p: values for p, values in self.close_entries().items() if p in held}
        for p, values in pending.items():
            packed = shards.pack(p, values)
            before = self._as_fetched.get(p) if p in shards.stepped() else _BLANK
            if before is None or before != packed.fingerprint():
                changed[p] = packed
        if changed:
            shards.load(changed)
        self._as_fetched.clear()
        for p, values in pending.items():
            del self._superseded[p]
            self._kept.pop(p, None)
            if others := {k: v for k, v in values.items() if k not in self._workers_keys}:
                self._kept[p] = others
        self.touched = False

    def _supersede(self, key: Any) -> None:
        if isinstance(key, Tensor):
            self.touched = True
            self._superseded[key] = None
            self._kept.pop(key, None)

    def _is_on_workers(self, key: Any) -> bool:
        if self.shards is None or key in self._superseded:
            return False
        return key in self.shards.stepped()

    def _fetch(self, keys: list[Any]) -> dict[Tensor, Values]:
        return {} if self.shards is None else self.shards.read(filter(self._is_on_workers, keys))

    def _fits(self, p: Tensor, values: Values) -> bool:
        """False once the parameter has been resized, and before its state has been too."""
        return all(values[key].shape == p.shape for key in self._planes if key in values)

    def _moved(self, values: Values, device: torch.device) -> Values:
        planes = (key for key in self._planes if isinstance(values.get(key), Tensor))
        return values | {key: values[key].to(device) for key in planes}
