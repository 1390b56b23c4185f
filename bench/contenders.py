"""The update as gradweld does it, and the fastest way that PyTorch offers."""

import math
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

import gradweld
from cases import Case

_BUCKET_BYTES = 25 << 20  # DDP's default.


class Contender(Protocol):
    weights: list[Tensor]

    def receive(self, gradients: list[Tensor]) -> None:
        """Stands in for a backward pass. It is not timed."""

    def update(self) -> None: ...


def _set_fresh_gradients(weights: list[Tensor], gradients: list[Tensor]) -> None:
    for weight in weights:
        weight.grad = None
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = gradient.clone()


class Gradweld:
    def __init__(self, case: Case, weights: list[Tensor]) -> None:
        self.weights = weights
        limit = None if case.mode == "plain" else 1.0
        self.optimizer = gradweld.optim.AdamW(
            weights, max_grad_norm=limit, data_parallel=case.averages
        )

    def receive(self, gradients: list[Tensor]) -> None:
        _set_fresh_gradients(self.weights, gradients)

    def update(self) -> None:
        self.optimizer.step()


class Torch:
    """Gloo's allreduce, clip_grad_norm_ and fused AdamW.

    Among ranks the gradients are already in DDP's buckets when the clock starts.
    """

    def __init__(self, case: Case, weights: list[Tensor]) -> None:
        self.weights = self._masters = weights
        self._case = case
        self._buckets: tuple[Tensor, ...] = ()
        if case.mode == "mixed":
            self._masters = [w.detach().float().requires_grad_() for w in weights]
        if case.mode == "mixed" or case.averages:
            flat = torch.zeros(case.elements, device=case.device)
            pieces = flat.split([math.prod(w.shape) for w in weights])
            self._wide = [piece.view_as(w) for piece, w in zip(pieces, weights, strict=True)]
            for master, gradient in zip(self._masters, self._wide, strict=True):
                master.grad = gradient
            self._buckets = flat.split(_BUCKET_BYTES // 4) if case.averages else ()
        self._optimizer = torch.optim.AdamW(self._masters, fused=True)

    def receive(self, gradients: list[Tensor]) -> None:
        if self._buckets:
            torch._foreach_copy_(self._wide, gradients)
        else:
            _set_fresh_gradients(self.weights, gradients)
            self._narrow = [w.grad for w in self.weights if w.grad is not None]

    @torch.no_grad()
    def update(self) -> None:
        mixed = self._case.mode == "mixed"
        if mixed:
            torch._foreach_copy_(self._wide, self._narrow)
        works = [dist.all_reduce(b.div_(self._case.ranks), async_op=True) for b in self._buckets]
        for work in works:
            assert work is not None
            work.wait()
        if self._case.mode != "plain":
            torch.nn.utils.clip_grad_norm_(self._masters, 1.0, foreach=True)
        self._optimizer.step()
        if mixed:
            torch._foreach_copy_(self.weights, self._masters)
