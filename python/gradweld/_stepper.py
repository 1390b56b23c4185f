"""Takes an optimizer's steps, and keeps its job in line with whatever its groups have become."""

import contextlib
import dataclasses
import math
import time
import warnings
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gradweld import _dtensors, _tensors
from gradweld._overlap import Overlap
from gradweld._rendezvous import PortableRanks
from gradweld._shards import Groups, Shards, parameters_in, refuse_capture
from gradweld._state import State
from gradweld.errors import Error, SkippedStepWarning

_SECONDS_BETWEEN_WARNINGS = 60


@dataclasses.dataclass(frozen=True)
class StepReport:
    """What a step decided, the same on every rank."""

    grad_norm: float | None
    """Of the averaged, unscaled gradient before clipping. None without `max_grad_norm`."""
    clip_factor: float
    skipped: bool
    """The norm was not finite, or GradScaler found an overflow, so nothing was changed."""


class Stepper:
    def __init__(
        self, rule: str, ranks: PortableRanks, max_grad_norm: float | None, offload: bool
    ) -> None:
        self.state = State(rule)
        self.state.users.add(self)
        self.has_limit_attribute = True  # See the optimizer's `max_grad_norm`.
        self.ranks, self.max_grad_norm = ranks, max_grad_norm
        self.offload = offload
        self.overlap: Overlap | None = None
        self._rule = rule
        self._device = torch.device("cpu")
        self._norm: _dtensors.GlobalNorm | None = None
        self._settled_clipping: bool | None = None  # Whether `_norm` was looked for.
        # Of jobs that have since been replaced.
        self._earlier_report: StepReport | None = None
        self._earlier_steps = self._earlier_skips = 0
        self._skips_warned_of, self._warned_at = 0, -math.inf

    def connect(self, groups: Groups) -> None:
        """The model may yet be moved, so the device is only a first guess."""
        gpus = (p.device for p in parameters_in(groups) if p.is_cuda and p.requires_grad)
        self._device = next(gpus, self._device)
        self.shards()

    def shards(self) -> Shards:
        if self.state.shards is None:  # A copy of an optimizer connects when it is first used.
            self.state.shards = Shards(self._rule, self._device, self.ranks.resolve(), self.offload)
        return self.state.shards

    def replace_state(self, entries: Mapping[Any, Any]) -> None:
        """As assigning to torch's `state` does, which leaves the old one whole for any holder."""
        old, shards = self.state, self.state.shards
        if entries is old:
            return
        self.await_weights()
        new = entries if type(entries) is State and self._can_share(entries) else None
        new = State.holding(self._rule, entries) if new is None else new
        passes_job_on = shards is not None and new.shards is None and len(old.users) == 1
        if shards is not None and passes_job_on:
            old.detach_entries()
            new.take_over(shards)
        new.users.add(self)
        self._settled_clipping, self.state = None, new
        old.users.discard(self)
        held_elsewhere = weakref.ref(old)
        del old
        if passes_job_on and (survivor := held_elsewhere()) is not None:
            survivor.withdraw()

    def _can_share(self, state: State) -> bool:
        is_alone = not any(user.ranks.is_data_parallel for user in (self, *state.users))
        is_alike = all(u.offload == self.offload and u.overlap is self.overlap for u in state.users)
        return state.rule == self._rule and is_alike and (is_alone or not state.users)

    def step(self, groups: Groups, scale: object, found_inf: object, idle: bool = False) -> None:
        if self.overlap is None:
            return self._step(groups, scale, found_inf, idle)
        self.overlap.await_weights()
        self.overlap.notice_discards()
        before = self.steps()
        try:
            self._step(groups, self.overlap.loss_scale if scale is None else scale, found_inf, idle)
            self.overlap.stepped(self.shards(), was_interrupted=False)
        except BaseException:
            if self.steps() != before:
                self.overlap.stepped(self.shards(), was_interrupted=True)
            raise

    def bind(self, groups: Groups) -> None:
        """Does it before the first step, so that backward has somewhere to ship to."""
        self._hand_over(groups)
        self.shards().table.fits(groups, True)

    def ready_for(self, groups: Groups) -> Shards | None:
        """The job, if the next step can use it as it is."""
        shards = self.state.shards
        if shards is None or not shards.table.fits(groups, False):
            return None
        if self.state.touched:
            pending = self.state.close_entries()
            if shards.misfit(shards.wanted(groups, pending), pending, shards.device, False):
                return None
        return shards

    def await_weights(self) -> None:
        if self.overlap is not None:
            self.overlap.await_weights()

    def _step(self, groups: Groups, scale: object, found_inf: object, idle: bool) -> None:
        is_settled = self._settled_clipping == (self.max_grad_norm is not None)
        if self.state.touched or not is_settled or not self._try(groups, scale, found_inf, idle):
            self._hand_over(groups)
            if not self._try(groups, scale, found_inf, idle, checked=True):
                raise RuntimeError("the parameters changed in the middle of step()")
        self._warn_of_skips()

    def steps(self) -> int:
        """How many have begun, and so have ended on every rank unless the job has failed."""
        shards = self.state.shards
        return self._earlier_steps + (0 if shards is None else shards.table.steps)

    def report(self) -> StepReport | None:
        report = None if self.state.shards is None else self.state.shards.table.read_report()
        if report is None:
            return self._earlier_report
        self._warn_of_skips()
        return StepReport(*report)

    def close(self) -> None:
        try:
            self.await_weights()
        finally:
            if self.overlap is not None:
                self.overlap.unhook()
            self._leave()

    def _leave(self) -> None:
        if len(self.state.users) > 1:
            self.state.users.discard(self)
        elif self.state.shards is not None:
            with contextlib.suppress(Error):
                self.state.shards.table.read_report()
            self.state.shards.client.close()

    def _try(
        self, groups: Groups, scale: object, found_inf: object, idle: bool, checked: bool = False
    ) -> bool:
        shards = self.shards()
        device, stream = shards.device, shards.cuda_stream()
        if self.overlap is not None:
            if not shards.table.fits(groups, checked):
                return False
            if not idle:
                self.overlap.ship_the_rest(shards, groups)
        shards.step_counts = None
        scalars = _scalar(scale, device), _scalar(found_inf, device)
        limit = self.max_grad_norm
        return shards.table.step(groups, limit, self._norm, *scalars, stream, idle, checked)

    def _hand_over(self, groups: Groups) -> None:
        """Makes the workers hold the current state of the current parameters."""
        self._settled_clipping = None
        shards, clips = self.shards(), self.max_grad_norm is not None
        wanted = shards.wanted(groups, self.state.close_entries())
        tensors = [_tensors.plain(p) for p in wanted]
        device = _tensors.main_device(tensors, shards.device)
        _tensors.check_writable(tensors)
        if device.type == "cuda":
            refuse_capture()
        # A norm over DTensors is measured first and applied after, so no sum is kept between.
        keeps_sum = clips and not any(map(_dtensors.is_dtensor, wanted))
        shards.table.overlaps = self.overlap is not None
        if reason := shards.misfit(wanted, self.state.close_entries(), device, keeps_sum):
            if self.overlap is not None:
                self.overlap.check_none_shipped(reason)
            # Ranks that see no such need are refused here, with the reason, and nothing is lost.
            shards.table.meet(f"optimizer step that moves the state ({reason})")
            report = self.report()
            self.state.withdraw()
            shards.client.close()
            self._earlier_report, self._device = report, device
            self._earlier_steps += shards.table.steps
            self._earlier_skips += shards.table.skips
            shards = self.shards()
            wanted = shards.wanted(groups, self.state.close_entries())
        shards.table.overlaps = self.overlap is not None
        shards.hold(wanted, keeps_sum)
        self.state.flush(shards)
        self._norm = _dtensors.GlobalNorm.over(list(shards.held()), device) if clips else None
        if self.overlap is not None:
            self.overlap.hook(shards)
        self._settled_clipping = clips

    def _warn_of_skips(self) -> None:
        skips = self._earlier_skips + self.shards().table.skips
        if skips == self._skips_warned_of:
            return
        if time.monotonic() - self._warned_at < _SECONDS_BETWEEN_WARNINGS:
            return
        self._skips_warned_of, self._warned_at = skips, time.monotonic()
        warnings.warn(
            f"gradweld skipped an optimizer step because the gradient was not finite ({skips} so "
            "far). With GradScaler, a few are normal. This is said once a minute at most.",
            SkippedStepWarning,
            stacklevel=1,
        )


def _scalar(value: object, device: torch.device) -> Tensor | None:
    if value is None:
        return None
    return _dtensors.local(torch.as_tensor(value, dtype=torch.float32, device=device))
