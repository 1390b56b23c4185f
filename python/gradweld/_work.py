"""A collective as torch.distributed's callers see it."""

import threading
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradweld import _native
from gradweld._futures import when_done
from gradweld.errors import DeadlineError, Error

_initialize = dist.Work.__init__


class Work(dist.Work):
    __slots__ = ("_future", "_recorded", "_result", "_work")

    def __init__(
        self,
        work: _native.Work | None,
        result: list[Tensor],
        recorded: threading.Event | None = None,
    ) -> None:
        """Without `work`, it has already succeeded."""
        _initialize(self)
        self._work = work
        self._result = result
        self._recorded = recorded
        self._future: torch.futures.Future[Any] | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout else None  # To torch, zero is no limit.
        if self._work is not None and not self._work.wait(seconds):
            raise DeadlineError(f"the collective was not done after {seconds} seconds")
        if self._recorded is not None:
            self._recorded.wait(1)  # The thread that sets it may be busy with a user's callback.
        return True

    def synchronize(self) -> None:
        self.wait()

    block_current_stream = synchronize

    def is_completed(self) -> bool:
        if self._work is None:
            return True
        self._work.urge()
        return self._work.done()

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Error | None:
        try:
            if self._work is not None and self._work.finished():
                self._work.wait(None)
        except Error as error:
            return error
        return None

    def result(self) -> list[Tensor]:
        self.wait()
        return self._result

    def _source_rank(self) -> int:
        if self._work is None:
            raise RuntimeError("only a recv has a source")
        self.wait()
        return self._work.source()

    source_rank = _source_rank

    def get_future(self) -> "torch.futures.Future[Any]":
        if self._future is None:
            devices: list[Any] = list({each.device for each in self._result if each.is_cuda})
            done: torch.futures.Future[Any] = torch.futures.Future(devices=devices)
            work, result = self._work, self._result

            # An error reaches C++ callers only if it is raised in a callback.
            def outcome(_: object) -> list[Tensor]:
                if work is not None:
                    work.wait(None)
                return result

            self._future = done.then(outcome)
            if work is None:
                done.set_result(None)
            else:
                work.urge()
                when_done(work, lambda: done.set_result(None))
        return self._future


class Works(dist.Work):
    """Those of one coalescing block."""

    def __init__(self, works: list[Work]) -> None:
        super().__init__()
        self._works = works

    def wait(self, timeout: timedelta | None = None) -> bool:
        return all(work.wait(timeout) for work in self._works)

    def is_completed(self) -> bool:
        return sum(work.is_completed() for work in self._works) == len(self._works)

    def get_future(self) -> "torch.futures.Future[Any]":
        return torch.futures.collect_all([work.get_future() for work in self._works])
