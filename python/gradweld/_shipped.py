"""What `.grad` is once the gradient has gone to the workers."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from gradweld.errors import InvalidArgumentError

_aten = torch.ops.aten


class ShippedGradient(Tensor):
    """It can be dropped, zeroed or added to. Whatever would read it is an error.

    None would not do: code that skips missing gradients would then silently do nothing.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    parameter: Tensor
    added: Tensor | None  # Since the last was shipped.

    @classmethod
    def of(cls, parameter: Tensor, like: Tensor) -> "ShippedGradient":
        made = Tensor._make_wrapper_subclass(
            cls, like.shape, parameter.stride(), dtype=like.dtype, device=like.device
        )
        made.parameter, made.added = parameter, None
        return made

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first = args[0] if args else None
        if func is _aten._foreach_zero_.default:
            for gradient in first or ():
                gradient.zero_()
            return None
        if type(first) is not cls:
            refuse(func)
        parameter = first.parameter
        if func is _aten.detach.default:
            return cls.of(parameter, first)
        if func is _aten.zero_.default:
            parameter.grad = torch.zeros_like(parameter, dtype=first.dtype)
        elif func is _aten.add_.Tensor and isinstance(current := parameter.grad, cls):
            if current.added is None:
                current.added = torch.zeros_like(parameter, dtype=first.dtype)
            current.added.add_(*args[1:], **(kwargs or {}))
        else:
            refuse(func)
        return first

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        refuse("setting .grad.data")

    def trigger_wait(self) -> NoReturn:
        """gradweld's collectives call this on a tensor that stands for another."""
        refuse("a collective")

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"<a gradient of shape {list(self.shape)} that was shipped to gradweld's workers>"

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        refuse("saving it")


def refuse(reader: object) -> NoReturn:
    raise InvalidArgumentError(
        f"{reader} needs a gradient that overlap=True has already shipped to the workers. To clip, "
        "pass max_grad_norm to the optimizer, and read the norm from last_step. To average, pass "
        "data_parallel=True and drop the DDP wrapper. Leave unscaling to GradScaler.step(). For "
        "anything else, run backward under optimizer.no_sync(), which keeps .grad until step(). If "
        "that optimizer is no longer in use, close() it."
    )
