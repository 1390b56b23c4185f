"""Makes whatever uses a weight wait until the step that runs in the background has written it.

Until then the parameter's class is one that sees torch's functions, the few that bypass it are
wrapped, and a call of its module waits too, for kernels that are not torch's. All of that is undone
when the step is.
"""

import atexit
import functools
import os
import sys
import weakref
from collections.abc import Callable, Iterable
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
# By module. These take a tensor without asking its class.
_UNSEEN = {
    "torch": ("tensor", "as_tensor", "asarray", "to_dlpack"),
    "torch.jit": ("script", "trace"),
    "torch.nested": ("nested_tensor",),
    "torch.utils.dlpack": ("to_dlpack",),
    "torch._functorch.vmap": ("_add_batch_dim",),
    "torch._functorch.eager_transforms": ("_wrap_for_grad",),
    "torch.nn.parallel.data_parallel": ("replicate",),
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
        # Parameter(p) took p for a subclass, and now expects p's own type.
        if sys._getframe(1).f_code is nn.Parameter.__new__.__code__ and cls is AwaitedParameter:
            return nn.Parameter(func(*args, **kwargs), requires_grad=False)
        return func(*args, **kwargs)

    def as_subclass(self, cls: type) -> Any:
        return self.trigger_wait().as_subclass(cls)

    def trigger_wait(self) -> Any:
        """gradweld's collectives call this on a tensor that has yet to come."""
        _admit([self])
        return self

    def __deepcopy__(self, memo: Any) -> Any:
        finish_all()
        return self.__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        finish_all()
        return self.__reduce_ex__(protocol)


class AwaitedParameter(_Awaited, nn.Parameter):
    pass


class AwaitedTensor(_Awaited, Tensor):
    pass


_GUARDS: dict[type, type] = {nn.Parameter: AwaitedParameter, Tensor: AwaitedTensor}
_ORIGINALS = {guard: original for original, guard in _GUARDS.items()}


class _AwaitingCall:
    """Stands where a compiled module keeps its call. Unlike a hook, it is not copied or saved."""

    def __init__(self, module: nn.Module) -> None:
        self.module = weakref.ref(module)
        vars(module)["_compiled_call_impl"] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module: Any = self.module()
        if module.training or torch.is_grad_enabled():
            _admit(module._parameters.values())
        else:
            finish_all()  # torch's fast paths for inference shun subclasses, and round differently.
        return module._call_impl(*args, **kwargs)

    def __reduce__(self) -> Any:
        return type(None), ()

    def remove(self) -> None:
        if (module := self.module()) is not None and module._compiled_call_impl is self:
            del vars(module)["_compiled_call_impl"]


class Arrivals:
    """One step's weights. It lives, and keeps the job alive, until the step is known to be done."""

    under_way: ClassVar[dict["Arrivals", None]] = {}

    def __init__(self, shards: Shards) -> None:
        self._shards, self._table = shards, shards.table
        self._is_over = False
        self._awaited: dict[int, Tensor] = {}
        self._calls: list[_AwaitingCall] = []

    def guard(self, models: Iterable[nn.Module]) -> None:
        _finish_where_unseen()
        self.under_way[self] = None
        _wrap_unseen(True)
        modules = [module for model in models for module in model.modules()]
        if any(isinstance(module, torch.jit.ScriptModule) for module in modules):
            return self.finish()
        self._calls.extend(_AwaitingCall(m) for m in modules if m._compiled_call_impl is None)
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
        if self._is_over:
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
        for call in self._calls:
            call.remove()
        self._awaited, self._calls = {}, []
        self.under_way.pop(self, None)
        _wrap_unseen(bool(self.under_way))
        self._is_over = True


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


@functools.cache
def _awaiting(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        first = args[0] if args else None
        if callable(first) or (isinstance(first, list) and first and torch.is_tensor(first[0])):
            finish_all()
        _admit((*args, *kwargs.values()))
        return function(*args, **kwargs)

    _unwrapped[call] = function
    return call


_unwrapped: dict[Callable[..., Any], Callable[..., Any]] = {}


def _wrap_unseen(wrapped: bool) -> None:
    """Only for a while, since torch's compilers know these functions by their identity."""
    for module, functions in _UNSEEN.items():
        names = vars(sys.modules[module]) if module in sys.modules else {}
        for name in filter(names.__contains__, functions):
            original = _unwrapped.get(names[name], names[name])
            names[name] = _awaiting(original) if wrapped else original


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
