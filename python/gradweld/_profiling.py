"""Shows collectives in torch's profiler, from their submission until they are done."""

import threading

from torch import Tensor
from torch._C import _autograd

from gradweld import _native
from gradweld._futures import when_done


def record(title: str, tensors: list[Tensor], work: _native.Work) -> threading.Event:
    """The event is set once the record is closed, which must be before the profiler stops."""
    handle = _autograd._record_function_with_args_enter(title, *tensors)
    closed = threading.Event()

    def close() -> None:
        _autograd._record_function_with_args_exit(handle)
        closed.set()

    when_done(work, close)
    return closed
