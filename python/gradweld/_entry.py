"""`optimizer.state[p]`."""

import collections
from collections.abc import Iterator, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any

from torch import Tensor

from gradweld._shards import Values

if TYPE_CHECKING:
    from gradweld._state import State


class Entry(MutableMapping[str, Any]):
    """One parameter's dict, which stays current if a script keeps it across steps."""

    def __init__(self, values: Any = ()) -> None:
        self.own: Values = dict(values)  # Once it is no longer in a State.
        self.place: tuple[State, Tensor] | None = None

    def current(self) -> Values:
        return self.own if self.place is None else self.place[0].open(self.place[1])

    def detach(self) -> None:
        self.own, self.place = self.current(), None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return dict  # For `isinstance`. A real subclass would look empty to C code.

    def __getitem__(self, key: str) -> Any:
        return self.current()[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self.current()[key] = value

    def __delitem__(self, key: str) -> None:
        del self.current()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.current())

    def __len__(self) -> int:
        return len(self.current())

    def __or__(self, other: Mapping[str, Any]) -> Values:
        return {**self, **other}

    def __ror__(self, other: Mapping[str, Any]) -> Values:
        return {**other, **self}

    def __repr__(self) -> str:
        return repr(self.current())

    def __reduce__(self) -> Any:
        return collections.OrderedDict(self.current()).__reduce__()

    def copy(self) -> Values:
        return dict(self.current())
