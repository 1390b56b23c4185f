"""An optimizer's job, and the translation of its workers' state to and from torch's layout."""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradweld import _dtensors, _native, _offload, _tensors
from gradweld._rendezvous import Ranks, Rendezvous
from gradweld.client import Client

Groups = list[dict[str, Any]]
Values = dict[str, Any]  # One parameter's state.

_MASTER_KEY = "master"
_MOMENT_KEYS = {"adam": ("exp_avg", "exp_avg_sq", "max_exp_avg_sq"), "sgd": ("momentum_buffer",)}
_MAX_MOMENTS = 3
_GROUP_KEYS = {"adam": ("lr", "betas", "eps"), "sgd": ("lr", "momentum", "dampening")}
_ADAM_KEYS = {"step", "exp_avg", "exp_avg_sq"}
# In place of a step count of 0, which means no state: a master copy alone, or moments too.
_ONLY_MASTER, _UNCOUNTED = -1, -2


def plane_keys(rule: str) -> tuple[str, ...]:
    """The keys of the state's tensors that have their parameter's shape."""
    return (*_MOMENT_KEYS[rule], _MASTER_KEY)


def parameters_in(groups: Groups) -> list[Any]:
    return [p for group in groups for p in group["params"]]


def refuse_capture() -> None:
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "gradweld's step() cannot be captured in a CUDA graph, since it reads the gradients' "
            "addresses and the settings each time. Capture forward and backward alone, and with "
            "overlap under no_sync()."
        )


def fits(plane: Tensor, p: Tensor) -> bool:
    return plane.shape == p.shape and plane.is_complex() == p.is_complex()


class Form(NamedTuple):
    """A parameter as the workers know it: see `_tensors.plain`."""

    shape: torch.Size
    dtype: torch.dtype
    complex: bool
    moments: int
    strides: tuple[int, ...]
    wrap: Callable[[Tensor], Tensor]

    @property
    def precision(self) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float32)

    def plane(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.precision, device="cpu")

    def plane_in(self, memory: Tensor | None) -> Tensor:
        if memory is None or not self.plane_bytes:
            return self.plane()
        return memory.view(self.precision).as_strided(self.shape, self.strides)

    @property
    def plane_bytes(self) -> int:
        return self.shape.numel() * self.precision.itemsize


class Packed(NamedTuple):
    """One parameter's state as the workers take it. A plane that is left out is zero."""

    steps: int
    planes: dict[str, Tensor]


class Shards:
    """A job whose workers hold the state of a growing list of parameters."""

    def __init__(self, rule: str, device: torch.device, ranks: Ranks, offload: bool) -> None:
        settings = _native.Settings(None)
        rendezvous = Rendezvous.among(ranks, settings.timeout)
        self.device, self.scope = device, rendezvous.scope
        self.client = Client(rendezvous.open(settings, device, offload))
        self.table = _native.ParameterTable(self.client.session, rule)
        self.loans = _offload.Loans()
        self._rule, self._offload = rule, offload
        self._entries: dict[Tensor, Form] = {}  # In the table's order. This keeps them alive.
        self._indices: dict[Tensor, int] = {}
        self.step_counts: dict[Tensor, int] | None = None  # To be cleared by whoever steps.

    def held(self) -> dict[Tensor, Form]:
        # The table may not have taken the last that it was offered.
        while len(self._entries) > len(self.table):
            del self._indices[self._entries.popitem()[0]]
        return self._entries

    def index(self, p: Tensor) -> int:
        return self._indices[p]

    def cuda_stream(self) -> int:
        if self.device.type != "cuda":
            return 0
        refuse_capture()
        return torch._C._cuda_getCurrentRawStream(self.device.index)

    def wanted(self, groups: Groups, pending: Mapping[Tensor, Values]) -> dict[Tensor, Form]:
        """The parameters that need state. Those that have always been frozen cost nothing."""
        held, entries = self.held(), {}
        for group in groups:
            for key in _GROUP_KEYS[self._rule]:
                if key not in group:
                    raise KeyError(f"a parameter group has no {key}: is it another optimizer's?")
            needed = self.table.moments_for(group)
            for p in group["params"]:
                if p not in held and not _tensors.is_trained(p):
                    continue
                values, tensor = pending.get(p, {}), _tensors.plain(p)
                loaded = sum(values.get(key) is not None for key in _MOMENT_KEYS[self._rule])
                form = tensor.shape, tensor.dtype, p.is_complex(), max(needed, loaded)
                entries[p] = Form(*form, (), _dtensors.wrapper_for(p))
        return entries

    def misfit(
        self,
        wanted: dict[Tensor, Form],
        pending: Mapping[Tensor, Values],
        device: torch.device,
        clips: bool,
    ) -> str | None:
        """Why these parameters need a new job, if they do."""
        held = self.held()
        if device != self.device:
            return "the parameters were moved"
        for p, entry in wanted.items():
            before = held.get(p, entry)
            if before[:3] != entry[:3]:
                return "a parameter was cast or resized"
            if before.moments < entry.moments:
                return "amsgrad or momentum was turned on"
        if clips and self.table.clips is False:
            return "max_grad_norm was turned on"
        if self.table.overlaps and self.table.can_ship is False:
            return "overlap was turned on"
        if self._overwrites_loan(pending):
            return "the state was replaced while the old one was still held"
        # Only when some are added, since one rank may ask alone after it has read the state.
        if all(p in held for p in wanted):
            return None
        unused = sum(entry.shape.numel() for p, entry in held.items() if p not in wanted)
        if unused > sum(entry.shape.numel() for entry in wanted.values()) / 4:
            return "parameters were replaced"
        return None

    def _overwrites_loan(self, pending: Mapping[Tensor, Values]) -> bool:
        """Replacing state must leave the old as it is, for a script that still has that."""
        return any(
            self.loans.is_held(place) and not self.loans.is_at(place, values.get(key))
            for p, values in pending.items()
            for key in ("step", *plane_keys(self._rule))
            for place in [(self._indices.get(p), key)]
        )

    def hold(self, wanted: dict[Tensor, Form], clips: bool) -> None:
        held, settled = self.held(), self.table.clips
        new = {p: entry for p, entry in wanted.items() if p not in held}
        if not new and settled is not None:
            return
        layouts = [_tensors.dense_strides(_tensors.plain(p)) for p in new]
        if self.client.world_size > 1:
            layouts = self._rank_zeros([list(entry.shape) for entry in new.values()], layouts)
        for (p, entry), strides in zip(list(new.items()), layouts, strict=True):
            self._indices[p] = len(held)
            held[p] = new[p] = entry._replace(strides=tuple(strides))
        if self.device.type == "cuda" and not self._offload:
            torch.cuda.empty_cache()  # Memory that torch only caches is otherwise not free.
        self.table.append(new, clips if settled is None else settled)

    def _rank_zeros(self, shapes: list[Any], layouts: list[Any]) -> list[Any]:
        """Ranks add their gradients in the order of memory, so all must use one layout."""
        note = json.dumps([shapes, layouts]).encode() if self.client.rank == 0 else b""
        theirs = json.loads(self.table.meet("optimizer step with new parameters", note)[0])
        return theirs[1] if theirs[0] == shapes else layouts  # If not, the step will say so.

    def stepped(self) -> dict[Tensor, int]:
        """The parameters that have state on the workers, and their step counts."""
        if self.step_counts is None:
            counts = zip(self.held().items(), self.table.read_steps(), strict=True)
            self.step_counts = {p: n for (p, entry), n in counts if n and self._keys(entry, n)}
        return self.step_counts

    @torch.inference_mode(False)
    def read(self, parameters: Iterable[Tensor]) -> dict[Tensor, Values]:
        """In host memory, for some that have `stepped`. This rank needs no other for it."""
        held, counts = self.held(), self.stepped()
        lends = self.table.lends_state and self._is_large(held)
        copies = (self._borrow if lends else self._copy)(list(parameters))
        state: dict[Tensor, Values] = {p: {} for p in copies}
        for p, planes in copies.items():
            entry = held[p]
            if self._rule == "adam" and counts[p] != _ONLY_MASTER:
                count = torch.tensor(max(counts[p], 0), dtype=torch.float32, device="cpu")
                state[p]["step"] = planes.get("step", count)
            for key in self._keys(entry, counts[p]):
                plane = planes[key]
                state[p][key] = entry.wrap(torch.view_as_complex(plane) if entry.complex else plane)
        return state

    def _is_large(self, parameters: Iterable[Tensor]) -> bool:
        entries = (self._entries[p] for p in parameters)
        return sum(e.plane_bytes * len(self._keys(e)) for e in entries) >= _offload.LARGE_BYTES

    def _copy(self, parameters: list[Tensor]) -> dict[Tensor, dict[str, Tensor]]:
        held = self.held()
        sizes = [held[p].plane_bytes for p in parameters for _ in self._keys(held[p])]
        spills = self._offload and self._is_large(parameters)
        memory = iter((_offload.on_disk(sizes) if spills else None) or ())
        copies = {
            p: {key: held[p].plane_in(next(memory, None)) for key in self._keys(held[p])}
            for p in parameters
        }
        if copies:
            self.table.read_state({self._indices[p]: self._ordered(c) for p, c in copies.items()})
        return copies

    def _borrow(self, parameters: list[Tensor]) -> dict[Tensor, dict[str, Tensor]]:
        """The state itself, as torch's optimizers give theirs."""
        indices, views = [self._indices[p] for p in parameters], {}
        for p, (*planes, step) in zip(parameters, self.table.borrow_state(indices), strict=True):
            entry, keys = self._entries[p], _MOMENT_KEYS[self._rule]
            memory = dict(zip(keys, planes, strict=False)) | {_MASTER_KEY: planes[-1]}
            views[p] = {key: entry.plane_in(memory[key]) for key in self._keys(entry)}
            assert step is not None
            views[p]["step"] = step.view(torch.float32).reshape(())
            for key, view in views[p].items():
                self.loans.note((self._indices[p], key), view)
        return views

    def fingerprint(self, p: Tensor, packed: Packed) -> object:
        """Equal for equal state. An edit of a borrowed plane has reached the worker already."""
        return packed.steps, {
            key: None if self.loans.is_at((self._indices[p], key), it) else _native.checksum(it)
            for key, it in packed.planes.items()
        }

    def pack(self, p: Tensor, values: Values) -> Packed:
        entry, planes = self.held()[p], {}
        for key in self._keys(entry):
            if (tensor := values.get(key)) is None:
                continue
            if not fits(tensor, p):
                if key == _MASTER_KEY:  # A script that resizes the moments knows nothing of it.
                    continue
                raise ValueError(
                    f"the state's {key} is {tensor.dtype} of shape {list(tensor.shape)}, but its "
                    f"parameter is {p.dtype} of shape {list(p.shape)}"
                )
            _offload.check_unchanged(tensor)
            part = _tensors.plain(_dtensors.part_for(tensor.detach(), p).resolve_conj())
            if part.shape != entry.shape:
                raise ValueError(
                    f"the state's {key} is for another mesh. Use torch.distributed.checkpoint."
                )
            is_ready = part.is_cpu and (part.dtype, part.stride()) == (
                entry.precision,
                entry.strides,
            )
            planes[key] = part if is_ready else entry.plane().copy_(part)
        if self._rule == "sgd":
            steps = int("momentum_buffer" in planes)
        elif (missing := _ADAM_KEYS - values.keys()) and missing != _ADAM_KEYS:
            raise KeyError(f"a parameter's state has no {min(missing)}")
        else:
            steps = 0 if missing else int(values["step"]) or _UNCOUNTED
        return Packed(steps or (_ONLY_MASTER if planes else 0), planes)

    def load(self, state: dict[Tensor, Packed]) -> None:
        """Every rank must load the same."""
        held, planes, steps = self.held(), {}, {}
        for p, (count, given) in state.items():
            zeros = {
                key: held[p].plane().zero_() for key in self._keys(held[p]) if key not in given
            }
            planes[self._indices[p]], steps[self._indices[p]] = self._ordered(given | zeros), count
        self.step_counts = None
        self.table.load_state(planes, steps)

    def _keys(self, entry: Form, steps: int = 1) -> list[str]:
        moments = 0 if steps == _ONLY_MASTER else entry.moments
        master = [] if entry.dtype == entry.precision else [_MASTER_KEY]
        return [*_MOMENT_KEYS[self._rule][:moments], *master]

    def _ordered(self, planes: dict[str, Tensor]) -> list[Tensor | None]:
        moments = [planes.get(key) for key in _MOMENT_KEYS[self._rule]]
        return [*moments, *[None] * (_MAX_MOMENTS - len(moments)), planes.get(_MASTER_KEY)]
