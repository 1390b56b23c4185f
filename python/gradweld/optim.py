"""torch.optim's AdamW, Adam and SGD, with their state and arithmetic on gradweld's workers."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from gradweld._rendezvous import Ranks
from gradweld._shards import Shards, State
from gradweld._tensors import check_writable, device_of
from gradweld.errors import Error, InvalidArgumentError

__all__ = ["SGD", "Adam", "AdamW", "StepReport"]


@dataclasses.dataclass(frozen=True)
class StepReport:
    """What a step decided, the same on every rank."""

    grad_norm: float | None
    """Of the averaged, unscaled gradient before clipping. None without `max_grad_norm`."""
    clip_factor: float
    skipped: bool
    """The norm was not finite, or GradScaler found an overflow, so nothing was changed."""


class _Sharded(torch.optim.Optimizer):
    """Takes over `step` and `state` from a torch optimizer, which still checks the arguments."""

    _rule: ClassVar[str]
    _step_supports_amp_scaling = True

    _shards: Shards | None = None
    # Between steps the state is in up to two places. The workers have it if `_on_workers`. The
    # `state` dict has it if `_in_dict`, and has been edited if it no longer matches `_as_read`.
    _on_workers = False
    _in_dict = True
    _as_read: "_Fingerprint"
    _earlier_report: StepReport | None = None  # Of a job that has since been replaced.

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
        self.max_grad_norm = max_grad_norm
        self._data_parallel = data_parallel
        super().__init__(*args, **kwargs)
        parameters = _parameters_in(self.param_groups)
        # The model may yet be moved, so the device is only a first guess.
        gpus = (p.device for p in parameters if p.is_cuda and p.requires_grad)
        self._shards = Shards(self._rule, next(gpus, torch.device("cpu")), data_parallel)
        try:
            self._start_from_rank_zero(parameters)
        except BaseException:
            self.close()
            raise

    @property
    def max_grad_norm(self) -> float | None:
        return self._max_grad_norm

    @max_grad_norm.setter
    def max_grad_norm(self, value: float | None) -> None:
        if value is not None and not value > 0:
            raise ValueError(f"Invalid max_grad_norm: {value}. It must be positive, or None.")
        self._max_grad_norm = None if value is None else float(value)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """With `data_parallel`, every rank must call this, and gets rank 0's new weights."""
        for key in ("differentiable", "capturable"):
            if isinstance(param_group, dict) and param_group.get(key, self.defaults.get(key)):
                raise ValueError(f"gradweld's optimizers do not support {key}=True")
        if isinstance(param_group, dict) and "max_grad_norm" in param_group:
            raise ValueError(
                "max_grad_norm belongs to the optimizer: there is one norm over all groups"
            )
        super().add_param_group(param_group)
        try:
            self._start_from_rank_zero(self.param_groups[-1]["params"])
        except BaseException:
            self.param_groups.pop()
            raise

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Averages, clips and applies the gradients. It leaves `.grad` as it is."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if self._in_dict:
            self._hand_over()
        if not self._try_step():
            self._hand_over()
            if not self._try_step():
                raise RuntimeError("the parameters changed in the middle of step()")
        return loss

    @property
    def last_step(self) -> StepReport | None:
        """None before the first step. On a GPU, reading it waits for that step."""
        report = None if self._shards is None else self._shards.table.read_report()
        return self._earlier_report if report is None else StepReport(*report)

    @property
    def state(self) -> State:
        """A float32 copy on the CPU, fetched at most once a step. The next step honours edits."""
        if not self._in_dict:
            self.__dict__["state"] = self._connected().read()
            self._in_dict = True
            self._as_read = _Fingerprint(self.__dict__["state"])
        state: State = self.__dict__["state"]
        return state

    @state.setter
    def state(self, state: State) -> None:
        self.__dict__["state"] = state
        self._in_dict, self._on_workers = True, False

    def state_dict(self) -> dict[str, Any]:
        """In torch's layout, with a "master" for 16-bit weights. One rank may call it alone."""
        was_in_dict = self._in_dict
        result = super().state_dict()
        if not was_in_dict:
            self._forget_dict()
        return result

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """With `data_parallel`, every rank must load the same."""
        # torch would cast the state to each parameter's dtype and device, so it goes around torch,
        # inside any hooks of the user's.
        loaded: dict[str, Any] = {}

        def set_aside(_: torch.optim.Optimizer, whole: dict[str, Any]) -> dict[str, Any]:
            loaded.update(whole)
            return whole | {"state": {}}

        def put_back(_: torch.optim.Optimizer) -> None:
            keys, parameters = map(_parameters_in, (loaded["param_groups"], self.param_groups))
            for key, p in zip(keys, parameters, strict=True):
                for name, value in loaded["state"].get(key, {}).items():
                    is_tensor = isinstance(value, Tensor)
                    self.state[p][name] = value.to("cpu", copy=True) if is_tensor else value

        with (
            self.register_load_state_dict_pre_hook(set_aside),
            self.register_load_state_dict_post_hook(put_back, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def cluster_status(self) -> Any:
        """The workers and jobs, as `gradweld status --json` gives them."""
        return self._connected().client.status()

    def close(self) -> None:
        """Leaves the job now, rather than at collection or exit. The state cannot be read after."""
        if self._shards is not None:
            with contextlib.suppress(Error):
                self._shards.table.read_report()
            self._shards.client.close()

    def __getstate__(self) -> dict[str, Any]:
        settings = {"_max_grad_norm": self.max_grad_norm, "_data_parallel": self._data_parallel}
        return super().__getstate__() | settings

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.state = state["state"]
        super().__setstate__(state)

    def _connected(self) -> Shards:
        if self._shards is None:  # A copy connects when it is first used.
            self._shards = Shards(self._rule, torch.device("cpu"), self._data_parallel)
        return self._shards

    def _start_from_rank_zero(self, parameters: list[Tensor]) -> None:
        if self._shards is None or self._shards.client.world_size == 1:
            return
        self._shards.table.meet("the weights to start from")
        try:
            self._shards.client.broadcast(parameters).result()
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"the ranks' models differ: {error}") from None

    def _try_step(self) -> bool:
        shards = self._connected()
        device = shards.device
        stream = 0
        if device.type == "cuda":
            if torch.cuda.is_current_stream_capturing():
                raise RuntimeError("gradweld's step() cannot be captured in a CUDA graph")
            stream = torch._C._cuda_getCurrentRawStream(device.index)
        scale, found_inf = (self._scalar(name, device) for name in ("grad_scale", "found_inf"))
        return shards.table.step(self.param_groups, self._max_grad_norm, scale, found_inf, stream)

    def _scalar(self, name: str, device: torch.device) -> Tensor | None:
        value = self.__dict__.get(name)  # GradScaler sets these for the length of a step.
        return None if value is None else torch.as_tensor(value, dtype=torch.float32, device=device)

    def _hand_over(self) -> None:
        """Makes the workers hold the current state of the current parameters."""
        shards, clips = self._connected(), self._max_grad_norm is not None
        state: State = self.__dict__["state"]
        if self._in_dict and self._on_workers and not self._as_read.matches(state):
            self._on_workers = False
        wanted = shards.wanted(self.param_groups, state)
        device = device_of(list(wanted))
        check_writable(list(wanted))
        if reason := shards.misfit(wanted, clips):
            # Ranks that see no such need are refused here, with the reason, and nothing is lost.
            shards.table.meet(f"moving the state, since {reason}")
            state = self.state = self.state
            self._earlier_report = self.last_step
            wanted = shards.wanted(self.param_groups, state)
            shards.client.close()
            shards = self._shards = Shards(self._rule, device, self._data_parallel)
        is_fresh = not shards.held()
        shards.hold(wanted, clips)
        if not self._on_workers and (any(state.values()) or not is_fresh):
            shards.load(state)
        self._on_workers = True
        self._forget_dict()

    def _forget_dict(self) -> None:
        self.__dict__["state"] = collections.defaultdict(dict)
        self._in_dict, self._as_read = False, _Fingerprint(self.__dict__["state"])


def _parameters_in(groups: list[dict[str, Any]]) -> list[Any]:
    return [p for group in groups for p in group["params"]]


class _Fingerprint:
    """Tells whether a state dict has been edited since."""

    def __init__(self, state: State) -> None:
        # Holding the values keeps their ids from being reused.
        self._values = [value for values in state.values() for value in values.values()]
        self._marks = self._marks_of(state)

    def matches(self, state: State) -> bool:
        return self._marks == self._marks_of(state)

    @staticmethod
    def _marks_of(state: State) -> list[tuple[object, ...]]:
        return [
            (id(p), key, id(value), _contents(value))
            for p, values in state.items()
            for key, value in values.items()
        ]


def _contents(value: object) -> object:
    if not isinstance(value, Tensor):
        return None
    # Edits through `.data` or NumPy leave the version as it is.
    is_plane = value.dtype == torch.float32 and value.is_cpu
    checksum = int(value.detach().view(torch.int32).sum()) if is_plane else None
    return value.is_inference() or value._version, checksum


class AdamW(_Sharded, torch.optim.AdamW):
    """`torch.optim.AdamW`, with `max_grad_norm` and `data_parallel`."""

    _rule = "adam"


class Adam(_Sharded, torch.optim.Adam):
    """`torch.optim.Adam`, with `max_grad_norm` and `data_parallel`."""

    _rule = "adam"


class SGD(_Sharded, torch.optim.SGD):
    """`torch.optim.SGD`, with `max_grad_norm` and `data_parallel`."""

    _rule = "sgd"
