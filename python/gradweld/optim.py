"""torch.optim's AdamW, Adam and SGD, with their state and arithmetic on gradweld's workers."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from gradweld import _dtensors, _hooks, _offload, _overlap
from gradweld._rendezvous import PortableRanks, Ranks
from gradweld._replicas import Replicas, Stateful
from gradweld._shards import parameters_in, plane_keys
from gradweld._state import State
from gradweld._stepper import Stepper, StepReport
from gradweld._tensors import refuse_differentiable
from gradweld.errors import OutOfMemoryError

__all__ = ["SGD", "Adam", "AdamW", "StepReport"]


@dataclasses.dataclass(frozen=True)
class _Verbatim:
    """Carries a tensor through torch's loading, which would cast it to its parameter's type."""

    tensor: Tensor


class _Sharded(torch.optim.Optimizer):
    """Takes over `step` and `state` from a torch optimizer, which still checks the arguments."""

    _rule: ClassVar[str]
    # All that changes is inside these, since Lightning's wrapper is a subclass that forwards reads
    # of attributes but not writes.
    _stepper: Stepper
    _replicas: Replicas | None
    _snapshot: MutableMapping[Any, Any] | None = None  # What torch is shown as `state`, briefly.

    def __init__(
        self,
        *args: Any,
        data_parallel: Ranks = False,
        offload: bool = False,
        **kwargs: Any,
    ) -> None:
        """Takes torch's arguments, and three more.

        Args:
            max_grad_norm: Clips the gradient to this norm, taken over all parameters. A step whose
                norm is not finite is skipped.
            data_parallel: True or a process group: starts every rank from rank 0's weights, and
                averages the gradients. The model then needs no DDP wrapper.
            offload: Keeps the state on CPU workers, although the model is on a GPU.
        """
        if not isinstance(offload, bool):
            raise TypeError(f"offload must be True or False, not {offload!r}")
        if "_init_group" in {name for c in type(self).__mro__ if _is_users(c) for name in vars(c)}:
            raise TypeError("gradweld's step() would never call this subclass's _init_group")
        self._stepper = Stepper(self._rule, PortableRanks.of(data_parallel), None, offload)
        self._stepper.has_limit_attribute = "max_grad_norm" in kwargs or not _is_users(type(self))
        self._replicas = None
        if "max_grad_norm" in kwargs:
            self.max_grad_norm = kwargs.pop("max_grad_norm")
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
        """A subclass that does not pass it to the constructor may use the name for itself."""
        if self._has_limit_attribute():
            return self._stepper.max_grad_norm
        own: float | None = self.__dict__.get("max_grad_norm")
        return own

    @max_grad_norm.setter
    def max_grad_norm(self, value: float | None) -> None:
        if not self._has_limit_attribute():
            self.__dict__["max_grad_norm"] = value
            return
        if value is not None and not value > 0:
            raise ValueError(f"Invalid max_grad_norm: {value}. It must be positive, or None.")
        self._stepper.max_grad_norm = None if value is None else float(value)

    def _has_limit_attribute(self) -> bool:
        return hasattr(self, "_stepper") and self._stepper.has_limit_attribute

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Whether GradScaler leaves unscaling and skipping to `step`.

        Wrappers act on that, so it is as for torch's optimizer: only with `fused=True`. But float16
        gradients, which torch refuses to unscale, are always left to the workers, and so are
        shipped ones.
        """
        if self._stepper.overlap is not None:
            return True
        gradients = (p for p in parameters_in(self.param_groups) if p.requires_grad)
        return bool(self.defaults.get("fused")) or any(p.dtype == torch.float16 for p in gradients)

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, value: bool) -> None:
        self.defaults["fused"] = value

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """With `data_parallel`, every rank must call this, and gets rank 0's new weights."""
        is_limited = isinstance(param_group, dict) and "max_grad_norm" in param_group
        if is_limited and self._has_limit_attribute():
            raise ValueError(
                "a parameter group cannot have a max_grad_norm: there is one norm over all groups. "
                "If a wrapper put it there, set max_grad_norm on the inner optimizer afterwards."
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
        """Averages, clips and applies the gradients. Only overlap makes it clear `.grad`."""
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

    def attach(self, model: torch.nn.Module, overlap: bool = False) -> None:
        """With `data_parallel`, keeps the rest of the model alike on all ranks, as DDP does.

        Rank 0's buffers and frozen weights are copied now, and its buffers after every step.
        Every rank must call this.

        Args:
            overlap: From now on backward ships each gradient to the workers and frees it, and
                `step` returns before the weights do. Whatever uses a weight waits for it.
        """
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"attach takes a torch.nn.Module, not {type(model).__name__}")
        if overlap:
            _overlap.check_model(model, self.param_groups, self._replicas is not None)
        self._stepper.await_weights()
        if self._replicas is not None:
            self._replicas.attach(model, "attach(overlap=True)" if overlap else "attach()")
        if overlap:
            self._overlap_with([model])

    def _overlap_with(self, models: list[torch.nn.Module], binds: bool = True) -> None:
        before = self._stepper.overlap
        overlap = before or _overlap.Overlap(self, self._stepper)
        overlap.models += [model for model in models if model not in overlap.models]
        self._stepper.overlap = overlap
        try:
            if binds:
                self._stepper.bind(self.param_groups)
        except OutOfMemoryError as error:
            self._stepper.overlap = before
            self._stepper.shards().table.overlaps = before is not None
            raise OutOfMemoryError(
                f"{error} Overlap, which adds a summed gradient, stays off."
            ) from None

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        if self._stepper.overlap is not None:
            self._stepper.overlap.clear_spent(set_to_none)

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """Under overlap, backward passes inside the block add up in `.grad`, as they do without."""
        overlap = self._stepper.overlap
        return contextlib.nullcontext() if overlap is None else overlap.paused()

    def synchronize(self) -> None:
        """Under overlap, waits for the last step's weights, for aliases made before it."""
        if self._stepper.overlap is not None:
            self._stepper.overlap.synchronize()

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
        """Each entry's tensors are fetched when it is used. The next step honours edits."""
        return self._stepper.state if self._snapshot is None else self._snapshot

    @state.setter
    def state(self, state: Mapping[Any, Any]) -> None:
        self.__dict__.pop("state", None)
        self._stepper.replace_state(state)
        self.__dict__["state"] = self._stepper.state  # For wrappers that copy `__dict__`.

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
        names = (*plane_keys(self._rule), "step")

        loans = None if self._stepper.state.shards is None else self._stepper.state.shards.loans
        self._stepper.await_weights()
        size = sum(
            _dtensors.local(value).nbytes
            for values in state_dict.get("state", {}).values()
            if isinstance(values, Mapping)
            for value in values.values()
            if isinstance(value, Tensor)
        )
        is_large = self._stepper.offload and size >= _offload.LARGE_BYTES

        def protected(name: str, value: Any) -> Any:
            if name not in names or not isinstance(value, Tensor):
                return value
            return _Verbatim(_offload.taken_in(value, loans, is_large and name != "step"))

        def protect(_: torch.optim.Optimizer, whole: dict[str, Any]) -> dict[str, Any]:
            state = dict(whole["state"])
            for key in state.keys() & parameters_in(whole["param_groups"]):
                state[key] = {name: protected(name, value) for name, value in state[key].items()}
            return whole | {"state": state}

        with self.register_load_state_dict_pre_hook(protect):  # After any hooks of the user's.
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
        return self._parts() | {"state": self._stepper.state.copy()}

    def __copy__(self) -> "_Sharded":
        twin = type(self).__new__(type(self))
        twin.__setstate__(self._parts())
        return twin

    def _parts(self) -> dict[str, Any]:
        stepper, models = self._stepper, [] if self._replicas is None else self._replicas.models
        overlapped = [] if stepper.overlap is None else stepper.overlap.models
        settings = stepper.ranks, stepper.max_grad_norm, stepper.offload
        own = settings, stepper.has_limit_attribute, models, overlapped
        return super().__getstate__() | {"gradweld": own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        rest = dict(state)
        if "gradweld" in rest:  # It is not there when torch loads a state dict.
            settings, has_limit_attribute, models, overlapped = rest.pop("gradweld")
            self._stepper = Stepper(self._rule, *settings)
            if overlapped:
                self._overlap_with(overlapped, binds=False)
            self._stepper.has_limit_attribute = has_limit_attribute
            self._hook_in()
            if self._replicas is not None:
                self._replicas.models = models
        entries = rest.pop("state", self._stepper.state)
        if type(entries) is not State:
            entries = State.holding(self._rule, {k: _unprotected(v) for k, v in entries.items()})
            entries.close_entries()
        try:
            self._snapshot = {}  # torch would bring every entry to its parameter's device.
            super().__setstate__(rest)
        finally:
            self._snapshot = None
        self.state = entries


def _unprotected(values: Any) -> Any:
    if not isinstance(values, dict):
        return values
    return {key: it.tensor if isinstance(it, _Verbatim) else it for key, it in values.items()}


def _is_users(cls: type) -> bool:
    return not cls.__module__.startswith((__name__, "torch.optim"))


_Class = TypeVar("_Class", bound=type[_Sharded])


def _with_torchs_signature(cls: _Class) -> _Class:
    """Factories that build optimizers from a configuration drop what the signature lacks."""

    def __init__(self: _Sharded, *args: Any, **kwargs: Any) -> None:
        _Sharded.__init__(self, *args, **kwargs)

    theirs = inspect.signature(getattr(torch.optim, cls.__name__).__init__)
    ours = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
        for name, default in (("max_grad_norm", None), ("data_parallel", False), ("offload", False))
    ]
    vars(__init__)["__signature__"] = theirs.replace(
        parameters=[*theirs.parameters.values(), *ours]
    )
    __init__.__doc__ = _Sharded.__init__.__doc__
    cls.__init__ = __init__  # type: ignore[method-assign]
    return cls


@_with_torchs_signature
class AdamW(_Sharded, torch.optim.AdamW):
    """`torch.optim.AdamW`, with `max_grad_norm`, `data_parallel` and `offload`."""

    _rule = "adam"


@_with_torchs_signature
class Adam(_Sharded, torch.optim.Adam):
    """`torch.optim.Adam`, with `max_grad_norm`, `data_parallel` and `offload`."""

    _rule = "adam"


@_with_torchs_signature
class SGD(_Sharded, torch.optim.SGD):
    """`torch.optim.SGD`, with `max_grad_norm`, `data_parallel` and `offload`."""

    _rule = "sgd"
