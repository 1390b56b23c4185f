"""An optimizer's state on the workers, and its translation to and from torch's layout."""

import collections
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradweld import _native
from gradweld._rendezvous import Ranks
from gradweld.client import FLOATING_TYPES, Client

State = collections.defaultdict[Tensor, dict[str, Any]]

_MASTER_KEY = "master"
_MOMENT_KEYS = {"adam": ("exp_avg", "exp_avg_sq", "max_exp_avg_sq"), "sgd": ("momentum_buffer",)}
_MAX_MOMENTS = 3


class _Entry(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    moments: int


class Shards:
    """A job whose workers hold the state of a growing list of parameters on one device."""

    def __init__(self, rule: str, device: torch.device, ranks: Ranks) -> None:
        self.client = Client(None, device, ranks)
        self.table = _native.ParameterTable(self.client.session, rule)
        self._rule = rule
        self._entries: dict[Tensor, _Entry] = {}
        self._clips: bool | None = None  # Settled by the first parameters.

    @property
    def is_empty(self) -> bool:
        return not self._entries

    def wanted(self, groups: list[dict[str, Any]], state: State) -> dict[Tensor, _Entry]:
        """The parameters that need state. Those that have always been frozen cost nothing."""
        entries = {}
        for group in groups:
            moments = self.table.moments_for(group)
            for p in group["params"]:
                if p.requires_grad or p.grad is not None or p in self._entries or state.get(p):
                    held = sum(
                        state.get(p, {}).get(k) is not None for k in _MOMENT_KEYS[self._rule]
                    )
                    entries[p] = _Entry(p.shape, p.dtype, max(moments, held))
        return entries

    def can_hold(self, wanted: dict[Tensor, _Entry], clips: bool) -> bool:
        """False if parameters were moved or cast, or need more state than they were given."""
        for p, entry in wanted.items():
            held = self._entries.get(p, entry)
            if (
                p.device != self.client.device
                or held[:2] != entry[:2]
                or held.moments < entry.moments
            ):
                return False
        return not (clips and self._clips is False)

    def hold(self, wanted: dict[Tensor, _Entry], clips: bool) -> None:
        new = {p: entry for p, entry in wanted.items() if p not in self._entries}
        if not new and self._clips is not None:
            return
        if self.client.device.type == "cuda":
            torch.cuda.empty_cache()  # Memory that torch only caches is otherwise not free.
        clips = clips if self._clips is None else self._clips
        self.table.append(list(new), [entry.moments for entry in new.values()], clips)
        self._entries.update(new)
        self._clips = clips

    @torch.inference_mode(False)
    def read(self) -> State:
        """A copy of the state in host memory. This rank needs no other for it."""
        copies = [
            {key: torch.empty(e.shape, dtype=torch.float32, device="cpu") for key in self._keys(e)}
            for e in self._entries.values()
        ]
        steps = self.table.read_state(list(map(self._in_plane_order, copies)))
        state: State = collections.defaultdict(dict)
        for p, values, step in zip(self._entries, copies, steps, strict=True):
            if step == 0:  # SGD without momentum counts no steps, but may have a master copy.
                values = {k: t for k, t in values.items() if k == _MASTER_KEY and t.any()}
            elif self._rule == "adam":
                values = {"step": torch.tensor(step, dtype=torch.float32, device="cpu"), **values}
            if values:
                state[p] = values
        return state

    def load(self, state: State) -> None:
        """Replaces all of the state. Every rank must load the same."""
        planes, steps = [], []
        for p, entry in self._entries.items():
            values = state.get(p, {})
            tensors = {key: _plane(values, key, entry.shape) for key in self._keys(entry)}
            planes.append(self._in_plane_order(tensors))
            seeded = values.get("momentum_buffer") is not None
            steps.append(int(values.get("step", 0)) if self._rule == "adam" else int(seeded))
        self.table.load_state(planes, steps)

    def _keys(self, entry: _Entry) -> list[str]:
        master = [] if entry.dtype == torch.float32 else [_MASTER_KEY]
        return [*_MOMENT_KEYS[self._rule][: entry.moments], *master]

    def _in_plane_order(self, tensors: dict[str, Tensor]) -> list[Tensor | None]:
        moments = [tensors.get(key) for key in _MOMENT_KEYS[self._rule]]
        return [*moments, *[None] * (_MAX_MOMENTS - len(moments)), tensors.get(_MASTER_KEY)]


def device_of(parameters: list[Tensor]) -> torch.device:
    """Checks that the workers can update these parameters, and returns their device."""
    for p in parameters:
        if p.dtype not in FLOATING_TYPES:
            raise TypeError(f"gradweld updates float32, bfloat16 and float16, not {p.dtype}")
    devices = {p.device for p in parameters}
    if len(devices) > 1 or any(device.type not in ("cpu", "cuda") for device in devices):
        raise ValueError(
            "an optimizer's parameters must all be on the CPU or all on one GPU, but these are on "
            + " and ".join(sorted(map(str, devices)))
        )
    return devices.pop() if devices else torch.device("cpu")


def _plane(values: dict[str, Any], key: str, shape: torch.Size) -> Tensor:
    tensor: Tensor | None = values.get(key)
    if tensor is None:
        return torch.zeros(shape, dtype=torch.float32, device="cpu")
    if tensor.shape != shape:
        raise ValueError(
            f"the state's {key} has shape {list(tensor.shape)} but its parameter has {list(shape)}"
        )
    return tensor.detach().to("cpu", torch.float32).contiguous()
