"""The two places where torch acts on gradients without telling their optimizer.

torch offers no hook in either, so each is wrapped, once. For other optimizers' parameters the
wrappers change nothing.
"""

import functools
import gc
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.amp.grad_scaler import GradScaler, OptState
from torch.nn.utils import clip_grad

from gradweld._replicas import Replicas
from gradweld._shards import parameters_in
from gradweld._stepper import Stepper
from gradweld.errors import InvalidArgumentError


def _replicas_of(parameters: Iterable[Tensor]) -> Replicas | None:
    ids = set(map(id, parameters))
    owners = (r for r in Replicas.live if not ids.isdisjoint(map(id, parameters_in(r.groups))))
    return next(owners, None)


@functools.cache
def stop_local_clipping() -> None:
    """Clipping each rank's gradient before the average would train differently."""
    _guard(clip_grad._clip_grads_with_norm_, "clip_grad_norm_", "max_norm")
    _guard(clip_grad.clip_grad_value_, "clip_grad_value_", "clip_value")


def _guard(decorated: Callable[..., Any], name: str, keyword: str) -> None:
    # A script may have imported the function already. So what is replaced is the function inside
    # its no_grad decorator, which every alias shares.
    assert decorated.__closure__ is not None
    cell = decorated.__closure__[decorated.__code__.co_freevars.index("func")]
    original = cell.cell_contents

    def guarded(parameters: Any, *args: Any, **kwargs: Any) -> Any:
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        _check(parameters, name, args[0] if args else kwargs.get(keyword))
        return original(parameters, *args, **kwargs)

    cell.cell_contents = guarded


@_disable_dynamo
def _check(parameters: list[Tensor], name: str, limit: Any) -> None:
    if not Replicas.live or limit == math.inf or _replicas_of(parameters) is None:
        return
    gc.collect()  # The optimizer may be one that a notebook has dropped.
    if _replicas_of(parameters) is not None:
        raise InvalidArgumentError(
            f"{name} would clip this rank's own gradient: with data_parallel, .grad is not "
            "averaged until step(). Pass max_grad_norm to the optimizer instead, and read the norm "
            "from last_step. If that optimizer is no longer in use, close() it."
        )


@functools.cache
def follow_grad_scaler() -> None:
    """GradScaler skips a step by not calling it, and decides from this rank's gradients alone."""
    original = GradScaler.step

    @functools.wraps(original)
    def step(scaler: GradScaler, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(original, scaler, optimizer, *args, **kwargs)
        if not scaler.is_enabled() or "closure" in kwargs:
            return call()
        stepper, replicas = getattr(optimizer, "_stepper", None), None
        if isinstance(stepper, Stepper):
            replicas = optimizer._replicas
        elif Replicas.live and (replicas := _replicas_of(parameters_in(optimizer.param_groups))):
            stepper = replicas.stepper  # It is inside a wrapper, such as Lookahead.
        else:
            return call()
        plain_step = functools.partial(optimizer.step, *args, **kwargs)
        result = _scaled_step(scaler, optimizer, (call, plain_step), stepper, replicas)
        if replicas is not None:
            replicas.follow(scaler)
        return result

    GradScaler.step = step  # type: ignore[method-assign, assignment]


def _scaled_step(
    scaler: GradScaler,
    optimizer: torch.optim.Optimizer,
    calls: tuple[Callable[[], Any], Callable[[], Any]],
    stepper: Stepper,
    replicas: Replicas | None,
) -> Any:
    """The calls are of the scaler's own step, and of the optimizer's."""
    call, plain_step = calls
    record = scaler._per_optimizer_states[id(optimizer)]

    def record_overflow(overflowed: bool) -> None:
        found = torch.full_like(scaler._get_scale_async(), overflowed)  # type: ignore[arg-type]
        record["found_inf_per_device"] = {found.device: found}

    if record["stage"] is OptState.STEPPED:
        return call()  # Which raises.
    if stepper.overlap is not None and record["stage"] is OptState.READY:
        stepper.overlap.loss_scale = scaler._check_scale_growth_tracker("step")[0]
        try:
            result = plain_step()  # The workers look for an overflow in what was shipped.
        finally:
            stepper.overlap.loss_scale = None
        record["stage"] = OptState.STEPPED
        record_overflow(bool((report := stepper.report()) and report.skipped))
        return result
    if getattr(optimizer, "_step_supports_amp_scaling", False):
        result = call()  # The workers decide, for all ranks.
        if replicas is not None and (report := stepper.report()):
            record_overflow(report.skipped)
        return result

    if record["stage"] is OptState.READY:
        scaler.unscale_(optimizer)
    overflowed = any(found.item() for found in record["found_inf_per_device"].values())
    if replicas is not None:
        overflowed = replicas.any_overflow(overflowed)
        record_overflow(overflowed)
    result = call()
    # The workers are told too, so that every skip is reported and counted in one way.
    if overflowed and replicas is not None:
        replicas.step(None, 1)
    elif overflowed:
        stepper.step(optimizer.param_groups, None, 1)
    return result
