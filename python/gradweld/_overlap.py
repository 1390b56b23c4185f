"""Ships gradients during backward, and leaves the step to finish during the next forward pass."""

import contextlib
import json
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.utils.weak import WeakIdKeyDictionary

from gradweld import _dtensors
from gradweld._arrivals import Arrivals
from gradweld._shards import Groups, Shards, parameters_in
from gradweld._shipped import ShippedGradient
from gradweld.errors import Error, InvalidArgumentError

if TYPE_CHECKING:
    from gradweld._stepper import Stepper

# A parameter has one hook, that of the optimizer which took it last.
_hooks = WeakIdKeyDictionary()


def check_model(model: nn.Module, groups: Groups, is_data_parallel: bool) -> None:
    parameters = parameters_in(groups)
    if any(_dtensors.is_dtensor(p) or getattr(p, "_fsdp_flattened", False) for p in parameters):
        raise ValueError(
            "overlap needs whole parameters, and FSDP moves its own. Use offload=True without it."
        )
    if isinstance(model, nn.parallel.DistributedDataParallel) and not is_data_parallel:
        raise InvalidArgumentError(
            "DDP needs the gradients that overlap=True ships to the workers. Pass "
            "data_parallel=True to the optimizer, and drop the wrapper."
        )


class Overlap:
    def __init__(self, optimizer: torch.optim.Optimizer, stepper: "Stepper") -> None:
        self.models: list[nn.Module] = []
        self.loss_scale: Tensor | None = None  # GradScaler's, for the length of a step.
        self._optimizer, self._stepper = weakref.ref(optimizer), weakref.proxy(stepper)
        self._handles: list[Any] = []
        self._shipped: dict[Tensor, ShippedGradient] = {}  # Since the last step.
        self._shipped_to: Shards | None = None
        self._spent: dict[Tensor, None] = {}
        self._pauses = 0
        self._pass: int | None = None
        self._arrivals: list[Arrivals] = []  # The last step's, until they are known to be over.
        self.unhook = weakref.finalize(self, _end, self._arrivals, self._handles, self._shipped)

    def hook(self, shards: Shards) -> None:
        if any(map(_dtensors.is_dtensor, shards.held())):
            check_model(nn.Module(), [{"params": list(shards.held())}], False)
        produced = weakref.WeakMethod(self._produced)

        def hook(p: Tensor) -> None:
            if method := produced():
                method(p)

        _unhook(self._handles, {})
        for p in shards.held():
            if p.requires_grad and p.is_leaf:
                if p in _hooks:
                    _hooks[p].remove()
                _hooks[p] = p.register_post_accumulate_grad_hook(hook)
                self._handles.append(_hooks[p])

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1

    def await_weights(self) -> None:
        while self._arrivals:
            self._arrivals[0].finish()
            self._arrivals.clear()

    def synchronize(self) -> None:
        self.await_weights()
        if self._shipped and self._shipped_to is not None:
            self._shipped_to.table.flush(True, True)

    def check_none_shipped(self, reason: str) -> None:
        self.notice_discards()
        if self._shipped:
            raise InvalidArgumentError(
                f"{reason} after backward had shipped gradients, which would be lost. With "
                "overlap, do that before backward. To go on, undo it or call zero_grad()."
            )

    def ship_the_rest(self, shards: Shards, groups: Groups) -> None:
        if self._shipped_to is not shards:
            self.check_none_shipped("the optimizer was given another's state")
        self._shipped_to = shards
        for p in reversed(parameters_in(groups)):
            self._ship(shards, p)

    def stepped(self, shards: Shards, was_interrupted: bool) -> None:
        self.await_weights()
        self._arrivals.append(Arrivals(shards))
        self._spent |= dict.fromkeys(self._shipped)
        _unhook([], self._shipped)
        self._shipped_to = None
        if was_interrupted:
            self.await_weights()
        else:
            self._arrivals[0].guard(self.models)

    def clear_spent(self, set_to_none: bool) -> None:
        """torch would have zeroed the gradients that the step used up, and would step with them."""
        for p in () if set_to_none else self._spent:
            if p.grad is None:
                p.grad = torch.zeros_like(p)
        self._spent.clear()

    def notice_discards(self) -> None:
        """A gradient whose `.grad` has been cleared or replaced no longer counts."""
        dropped = [p for p, marker in self._shipped.items() if p.grad is not marker]
        if dropped and self._shipped_to is not None:
            if (replicas := getattr(self._optimizer(), "_replicas", None)) is not None:
                replicas.announce_discard()
            self.discard(self._shipped_to, dropped)

    def discard(self, shards: Shards, dropped: list[Tensor]) -> None:
        own = [list(map(shards.index, each)) for each in (dropped, self._shipped.keys() - dropped)]
        notes = shards.table.meet("zero_grad() of shipped gradients", json.dumps(own).encode())
        gone, kept = (set().union(*each) for each in zip(*map(json.loads, notes), strict=True))
        if gone & kept:
            raise InvalidArgumentError(
                f"some ranks have cleared the gradient of tensor {min(gone & kept)} and others "
                "have not, but the workers hold only their sum. Call zero_grad() on every rank."
            )
        shards.table.discard(list(gone))
        for p in dropped:
            del self._shipped[p]

    @_disable_dynamo
    def _produced(self, p: Tensor) -> None:
        if self._pauses:
            return
        if (current := torch._C._current_graph_task_id()) != self._pass:
            self._begin_pass()
            self._pass = current
        if self._shipped_to is not None:
            self._ship(self._shipped_to, p)

    def _begin_pass(self) -> None:
        """If the parameters have changed, their gradients stay until step() has seen to that."""
        self.await_weights()
        self.notice_discards()
        if not self._shipped and (optimizer := self._optimizer()) is not None:
            self._shipped_to = self._stepper.ready_for(optimizer.param_groups)
        torch.autograd.Variable._execution_engine.queue_callback(self._end_pass)

    def _end_pass(self) -> None:
        # Reentrant checkpointing runs passes inside a node of the real one.
        if self._shipped_to is not None and torch._C._current_autograd_node() is None:
            self._shipped_to.table.flush(True, True)

    def _ship(self, shards: Shards, p: Tensor) -> None:
        gradient = p.grad
        marker = gradient if gradient is self._shipped.get(p) else None
        if isinstance(marker, ShippedGradient):
            if marker.added is None:
                return
            p.grad = gradient = marker.added
        if gradient is None:
            return
        is_offered = False
        try:
            is_offered = shards.table.offer(p, shards.cuda_stream())
        finally:
            if is_offered:
                marker = self._shipped[p] = ShippedGradient.of(p, gradient)
            if marker is not None:
                p.grad = marker
        shards.table.flush(False, False)


def _end(arrivals: list[Arrivals], *hooked: Any) -> None:
    _unhook(*hooked)
    while arrivals:
        with contextlib.suppress(Error):
            arrivals.pop().finish()


def _unhook(handles: list[Any], shipped: dict[Tensor, ShippedGradient]) -> None:
    while handles:
        handles.pop().remove()
    while shipped:
        p, marker = shipped.popitem()
        if p.grad is marker:
            p.grad = None
