"""Finds a job's ranks, and lets them swap a few strings, through torch.distributed's store."""

import dataclasses
import functools
import os
import time
import warnings

import torch
import torch.distributed as dist
from torch._C import _DistError as DistError
from torch._C._distributed_c10d import Store
from torch.distributed.rendezvous import rendezvous

from gradweld import _native
from gradweld.errors import DeadlineError, InvalidArgumentError, UnavailableError

# False: this process alone. True: every rank. Or the ranks of one process group.
Ranks = bool | dist.ProcessGroup

_WARN_AFTER_SECONDS = 30
PROBE_TAG = 0x6777


@functools.cache
def _from_launcher() -> tuple[Store, int, int]:
    found: tuple[Store, int, int] = next(rendezvous("env://"))
    return found


def _check(ranks: Ranks) -> None:
    if not isinstance(ranks, bool | dist.ProcessGroup):
        raise TypeError(f"expected a bool or a process group with this rank in it, not {ranks!r}")


@dataclasses.dataclass(frozen=True)
class PortableRanks:
    """Ranks in a form that can be pickled, which a process group cannot."""

    members: bool | tuple[int, ...]

    @classmethod
    def of(cls, ranks: Ranks) -> "PortableRanks":
        _check(ranks)
        return cls(ranks if isinstance(ranks, bool) else tuple(dist.get_process_group_ranks(ranks)))

    @property
    def is_data_parallel(self) -> bool:
        return self.members is not False

    def resolve(self) -> Ranks:
        if isinstance(self.members, bool):
            return self.members
        for group, members in dist.distributed_c10d._world.pg_group_ranks.items():
            if tuple(members) == self.members and isinstance(group, dist.ProcessGroup):
                return group
        raise InvalidArgumentError(f"this rank is in no process group of ranks {self.members}")


@dataclasses.dataclass(frozen=True)
class Rendezvous:
    store: Store | None  # A rank that is alone needs none.
    rank: int
    world_size: int
    scope: str  # Tells these ranks from others that use the store.
    timeout: float
    group: dist.ProcessGroup | None = None  # Of the same ranks, to ask whether one has died.

    @classmethod
    def among(cls, ranks: Ranks, timeout: float) -> "Rendezvous":
        _check(ranks)
        if ranks is not False and dist.is_initialized():
            group = dist.distributed_c10d._get_default_group() if ranks is True else ranks
            store = dist.distributed_c10d._get_default_store()
            members = dist.get_process_group_ranks(group)
            return cls(store, group.rank(), len(members), str(hash(tuple(members))), timeout, group)
        if ranks is True and os.environ.get("WORLD_SIZE", "1") != "1":
            return cls(*_from_launcher(), "launcher", timeout)
        return cls(None, 0, 1, "", timeout)

    def open(
        self, settings: _native.Settings, device: torch.device | None = None, offload: bool = False
    ) -> _native.Session:
        """Starts a job with the other ranks. With `device`, it can run an optimizer there."""
        host, name = os.environ.get("MASTER_ADDR", ""), None if device is None else str(device)
        return _native.Session(
            settings, self.rank, self.world_size, self._gather, host, name, offload=offload
        )

    def _gather(self, value: str) -> list[str]:
        """Returns every rank's value. All must call it, equally often."""
        if self.store is None:
            return [value]
        # torchrun's store outlives the ranks that it restarts.
        scope = f"gradweld/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/{self.scope}"
        try:
            turn = self.store.add(f"{scope}/turns/{self.rank}", 1)
            keys = [f"{scope}/{turn}/{rank}" for rank in range(self.world_size)]
            self.store.set(keys[self.rank], value)
            self._await(self.store, keys)
            return [self.store.get(key).decode() for key in keys]
        except DistError as error:
            raise UnavailableError(
                f"lost torch.distributed's store, which rank 0 or the launcher hosts: {error}"
            ) from error

    def _await(self, store: Store, keys: list[str]) -> None:
        # The store's own wait could be neither interrupted nor asked who is missing.
        start, probe_at, warn_at = time.monotonic(), 1.0, _WARN_AFTER_SECONDS
        while not store.check(keys):
            waited = time.monotonic() - start
            time.sleep(min(0.001 + waited / 10, 0.1))
            if waited < min(probe_at, self.timeout):
                continue
            probe_at = waited + 2
            missing = [rank for rank, key in enumerate(keys) if not store.check([key])]
            for rank in missing:
                if self._is_dead(rank) and not store.check([keys[rank]]):
                    raise UnavailableError(f"rank {rank} exited or was killed before it joined")
            names = ", ".join(f"rank {rank}" for rank in missing)
            text = f"rank {self.rank} waited {waited:.0f}s for {names} to join"
            if missing and waited >= self.timeout:
                raise DeadlineError(f"{text}. Set GRADWELD_TIMEOUT to allow longer.")
            if missing and waited >= warn_at:
                warnings.warn(text, stacklevel=1)
                warn_at *= 2

    def _is_dead(self, rank: int) -> bool:
        if has_lost := getattr(self.group, "has_lost", None):
            return bool(has_lost(rank))
        # Gloo refuses a receive from a peer whose connection has closed. Nothing is ever sent.
        try:
            if self.group is not None and "gloo" in dist.get_backend_config(self.group):
                self.group.recv([torch.empty(1, device="cpu")], rank, PROBE_TAG)
        except RuntimeError:
            return True
        return False
