"""Turns any parameter or gradient into what the kernels take: dense, real and on one device."""

import collections
import itertools
from collections.abc import Iterable, Sequence
from typing import NoReturn

import torch
from torch import Tensor

from gradweld import _dtensors, _shipped

_TRAINABLE = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


def is_trained(parameter: Tensor) -> bool:
    if torch.nn.parameter.is_lazy(parameter):
        return False
    return parameter.requires_grad or parameter.grad is not None


def plain(tensor: Tensor) -> Tensor:
    """This rank's part of it, with a complex number as two real ones. It shares the memory."""
    tensor = _dtensors.local(tensor)
    return torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor


def plain_gradient(parameter: Tensor) -> Tensor:
    gradient = parameter.grad
    assert gradient is not None
    if isinstance(gradient, _shipped.ShippedGradient):
        _shipped.refuse("another optimizer")
    if gradient.layout != torch.strided:
        raise RuntimeError(
            "gradweld's optimizers do not support sparse gradients, since their state is dense. "
            "Pass sparse=False to the embedding, or give it an optimizer of torch's."
        )
    return plain(_dtensors.placed_like(gradient, parameter).resolve_conj())


def refuse_differentiable() -> NoReturn:
    raise ValueError(
        "gradweld's optimizers do not support differentiable=True: autograd cannot follow an "
        "update that workers make"
    )


def dense_strides(tensor: Tensor) -> tuple[int, ...]:
    """Its own, if they leave no gaps, as channels-last ones do. Otherwise contiguous ones."""
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    if tensor.is_contiguous() or not tensor.permute(order).is_contiguous():
        order.sort()
    strides, stride = [0] * tensor.ndim, 1
    for dimension in reversed(order):
        strides[dimension] = stride
        stride *= max(tensor.shape[dimension], 1)
    return tuple(strides)


def stand_in(
    tensor: Tensor, strides: Sequence[int], device: str, dtype: torch.dtype | None = None
) -> Tensor:
    copy = torch.empty_strided(tensor.shape, strides, dtype=dtype or tensor.dtype, device=device)
    return copy.copy_(tensor.detach())


def gradient_stand_in(parameter: Tensor, strides: Sequence[int], device: str) -> Tensor:
    weight, gradient = plain(parameter), plain_gradient(parameter)
    widens = torch.promote_types(gradient.dtype, weight.dtype) == weight.dtype
    if gradient.shape != weight.shape or not widens:
        raise RuntimeError(
            f"a {weight.dtype} parameter of shape {list(weight.shape)} cannot take a "
            f"{gradient.dtype} gradient of shape {list(gradient.shape)}"
        )
    return stand_in(gradient, strides, device, weight.dtype)


def copy_back(parameter: Tensor, copy: Tensor) -> None:
    plain(parameter).data.copy_(copy)


def check_writable(tensors: Iterable[Tensor]) -> None:
    """Refuses types that have no kernel, and tensors whose updates would race with each other."""
    spans = []
    for index, tensor in enumerate(tensors):
        if tensor.dtype not in _TRAINABLE or tensor.layout != torch.strided:
            raise TypeError(
                "gradweld trains dense float64, float32, bfloat16, float16 and complex tensors, "
                f"not one of {tensor.dtype} and {tensor.layout}"
            )
        # Tensors with gaps may interleave without sharing an element.
        reach = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        if tensor.data_ptr() and tensor.numel() == reach + 1:
            spans.append((tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes, index))
    for (_, end, first), (start, _, second) in itertools.pairwise(sorted(spans)):
        if start < end:
            raise ValueError(
                f"tensors {first} and {second} share memory. "
                "To tie weights, use one Parameter in both places."
            )


def main_device(tensors: Iterable[Tensor], otherwise: torch.device) -> torch.device:
    """The one with the most elements."""
    elements: collections.Counter[torch.device] = collections.Counter()
    for tensor in tensors:
        if not (tensor.is_cpu or tensor.is_cuda):
            raise ValueError(f"gradweld trains on the CPU and on CUDA GPUs, not on {tensor.device}")
        elements[tensor.device] += tensor.numel()
    return max(elements, key=elements.__getitem__, default=otherwise)
