"""Hugging Face's Trainer, with gradweld's optimizer."""

import contextlib
import functools
import math
from typing import TYPE_CHECKING, Any

import torch

from gradweld import optim

if TYPE_CHECKING:
    from transformers import Trainer

__all__ = ["attach"]

_COUNTERPARTS: dict[type, type] = {
    torch.optim.AdamW: optim.AdamW,
    torch.optim.Adam: optim.Adam,
    torch.optim.SGD: optim.SGD,
}
_COUNTERPARTS |= {ours: ours for ours in _COUNTERPARTS.values()}


def attach(trainer: "Trainer", overlap: bool = False, **options: Any) -> None:
    """Makes `trainer` train with gradweld's version of the optimizer that it would have built.

    The rate, betas, eps, decay and `max_grad_norm` come from its arguments. The optimizer does the
    clipping, and the logs get the norm that it measured. Call this before `train()`.

    Args:
        overlap: As in the optimizer's `attach`. Among several ranks it needs `data_parallel`.
        options: More arguments for the optimizer, which override the trainer's. With
            `data_parallel=True` it averages the gradients too, in place of DDP.
    """
    if trainer.optimizer is not None:
        raise ValueError(
            "the trainer already has an optimizer. Attach before train(), and pass no `optimizers`."
        )
    if trainer.is_deepspeed_enabled:
        raise ValueError("under DeepSpeed the optimizer is DeepSpeed's own")
    if options.get("data_parallel") and getattr(trainer.args, "ddp_static_graph", None):
        raise ValueError("data_parallel leaves DDP idle, which ddp_static_graph does not allow")
    if "create_optimizer" in vars(trainer):
        raise ValueError("the trainer has been attached already")
    if "weight_decay" in options:
        raise ValueError("set weight_decay in TrainingArguments, which spares biases and norms")
    if overlap and trainer.args.world_size > 1 and not options.get("data_parallel"):
        raise ValueError("DDP needs the gradients that overlap ships. Pass data_parallel=True too.")
    _Attachment(trainer, overlap, options)


class _Attachment:
    """Wraps methods of one trainer. It reads the arguments late, since a search changes them."""

    def __init__(self, trainer: Any, overlap: bool, options: dict[str, Any]) -> None:
        self._trainer, self._overlap, self._options = trainer, overlap, options
        self._optimizer: Any = None
        self._choose()
        wrappers = {"create_optimizer": self._create_optimizer, "log": self._log}
        if overlap or options.get("data_parallel"):
            wrappers["training_step"] = self._training_step
        if options.get("offload"):
            wrappers["_load_optimizer_and_scheduler"] = self._load_on_host
        for name, wrapper in wrappers.items():
            setattr(trainer, name, functools.partial(wrapper, getattr(trainer, name)))

    def _choose(self) -> tuple[type, dict[str, Any]]:
        trainer = self._trainer
        theirs, settings = trainer.optimizer_cls_and_kwargs or trainer.get_optimizer_cls_and_kwargs(
            trainer.args, trainer.model
        )
        if theirs not in _COUNTERPARTS:
            raise ValueError(
                f"gradweld has AdamW, Adam and SGD, but the trainer would use {theirs}"
            )
        settings = settings | self._options
        self._follows_limit = "max_grad_norm" not in settings
        return _COUNTERPARTS[theirs], {"max_grad_norm": self._limit()} | settings

    def _limit(self) -> float:
        limit = self._trainer.args.max_grad_norm
        return limit if limit is not None and limit > 0 else math.inf

    def _before_step(self, optimizer: Any, *_: object) -> None:
        if self._follows_limit:  # The trainer reads it at every step too.
            optimizer.max_grad_norm = self._limit()

    def _create_optimizer(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        if trainer.optimizer is None:
            given, trainer.optimizer_cls_and_kwargs = (
                trainer.optimizer_cls_and_kwargs,
                self._choose(),
            )
            try:
                original(*args, **kwargs)
            finally:
                trainer.optimizer_cls_and_kwargs = given
            if type(trainer.optimizer) in _COUNTERPARTS.values():
                self._optimizer = trainer.optimizer
                self._optimizer.attach(trainer.model, self._overlap)
                self._optimizer.register_step_pre_hook(self._before_step)
        inner = trainer.optimizer
        while hasattr(inner, "optimizer"):  # Accelerate wraps it in each call of train().
            inner = inner.optimizer
        if inner is not self._optimizer:
            raise TypeError(
                f"the trainer was attached, but then got a {type(inner)} of its own. Where you "
                "build that, use gradweld's with max_grad_norm instead, and do not attach."
            )
        if self._optimizer.max_grad_norm is not None:
            trainer.accelerator.clip_grad_norm_ = self._leave_unclipped
            trainer._mixed_mesh_grad_norm = self._leave_unclipped
        return trainer.optimizer

    def _leave_unclipped(self, *args: Any, **kwargs: Any) -> float:
        """The norm is not known until the step, so `_log` fills it in."""
        if not self._overlap:
            self._trainer.accelerator.unscale_gradients()
        return math.nan

    def _log(self, original: Any, logs: dict[str, float], *args: Any, **kwargs: Any) -> Any:
        report = self._optimizer.last_step if "grad_norm" in logs else None
        if report is not None and report.grad_norm is not None:
            logs["grad_norm"] = report.grad_norm
        return original(logs, *args, **kwargs)

    def _training_step(self, original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        is_wrapped = isinstance(model, torch.nn.parallel.DistributedDataParallel)
        is_last = self._trainer.accelerator.sync_gradients
        with (
            model.no_sync() if is_wrapped else self._trainer.accelerator.no_sync(model),
            contextlib.nullcontext() if is_last else self._optimizer.no_sync(),
        ):
            return original(model, *args, **kwargs)

    def _load_on_host(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """Among several ranks, the trainer would read the whole state onto each GPU."""
        load: Any = torch.load
        torch.load = lambda file, *_, **options: load(file, **options | {"map_location": "cpu"})
        try:
            return original(*args, **kwargs)
        finally:
            torch.load = load
