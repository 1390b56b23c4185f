"""Completes torch's futures, on threads that may take the GIL as the data threads may not.

Callbacks run one at a time, so that those that start collectives do so in one order on every rank.
But one may wait for another, so when the line stands still a further thread takes it on.
"""

import contextlib
import functools
import os
import queue
import select
import threading
import traceback
from collections.abc import Callable

from gradweld import _native
from gradweld.errors import Error

_Callback = Callable[[], None]
_THREAD_NAME = "gradweld-futures"
_STANDSTILL_MS = 50


def _start(target: _Callback) -> None:
    threading.Thread(target=target, name=_THREAD_NAME, daemon=True).start()


class _Completer:
    def __init__(self) -> None:
        self._signal = os.eventfd(0)
        self._watched: dict[_Callback, _native.Work] = {}
        self._due: queue.SimpleQueue[_Callback] = queue.SimpleQueue()
        self._begun = 0
        _start(self._watch)
        _start(functools.partial(self._call_back, True))

    def add(self, work: _native.Work, callback: _Callback) -> None:
        self._watched[callback] = work
        work.signal(self._signal)

    def _watch(self) -> None:
        poller = select.poll()
        poller.register(self._signal, select.POLLIN)
        while True:
            begun = self._begun
            if poller.poll(None if self._due.empty() else _STANDSTILL_MS):
                os.eventfd_read(self._signal)
                self._collect()
            elif begun == self._begun:
                _start(functools.partial(self._call_back, False))

    def _collect(self) -> None:
        for callback, work in self._watched.copy().items():
            if work.finished():
                del self._watched[callback]
                self._due.put(callback)

    def _call_back(self, forever: bool) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                self._call(self._due.get(block=forever))

    def _call(self, callback: _Callback) -> None:
        self._begun += 1
        try:
            callback()
        except Exception:
            traceback.print_exc()


@functools.cache
def _completer() -> _Completer:
    return _Completer()


def when_done(work: _native.Work, callback: _Callback) -> None:
    """Calls `callback` on another thread."""

    def wait_and_call() -> None:
        with contextlib.suppress(Error):
            work.wait(None)
        callback()

    if threading.current_thread().name == _THREAD_NAME:
        _start(wait_and_call)  # The caller is likely to wait for it, as PowerSGD's callbacks do.
    else:
        _completer().add(work, callback)
