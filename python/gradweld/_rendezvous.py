"""Finds a job's ranks, and lets them swap a few strings, through torch.distributed's store."""

import collections
import functools
import os
import time
import warnings

import torch
import torch.distributed as dist
from torch._C import _DistError as DistError
from torch._C._distributed_c10d import Store
from torch.distributed.rendezvous import rendezvous

from gradweld.errors import DeadlineError, UnavailableError

# False: this process alone. True: every rank. Or the ranks of one process group.
Ranks = bool | dist.ProcessGroup

_WARN_AFTER_SECONDS = 30
_PROBE_TAG = 0x6777

_rounds: collections.Counter[str] = collections.Counter()


@functools.cache
def _from_launcher() -> tuple[Store, int, int]:
    found: tuple[Store, int, int] = next(rendezvous("env://"))
    return found


class Rendezvous:
    def __init__(self, ranks: Ranks, timeout: float) -> None:
        if not isinstance(ranks, bool | dist.ProcessGroup):
            raise TypeError(
                f"expected a bool or a process group with this rank in it, not {ranks!r}"
            )
        self.rank, self._members = 0, [0]
        self._timeout = timeout
        self._gloo: dist.ProcessGroup | None = None
        if ranks is not False and dist.is_initialized():
            group = dist.distributed_c10d._get_default_group() if ranks is True else ranks
            self._store = dist.distributed_c10d._get_default_store()
            self.rank, self._members = group.rank(), dist.get_process_group_ranks(group)
            self._gloo = group if "gloo" in dist.get_backend_config(group) else None
        elif ranks is True and os.environ.get("WORLD_SIZE", "1") != "1":
            self._store, self.rank, size = _from_launcher()
            self._members = list(range(size))
        self.world_size = len(self._members)
        self.host = os.environ.get("MASTER_ADDR", "")

    def gather(self, value: str) -> list[str]:
        """Returns every rank's value. All must call it, equally often."""
        # torchrun's store outlives the ranks that it restarts.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        scope = f"gradweld/{attempt}/{hash(tuple(self._members))}"
        _rounds[scope] += 1
        keys = [f"{scope}/{_rounds[scope]}/{rank}" for rank in range(self.world_size)]
        try:
            self._store.set(keys[self.rank], value)
            self._await(keys)
            return [self._store.get(key).decode() for key in keys]
        except DistError as error:
            raise UnavailableError(
                f"lost torch.distributed's store, which rank 0 or the launcher hosts: {error}"
            ) from error

    def _await(self, keys: list[str]) -> None:
        # The store's own wait could be neither interrupted nor asked who is missing.
        start, probe_at, warn_at = time.monotonic(), 1.0, _WARN_AFTER_SECONDS
        while not self._store.check(keys):
            waited = time.monotonic() - start
            time.sleep(min(0.001 + waited / 10, 0.1))
            if waited < min(probe_at, self._timeout):
                continue
            probe_at = waited + 2
            missing = [rank for rank, key in enumerate(keys) if not self._store.check([key])]
            for rank in missing:
                if self._is_dead(rank) and not self._store.check([keys[rank]]):
                    raise UnavailableError(f"rank {rank} exited or was killed before it joined")
            names = ", ".join(f"rank {rank}" for rank in missing)
            text = f"rank {self.rank} waited {waited:.0f}s for {names} to join"
            if missing and waited >= self._timeout:
                raise DeadlineError(f"{text}. Set GRADWELD_TIMEOUT to allow longer.")
            if missing and waited >= warn_at:
                warnings.warn(text, stacklevel=1)
                warn_at *= 2

    def _is_dead(self, rank: int) -> bool:
        """Gloo refuses a receive from a peer whose connection has closed. Nothing is ever sent."""
        try:
            if self._gloo is not None:
                self._gloo.recv([torch.empty(1, device="cpu")], rank, _PROBE_TAG)
        except RuntimeError:
            return True
        return False
