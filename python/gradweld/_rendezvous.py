"""Finds a job's ranks, and lets them swap a few strings, through torch.distributed's store."""

import collections
import functools
import os
import time
import warnings

import torch.distributed as dist
from torch._C._distributed_c10d import Store
from torch.distributed.rendezvous import rendezvous

from gradweld.errors import DeadlineError

# False: this process alone. True: every rank. Or the ranks of one process group.
Ranks = bool | dist.ProcessGroup

_WARN_AFTER_SECONDS = 30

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
        if ranks is not False and dist.is_initialized():
            group = dist.distributed_c10d._get_default_group() if ranks is True else ranks
            self._store = dist.distributed_c10d._get_default_store()
            self.rank, self._members = group.rank(), dist.get_process_group_ranks(group)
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
        self._store.set(keys[self.rank], value)
        self._await(keys)
        return [self._store.get(key).decode() for key in keys]

    def _await(self, keys: list[str]) -> None:
        # The store's own wait could be neither interrupted nor asked who is missing.
        start, warn_at = time.monotonic(), _WARN_AFTER_SECONDS
        while not self._store.check(keys):
            waited = time.monotonic() - start
            if waited >= min(warn_at, self._timeout):
                missing = (f"rank {r}" for r, k in enumerate(keys) if not self._store.check([k]))
                text = f"rank {self.rank} waited {waited:.0f}s for {', '.join(missing)} to join"
                if waited >= self._timeout:
                    raise DeadlineError(f"{text}. Set GRADWELD_TIMEOUT to allow longer.")
                warnings.warn(text, stacklevel=1)
                warn_at *= 2
            time.sleep(min(0.001 + waited / 10, 0.1))
