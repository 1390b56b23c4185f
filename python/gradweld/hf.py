"""Hugging Face's Trainer, with gradweld's optimizer."""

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


def attach(trainer: "Trainer", **options: Any) -> None:
    """Makes `trainer` train with gradweld's version of the optimizer that it would have built.

    The rate, betas, eps, decay and `max_grad_norm` come from its arguments. The optimizer does the
    clipping, and the logs get the norm that it measured. Call this before `train()`.

    Args:
        options: More arguments for the optimizer, which override the trainer's. With
            `data_parallel=True` it averages the gradients too, in place of DDP.
    """
    if trainer.optimizer is not None:
        raise ValueError(
            "the trainer already has an optimizer. Attach before train(), and pass no `optimizers`."
        )
    if trainer.is_deepspeed_enabled:
        raise ValueError("under DeepSpeed the optimizer is DeepSpeed's own")
    if "create_optimizer" in vars(trainer):
        raise ValueError("the trainer has been attached already")
    if "weight_decay" in options:
        raise ValueError("set weight_decay in TrainingArguments, which spares biases and norms")
    _Attachment(trainer, options)


class _Attachment:
    """Wraps methods of one trainer. It reads the arguments late, since a search changes them."""

    def __init__(self, trainer: Any, options: dict[str, Any]) -> None:
        self._trainer, self._options = trainer, options
        self._optimizer: Any = None
        self._choose()
        wrappers = {"create_optimizer": self._create_optimizer, "log": self._log}
        if options.get("data_parallel"):
            wrappers["training_step"] = self._training_step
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
        limit = trainer.args.max_grad_norm
        clipping = {"max_grad_norm": limit if limit is not None and limit > 0 else math.inf}
        return _COUNTERPARTS[theirs], clipping | settings | self._options

    def _create_optimizer(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        trainer.accelerator.clip_grad_norm_ = trainer._mixed_mesh_grad_norm = self._leave_unclipped
        if trainer.optimizer is not None:
            return original(*args, **kwargs)
        given, trainer.optimizer_cls_and_kwargs = trainer.optimizer_cls_and_kwargs, self._choose()
        try:
            self._optimizer = original(*args, **kwargs)
        finally:
            trainer.optimizer_cls_and_kwargs = given
        if type(self._optimizer) not in _COUNTERPARTS.values():
            raise TypeError(f"the trainer's create_optimizer built a {type(self._optimizer)}")
        self._optimizer.attach(trainer.model)
        return self._optimizer

    def _leave_unclipped(self, *args: Any, **kwargs: Any) -> float:
        """The norm is not known until the step, so `_log` fills it in."""
        self._trainer.accelerator.unscale_gradients()
        return math.nan

    def _log(self, original: Any, logs: dict[str, float], *args: Any, **kwargs: Any) -> Any:
        if "grad_norm" in logs and (report := self._optimizer.last_step):
            logs["grad_norm"] = report.grad_norm
            if report.grad_norm is None:
                del logs["grad_norm"]
        return original(logs, *args, **kwargs)

    def _training_step(self, original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        with self._trainer.accelerator.no_sync(model):
            return original(model, *args, **kwargs)
