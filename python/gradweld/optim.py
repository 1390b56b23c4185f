"""torch.optim's AdamW, Adam and SGD, with their state and arithmetic on gradweld's workers."""

import contextlib
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from gradweld import _hooks
from gradweld._rendezvous import PortableRanks, Ranks
from gradweld._replicas import Replicas, Stateful
from gradweld._shards import parameters_in, plane_keys
from gradweld._stepper import Stepper, StepReport
from gradweld._tensors import refuse_differentiable

__all__ = ["SGD", "Adam", "AdamW", "StepReport"]


class _Sharded(torch.optim.Optimizer):
    """Takes over `step` and `state` from a torch optimizer, which still checks the arguments."""

    _rule: ClassVar[str]
    # All that changes is inside these, since Lightning's wrapper is a subclass that forwards reads
    # of attributes but not writes.
    _stepper: Stepper
    _replicas: Replicas | None
    _snapshot: MutableMapping[Any, Any] | None = None  # For the length of `state_dict`.

    def __init__(
        self,
        *args: Any,
        max_grad_norm: float | None = None,
        data_parallel: Ranks = False,
        **kwargs: Any,
    ) -> None:
        """Takes torch's arguments, and two more.

        Args:
            max_grad_norm: Clips the gradient to this norm, taken over all parameters. A step whose
                norm is not finite is skipped.
            data_parallel: True or a process group: starts every rank from rank 0's weights, and
                averages the gradients. The model then needs no DDP wrapper.
        """
        self._stepper = Stepper(self._rule, PortableRanks.of(data_parallel), None)
        self._replicas = None
        self.max_grad_norm = max_grad_norm
        super().__init__(*args, **kwargs)
        if any(group.get("differentiable") for group in self.param_groups):
            refuse_differentiable()
        self._stepper.connect(self.param_groups)
        try:
            self._hook_in()
            if self._replicas is not None:
                self._replicas.start_alike("constructor", parameters_in(self.param_groups))
        except BaseException:
            self.close()
            raise

    def _hook_in(self) -> None:
        _hooks.follow_grad_scaler()
        self._replicas = None
        if self._stepper.ranks.is_data_parallel:
            _hooks.stop_local_clipping()
            self._replicas = Replicas(self, self._stepper)

    @property
    def max_grad_norm(self) -> float | None:
        return self._stepper.max_grad_norm

    @max_grad_norm.setter
    def max_grad_norm(self, value: float | None) -> None:
        if value is not None and not value > 0:
            raise ValueError(f"Invalid max_grad_norm: {value}. It must be positive, or None.")
        self._stepper.max_grad_norm = None if value is None else float(value)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Whether GradScaler leaves unscaling and skipping to `step`.

        Wrappers act on that, so it is as for torch's optimizer: only with `fused=True`. But float16
        gradients, which torch refuses to unscale, are always left to the workers.
        """
        gradients = (p for p in parameters_in(self.param_groups) if p.requires_grad)
        return bool(self.defaults.get("fused")) or any(p.dtype == torch.float16 for p in gradients)

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, value: bool) -> None:
        self.defaults["fused"] = value

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """With `data_parallel`, every rank must call this, and gets rank 0's new weights."""
        if isinstance(param_group, dict) and "max_grad_norm" in param_group:
            raise ValueError(
                "max_grad_norm belongs to the optimizer: there is one norm over all groups"
            )
        super().add_param_group(param_group)
        try:
            # In the constructor, torch's own complaints about `differentiable` come first.
            if self._stepper.state.shards is not None and param_group.get("differentiable"):
                refuse_differentiable()
            if self._replicas is not None:
                self._replicas.start_alike("add_param_group()", self.param_groups[-1]["params"])
        except BaseException:
            self.param_groups.pop()
            raise

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Averages, clips and applies the gradients. It leaves `.grad` as it is."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._take_step()
        return loss

    @_disable_dynamo
    def _take_step(self) -> None:
        # GradScaler may set these for the length of a step.
        scale, found_inf = self.__dict__.get("grad_scale"), self.__dict__.get("found_inf")
        if self._replicas is None:
            self._stepper.step(self.param_groups, scale, found_inf)
        else:
            self._replicas.step(scale, found_inf)

    @property
    def last_step(self) -> StepReport | None:
        """None before the first step. On a GPU, reading it waits for that step."""
        return self._stepper.report()

    def attach(self, model: torch.nn.Module) -> None:
        """With `data_parallel`, keeps the rest of the model alike on all ranks, as DDP does.

        Rank 0's buffers and frozen weights are copied now, and its buffers after every step.
        Every rank must call this.
        """
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"attach takes a torch.nn.Module, not {type(model).__name__}")
        if self._replicas is not None:
            self._replicas.attach(model)

    def join(self, *tracked: Stateful) -> contextlib.AbstractContextManager[None]:
        """Lets ranks take different numbers of steps inside a `with` block that all of them enter.

        A rank that has left the block adds zeros to the others' steps until they have too. Then
        all get the last rank's weights, settings and GradScaler.

        Args:
            tracked: More objects whose `state_dict()` all should get, such as a scheduler.
        """
        if self._replicas is None:
            raise ValueError(
                "join() needs data_parallel. Under DDP, use torch.distributed.algorithms.Join."
            )
        for each in tracked:
            if not (hasattr(each, "state_dict") and hasattr(each, "load_state_dict")):
                raise TypeError(f"join takes objects with a state_dict, not {type(each).__name__}")
        return self._replicas.join(tracked)

    @property  # type: ignore[override]
    def state(self) -> MutableMapping[Any, Any]:
        """Each entry is a copy, fetched when it is asked for. The next step honours edits."""
        return self._stepper.state if self._snapshot is None else self._snapshot

    @state.setter
    def state(self, state: Mapping[Any, Any]) -> None:
        self._stepper.state.replace(state)

    def state_dict(self) -> dict[str, Any]:
        """In torch's layout, with a "master" for 16-bit weights. One rank may call it alone."""

        # Inside any hooks of the user's, torch sees a copy that takes no room on the GPU.
        def take_snapshot(_: torch.optim.Optimizer) -> None:
            self._snapshot = self._stepper.state.copy()

        def drop_snapshot(*_: object) -> None:
            self._snapshot = None

        with (
            self.register_state_dict_pre_hook(take_snapshot),
            self.register_state_dict_post_hook(drop_snapshot, prepend=True),
            contextlib.ExitStack() as stack,
        ):
            stack.callback(drop_snapshot)
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """With `data_parallel`, every rank must load the same."""
        # torch would cast the moments and the master copy to each parameter's dtype and device, so
        # they go around torch, inside any hooks of the user's.
        planes: dict[Tensor, dict[str, Any]] = {}
        names = plane_keys(self._rule)

        def set_aside(_: torch.optim.Optimizer, whole: dict[str, Any]) -> dict[str, Any]:
            rest = dict(whole["state"])
            keys, parameters = map(parameters_in, (whole["param_groups"], self.param_groups))
            for key, p in zip(keys, parameters, strict=False):  # torch compares the lengths.
                if key in rest:
                    values = whole["state"][key]
                    own = [k for k in (*names, "step") if isinstance(values.get(k), Tensor)]
                    planes[p] = {k: values[k].detach().to("cpu", copy=True) for k in own}
                    rest[key] = {k: v for k, v in values.items() if k not in own}
            return whole | {"state": rest}

        def put_back(_: torch.optim.Optimizer) -> None:
            state = self._stepper.state
            for p, values in planes.items():
                state.keep(p, state.get(p, {}) | values)

        with (
            self.register_load_state_dict_pre_hook(set_aside),
            self.register_load_state_dict_post_hook(put_back, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def cluster_status(self) -> Any:
        """The workers and jobs, as `gradweld status --json` gives them."""
        return self._stepper.shards().client.status()

    def close(self) -> None:
        """Leaves the job now, rather than at collection or exit. The state cannot be read after."""
        if self._replicas is not None:
            Replicas.live.discard(self._replicas)
        self._stepper.close()

    def __getstate__(self) -> dict[str, Any]:
        models = [] if self._replicas is None else self._replicas.models
        settings = self._stepper.ranks, self.max_grad_norm, models
        return super().__getstate__() | {"state": self._stepper.state.copy(), "gradweld": settings}

    def __setstate__(self, state: dict[str, Any]) -> None:
        rest = dict(state)
        if "gradweld" in rest:  # It is not there when torch loads a state dict.
            ranks, max_grad_norm, models = rest.pop("gradweld")
            self._stepper = Stepper(self._rule, ranks, max_grad_norm)
            self._hook_in()
            if self._replicas is not None:
                self._replicas.models = models
        # torch would go through every entry, which brings each to its parameter's device.
        entries, self.state = rest.pop("state"), {}
        super().__setstate__(rest)
        self.state = entries
        self._stepper.state.close_entries()


class AdamW(_Sharded, torch.optim.AdamW):
    """`torch.optim.AdamW`, with `max_grad_norm` and `data_parallel`."""

    _rule = "adam"


class Adam(_Sharded, torch.optim.Adam):
    """`torch.optim.Adam`, with `max_grad_norm` and `data_parallel`."""

    _rule = "adam"


class SGD(_Sharded, torch.optim.SGD):
    """`torch.optim.SGD`, with `max_grad_norm` and `data_parallel`."""

    _rule = "sgd"
