"""Makes whatever uses a weight wait until the step that runs in the background has written it.

Until then the parameter's class is one that sees every torch function, and its module has a hook,
for kernels that bypass those. Both are gone once the weight has been used.
"""

import atexit
import functools
import os
from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from gradweld._shards import Shards
from gradweld.errors import Error

# These say nothing of the values.
_PROPERTIES = "grad shape dtype device layout ndim requires_grad is_cuda is_cpu is_meta is_leaf"
_METHODS = "size dim numel is_floating_point element_size"
_BLIND = {
    Tensor.grad.__set__,  # type: ignore[union-attr]
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(Tensor, name) for name in _METHODS.split()),
}


class _Awaited:
    __slots__ = ()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _BLIND:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if not _admit(tree_leaves((args, kwargs))):
            finish_all()  # It is in a container that only torch can open.
        return func(*args, **kwargs)

    # A copy of a model must have neither this class nor the hooks.
    def __deepcopy__(self, memo: Any) -> Any:
        finish_all()
        return self.__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        finish_all()
        return self.__reduce_ex__(protocol)


class AwaitedParameter(_Awaited, nn.Parameter):  # type: ignore[misc]
    pass


class AwaitedTensor(_Awaited, Tensor):  # type: ignore[misc]
    pass


_GUARDS: dict[type, type] = {nn.Parameter: AwaitedParameter, Tensor: AwaitedTensor}
_ORIGINALS = {guard: original for original, guard in _GUARDS.items()}


class Arrivals:
    """One step's weights. It lives, and keeps the job alive, until the step is known to be done."""

    under_way: ClassVar[dict["Arrivals", None]] = {}

    def __init__(self, shards: Shards) -> None:
        self._shards, self._table = shards, shards.table
        self._awaited: dict[int, Tensor] = {}
        self._hooks: list[Any] = []

    def guard(self, models: Iterable[nn.Module]) -> None:
        _finish_where_unseen()
        self.under_way[self] = None
        modules = [module for model in models for module in model.modules()]
        if any(isinstance(module, torch.jit.ScriptModule) for module in modules):
            return self.finish()
        self._hooks = [m.register_forward_pre_hook(_before_forward, prepend=True) for m in modules]
        unguarded = []
        for p in self._shards.held():
            if type(p) in _GUARDS:
                self._awaited[id(p)] = p
                p.__class__ = _GUARDS[type(p)]
            else:
                unguarded.append(p)
        for p in unguarded:
            self._table.await_weights(p)

    def admit(self, p: Tensor) -> None:
        if id(p) not in self._awaited:
            return
        try:
            is_done = self._table.await_weights(p)
        except Error:
            self._let_go()
            raise
        _unguard(p)
        self._awaited.pop(id(p), None)
        if is_done:
            self._let_go()

    def finish(self) -> None:
        """An interrupt leaves the guards in place."""
        if self not in self.under_way:
            return
        try:
            self._table.await_step()
        except Error:
            self._let_go()
            raise
        self._let_go()

    def _let_go(self) -> None:
        for p in list(self._awaited.values()):
            _unguard(p)
        for hook in self._hooks:
            hook.remove()
        self._awaited, self._hooks = {}, []
        self.under_way.pop(self, None)


def finish_all() -> None:
    for arrivals in list(Arrivals.under_way):
        arrivals.finish()


def _unguard(p: Tensor) -> None:
    p.__class__ = _ORIGINALS.get(type(p), type(p))


def _admit(values: Iterable[Any]) -> bool:
    awaited = [value for value in values if type(value) in _ORIGINALS]
    for p in awaited:
        for arrivals in list(Arrivals.under_way):
            arrivals.admit(p)
        _unguard(p)
    return bool(awaited)


def _before_forward(module: nn.Module, args: object) -> None:
    if module.training or torch.is_grad_enabled():
        _admit(module._parameters.values())
    else:
        finish_all()  # torch's fast paths for inference shun hooks, and round differently.


@functools.cache
def _finish_where_unseen() -> None:
    """Compiled code reads weights by address, a fork would copy half a step, and an exit cut it."""
    frames = torch._dynamo.eval_frame
    original = frames._callback_from_stance

    def entering(callback: Any) -> Any:
        if Arrivals.under_way and callback is not None:
            finish_all()
        return original(callback)

    frames._callback_from_stance = entering
    os.register_at_fork(before=finish_all)
    atexit.register(finish_all)
