"""Hands offloaded state to a script and takes it back, off the GPU and without a second copy."""

import functools
import mmap
import os
import sys
import tempfile
import weakref
from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils.weak import WeakIdKeyDictionary

from gradweld import _dtensors

LARGE_BYTES = 64 << 20  # Less than this is simply copied.

# Frameworks bring every tensor of an optimizer's state to the model's device with these.
_MOVERS = {
    "accelerate.optimizer": "move_to_device",
    "lightning.fabric.utilities.optimizer": "move_data_to_device",
    "lightning_fabric.utilities.optimizer": "move_data_to_device",
}
_handed_out = WeakIdKeyDictionary()
_versions = WeakIdKeyDictionary()  # Of tensors that were loaded and not copied.
_lent: "weakref.WeakKeyDictionary[UntypedStorage, Loans]" = weakref.WeakKeyDictionary()


class Loans:
    """The tensors that look at the state where a worker in this process keeps it."""

    def __init__(self) -> None:
        self._places: dict[Hashable, weakref.WeakSet[UntypedStorage]] = {}

    def note(self, place: Hashable, tensor: Tensor) -> Tensor:
        self._places.setdefault(place, weakref.WeakSet()).add(tensor.untyped_storage())
        _lent[tensor.untyped_storage()] = self
        return tensor

    def is_at(self, place: Hashable, value: object) -> bool:
        return isinstance(value, Tensor) and _storage(value) in self._places.get(place, ())

    def is_held(self, place: Hashable) -> bool:
        return bool(self._places.get(place))


def on_disk(sizes: list[int]) -> list[Tensor] | None:
    """Bytes in a file without a name, which the system can page out. None if the disk is full."""
    starts = [0]
    for size in sizes:
        starts.append(starts[-1] + size + -size % mmap.PAGESIZE)
    try:
        with tempfile.TemporaryFile() as file:
            os.posix_fallocate(file.fileno(), 0, starts[-1])
            memory = mmap.mmap(file.fileno(), starts[-1])
    except OSError:
        return None
    return [
        torch.frombuffer(memory, dtype=torch.uint8, count=size, offset=start)
        if size
        else torch.empty(0, dtype=torch.uint8, device="cpu")
        for size, start in zip(sizes, starts, strict=False)
    ]


def taken_in(tensor: Tensor, own: Loans | None, is_large: bool) -> Tensor:
    """What to keep of a loaded tensor until the next step passes it on, and drops it."""
    if _dtensors.is_dtensor(tensor):
        part = taken_in(_dtensors.local(tensor), own, is_large)
        return type(tensor)(part, tensor._spec, requires_grad=False)
    tensor, storage = tensor.detach(), _storage(tensor)
    lender = _lent.get(storage)
    if lender is not None and lender is own:
        return tensor
    if not (is_large and lender is None and type(tensor) is Tensor and tensor.is_cpu):
        return tensor.to("cpu", copy=True)
    # Only memory from torch's own allocator can be copied on write. A file's cannot.
    if storage.resizable() and not storage.is_shared() and not tensor.is_pinned():
        return torch._lazy_clone(tensor)
    if not tensor.is_inference():
        _versions[tensor] = tensor._version
    return tensor


def check_unchanged(tensor: Tensor) -> None:
    tensor = _dtensors.local(tensor)
    if tensor in _versions and _versions[tensor] != tensor._version:
        raise RuntimeError(
            "a tensor that was given to load_state_dict() has been changed since. With offload, "
            "large state is not copied until the next step, so load a deepcopy of a dict that "
            "something else goes on using."
        )


def hand_out(entries: Iterable[Any], may_edit: bool) -> None:
    for name in _MOVERS.keys() & sys.modules.keys():
        _spare_from(name)
    for values in entries:
        for value in values.values() if isinstance(values, dict) else ():
            if isinstance(value, Tensor) and value.is_cpu:
                _handed_out[value] = None
                if may_edit:
                    _versions.pop(_dtensors.local(value), None)


@functools.cache
def _spare_from(module: str) -> None:
    original = getattr(sys.modules[module], _MOVERS[module])

    @functools.wraps(original)
    def move(value: Any, *args: Any, **kwargs: Any) -> Any:
        stays = isinstance(value, Tensor) and value in _handed_out
        return value if stays else original(value, *args, **kwargs)

    setattr(sys.modules[module], _MOVERS[module], move)


def _storage(tensor: Tensor) -> UntypedStorage:
    return _dtensors.local(tensor).untyped_storage()
