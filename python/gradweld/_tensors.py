"""What the kernels need of the tensors that they write."""

import itertools

import torch
from torch import Tensor


def check_writable(tensors: list[Tensor]) -> None:
    """Refuses types that have no kernel, and tensors whose updates would race with each other."""
    spans = []
    for index, tensor in enumerate(tensors):
        if tensor.dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise TypeError(f"gradweld takes float32, bfloat16 and float16, not {tensor.dtype}")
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


def device_of(parameters: list[Tensor]) -> torch.device:
    devices = {p.device for p in parameters}
    if len(devices) > 1 or any(device.type not in ("cpu", "cuda") for device in devices):
        raise ValueError(
            "an optimizer's parameters must all be on the CPU or all on one GPU, but these are on "
            + " and ".join(sorted(map(str, devices)))
        )
    return devices.pop() if devices else torch.device("cpu")
