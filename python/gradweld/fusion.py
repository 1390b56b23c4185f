"""How a job's collectives are grouped: its settings, what is waiting, and its statistics."""

import dataclasses
import json
from typing import Any, Literal, TypedDict, TypeVar

from typing_extensions import Unpack

from gradweld import _native

Strategy = Literal["none", "size", "count", "time", "adaptive"]


class Settings(TypedDict, total=False):
    strategy: Strategy
    max_bytes: int
    max_operations: int
    max_delay: float
    alignment: int
    min_bytes: int
    unified: bool
    overlap: bool


@dataclasses.dataclass(frozen=True)
class Policy:
    strategy: Strategy
    max_bytes: int
    max_operations: int
    max_delay: float
    """In seconds."""
    alignment: int
    min_bytes: int
    unified: bool
    overlap: bool
    enabled: bool


@dataclasses.dataclass(frozen=True)
class Counters:
    operations_submitted: int = 0
    bytes_submitted: int = 0
    operations_fused: int = 0
    bytes_fused: int = 0
    skipped_large: int = 0
    skipped_small: int = 0
    groups: int = 0
    groups_by_reason: dict[str, int] = dataclasses.field(default_factory=dict)
    flushes: int = 0
    operations_per_group: float = 0
    bytes_per_group: float = 0
    route_cache_hits: int = 0
    route_cache_misses: int = 0


@dataclasses.dataclass(frozen=True)
class Statistics:
    total: Counters
    collectives: dict[str, Counters]
    """By name, such as "all_reduce"."""
    pending_operations: int
    pending_bytes: int
    max_bytes: int
    """This and the next two are the limits as the adaptive strategy has tuned them."""
    max_operations: int
    max_delay: float
    bytes_per_second: float


@dataclasses.dataclass(frozen=True)
class Operation:
    """A collective that some rank has submitted and that is not yet under way."""

    id: int
    name: str
    collective: str
    priority: int
    bytes: int
    age: float
    """In seconds."""
    ready: bool
    """Every rank has submitted it."""
    missing_ranks: list[int]
    offset: int | None = None
    """In its group, which it joins when it is ready."""
    group: int | None = None
    """Once that is sealed."""


@dataclasses.dataclass(frozen=True)
class Group:
    """A sealed group that is not yet under way."""

    id: int
    reason: str
    bytes: int
    operations: list[int]


class Fusion:
    """Any one rank may call these. Each acts on the whole job, after that rank's submissions."""

    def __init__(self, session: _native.Session, client: object) -> None:
        self._session = session
        self._client = client  # Which would otherwise leave the job when it is collected.

    def configure(self, **settings: Unpack[Settings]) -> Policy:
        """Changes the settings that are given, after a flush, and returns them all."""
        if unknown := settings.keys() - Settings.__annotations__.keys():
            known = ", ".join(Settings.__annotations__)
            raise TypeError(f"fusion has no setting {min(unknown)!r}. It has {known}.")
        return _load(Policy, self._call(policy=settings)["status"]["policy"])

    @property
    def policy(self) -> Policy:
        return self.configure()

    def disable(self) -> None:
        """Refuses new operations other than barriers. Those that any rank has submitted go on."""
        self._call(policy={"enabled": False})

    def enable(self) -> None:
        self._call(policy={"enabled": True})

    def flush(self, collective: str | None = None) -> None:
        """Starts what is pending of one collective, such as "all_reduce", or of all."""
        self._call(flush=collective or "")

    def pending(self) -> list[Operation]:
        """The oldest 10,000 at most."""
        return [_load(Operation, each) for each in self._call(list=True)["operations"]]

    def find(self, name: str) -> Operation | None:
        """The oldest pending operation of that name."""
        return next((_load(Operation, each) for each in self._call(find=name)["operations"]), None)

    def ready_groups(self) -> list[Group]:
        return [_load(Group, each) for each in self._call(list=True)["ready_groups"]]

    def statistics(self) -> Statistics:
        status = self._call()["status"]
        total, used = _load(Counters, status.pop("total")), status.pop("collectives")
        unused = {"groups_by_reason": dict.fromkeys(total.groups_by_reason, 0)}
        each = {c.name: _load(Counters, used.get(c.name, unused)) for c in _native.Collective}
        del status["policy"]
        return _load(Statistics, status, total=total, collectives=each)

    def _call(self, **request: object) -> Any:
        text = json.dumps(request, allow_nan=False, default=_plain)
        return json.loads(_native.fusion(self._session, text))


def _plain(value: Any) -> object:
    if not hasattr(value, "item"):
        raise TypeError(f"expected a number, a bool or a name, not {value!r}")
    return value.item()


_Record = TypeVar("_Record")


def _load(record: type[_Record], fields: dict[str, Any], **loaded: object) -> _Record:
    """Protobuf's JSON has 64-bit numbers as text, and whole floats as integers."""

    def convert(value: Any, kind: object) -> object:
        if isinstance(value, dict):
            return {key: int(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(int, value))
        return float(value) if kind is float else int(value) if kind in (int, int | None) else value

    kinds = record.__annotations__
    return record(**{key: convert(value, kinds[key]) for key, value in fields.items()}, **loaded)
