"""Completes torch's futures, on a thread that may take the GIL as the data threads may not."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable

from gradweld import _native
from gradweld.errors import Error

_Callback = Callable[[], None]


class _Completer(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="gradweld-futures", daemon=True)
        self._signal = os.eventfd(0)
        self._watched: dict[_Callback, _native.Work] = {}
        self.start()

    def watch(self, work: _native.Work, callback: _Callback) -> None:
        self._watched[callback] = work
        work.signal(self._signal)

    def run(self) -> None:
        while True:
            os.eventfd_read(self._signal)
            self._complete()

    def _complete(self) -> None:
        for callback, work in self._watched.copy().items():
            if work.done():
                del self._watched[callback]
                callback()


@functools.cache
def _completer() -> _Completer:
    return _Completer()


def when_done(work: _native.Work, callback: _Callback) -> None:
    """Calls `callback` on another thread."""

    def wait_and_call() -> None:
        with contextlib.suppress(Error):
            work.wait(None)
        callback()

    if threading.current_thread().name == "gradweld-futures":
        # One future's callback may go on to wait for another future, as PowerSGD's do.
        threading.Thread(target=wait_and_call, name="gradweld-futures", daemon=True).start()
    else:
        _completer().watch(work, callback)
