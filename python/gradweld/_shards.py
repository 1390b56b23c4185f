"""An optimizer's state on the workers, and its translation to and from torch's layout."""

import collections
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradweld import _native
from gradweld._rendezvous import Ranks, Rendezvous
from gradweld.client import Client

State = collections.defaultdict[Tensor, dict[str, Any]]

_MASTER_KEY = "master"
_MOMENT_KEYS = {"adam": ("exp_avg", "exp_avg_sq", "max_exp_avg_sq"), "sgd": ("momentum_buffer",)}
_MAX_MOMENTS = 3
_GROUP_KEYS = {"adam": ("lr", "betas", "eps"), "sgd": ("lr", "momentum", "dampening")}
_ADAM_KEYS = {"step", "exp_avg", "exp_avg_sq"}


class _Entry(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    moments: int


class Shards:
    """A job whose workers hold the state of a growing list of parameters on one device."""

    def __init__(self, rule: str, device: torch.device, ranks: Ranks) -> None:
        settings = _native.Settings(None)
        self.device = device
        self.client = Client(Rendezvous.among(ranks, settings.timeout).open(settings, device))
        self.table = _native.ParameterTable(self.client.session, rule)
        self._rule = rule
        # Whatever has been offered to the table, which says what it took. This keeps them alive.
        self._offered: dict[Tensor, _Entry] = {}
        # What was loaded but is not the workers' to hold, such as a wrapper's own keys.
        self._aside: dict[Tensor, dict[str, Any]] = {}

    def held(self) -> dict[Tensor, _Entry]:
        return {p: self._offered[p] for p in self.table.parameters()}

    def wanted(self, groups: list[dict[str, Any]], state: State) -> dict[Tensor, _Entry]:
        """The parameters that need state. Those that have always been frozen cost nothing."""
        held, entries = self.held(), {}
        for group in groups:
            for key in _GROUP_KEYS[self._rule]:
                if key not in group:
                    raise KeyError(f"a parameter group has no {key}: is it another optimizer's?")
            moments = self.table.moments_for(group)
            for p in group["params"]:
                values = state.get(p, {})
                if p.requires_grad or p.grad is not None or p in held or values:
                    loaded = sum(values.get(key) is not None for key in _MOMENT_KEYS[self._rule])
                    entries[p] = _Entry(p.shape, p.dtype, max(moments, loaded))
        return entries

    def misfit(self, wanted: dict[Tensor, _Entry], clips: bool) -> str | None:
        """Why these parameters need a new job, if they do."""
        held = self.held()
        for p, entry in wanted.items():
            before = held.get(p, entry)
            if p.device != self.device or before[:2] != entry[:2]:
                return "a parameter was moved, cast or resized"
            if before.moments < entry.moments:
                return "amsgrad or momentum was turned on"
        if clips and self.table.clips is False:
            return "max_grad_norm was turned on"
        unused = sum(entry.shape.numel() for p, entry in held.items() if p not in wanted)
        if unused > sum(entry.shape.numel() for entry in wanted.values()) / 4:
            return "parameters were removed"
        return None

    def hold(self, wanted: dict[Tensor, _Entry], clips: bool) -> None:
        held, settled = self.held(), self.table.clips
        new = {p: entry for p, entry in wanted.items() if p not in held}
        if not new and settled is not None:
            return
        if self.device.type == "cuda":
            torch.cuda.empty_cache()  # Memory that torch only caches is otherwise not free.
        self._offered.update(new)
        moments = [entry.moments for entry in new.values()]
        self.table.append(list(new), moments, clips if settled is None else settled)

    @torch.inference_mode(False)
    def read(self) -> State:
        """A copy of the state in host memory. This rank needs no other for it."""
        held = self.held()
        copies = [
            {key: torch.empty(e.shape, dtype=torch.float32, device="cpu") for key in self._keys(e)}
            for e in held.values()
        ]
        steps = self.table.read_state(list(map(self._in_plane_order, copies)))
        state: State = collections.defaultdict(dict)
        for p, values, step in zip(held, copies, steps, strict=True):
            if step == 0:  # SGD without momentum counts no steps, but may have a master copy.
                values = {k: t for k, t in values.items() if k == _MASTER_KEY and t.any()}
            elif self._rule == "adam":
                values = {"step": torch.tensor(step, dtype=torch.float32, device="cpu"), **values}
            if values:
                state[p] = values
        for p, values in self._aside.items():
            state[p].update(values)
        return state

    def load(self, state: State) -> None:
        """Replaces all of the state. Every rank must load the same."""
        held = self.held()
        planes, steps = [], []
        for p, entry in held.items():
            values = state.get(p, {})
            tensors = {key: _plane(values, key, entry.shape) for key in self._keys(entry)}
            planes.append(self._in_plane_order(tensors))
            steps.append(self._steps_in(values))
        self.table.load_state(planes, steps)
        own = {*_MOMENT_KEYS[self._rule], _MASTER_KEY, *(["step"] if self._rule == "adam" else [])}
        others = (
            (p, {k: v for k, v in values.items() if p not in held or k not in own})
            for p, values in state.items()
        )
        self._aside = {p: values for p, values in others if values}

    def _steps_in(self, values: dict[str, Any]) -> int:
        if self._rule == "sgd":
            return int(values.get("momentum_buffer") is not None)
        missing = _ADAM_KEYS - values.keys()
        if missing and missing != _ADAM_KEYS:
            raise KeyError(f"a parameter's state has no {min(missing)}")
        return int(values.get("step", 0))

    def _keys(self, entry: _Entry) -> list[str]:
        master = [] if entry.dtype == torch.float32 else [_MASTER_KEY]
        return [*_MOMENT_KEYS[self._rule][: entry.moments], *master]

    def _in_plane_order(self, tensors: dict[str, Tensor]) -> list[Tensor | None]:
        moments = [tensors.get(key) for key in _MOMENT_KEYS[self._rule]]
        return [*moments, *[None] * (_MAX_MOMENTS - len(moments)), tensors.get(_MASTER_KEY)]


def _plane(values: dict[str, Any], key: str, shape: torch.Size) -> Tensor:
    tensor: Tensor | None = values.get(key)
    if tensor is None:
        return torch.zeros(shape, dtype=torch.float32, device="cpu")
    if tensor.shape != shape:
        raise ValueError(
            f"the state's {key} has shape {list(tensor.shape)} but its parameter has {list(shape)}"
        )
    return tensor.detach().to("cpu", torch.float32).contiguous()
