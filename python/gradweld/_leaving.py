"""Sees to it that a rank leaves its job."""

import functools
import multiprocessing.util
import os
from collections.abc import Callable
from typing import NoReturn

from gradweld import _native


def close_with(owner: object, session: _native.Session) -> Callable[[], object]:
    """Closes the session when `owner` is collected, the process ends or the result is called."""
    if session.world_size > 1 and multiprocessing.parent_process() is not None:
        _linger_in_os_exit()
    # Unlike weakref's finalizer, this also runs when a multiprocessing child ends.
    return multiprocessing.util.Finalize(owner, session.close, exitpriority=0)


@functools.cache
def _linger_in_os_exit() -> None:
    """An embedded rank waits for the others in a C exit handler, which a forked child skips."""
    exit_now = os._exit

    def exit_after_the_others(status: int) -> NoReturn:
        if status == 0:
            _native.await_closed()
        exit_now(status)

    os._exit = exit_after_the_others
