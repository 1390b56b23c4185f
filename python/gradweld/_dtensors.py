"""Parameters that are spread over ranks, as FSDP2's are. Each rank trains its own part."""

import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
import torch.distributed as dist
from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor


def _library() -> Any:
    """None until something has imported it, which is slow. Until then there are no DTensors."""
    return sys.modules.get("torch.distributed.tensor")


def is_dtensor(tensor: object) -> TypeGuard["DTensor"]:
    library = _library()
    return library is not None and isinstance(tensor, library.DTensor)


def local(tensor: Tensor) -> Tensor:
    if not is_dtensor(tensor):
        return tensor
    part = tensor._local_tensor
    return part.trigger_wait() if hasattr(type(part), "trigger_wait") else part  # type: ignore[attr-defined]


def placed_like(tensor: Tensor, parameter: Tensor) -> Tensor:
    """Spreads a gradient or a tensor of state as its parameter is. A plain one must be whole."""
    if not is_dtensor(parameter):
        return tensor.full_tensor() if is_dtensor(tensor) else tensor
    mesh, placements = parameter.device_mesh, parameter.placements
    if not is_dtensor(tensor):
        spread: Tensor = _library().distribute_tensor(tensor, mesh, placements, src_data_rank=None)
        return spread
    return tensor if tensor.placements == placements else tensor.redistribute(mesh, placements)


def part_for(tensor: Tensor, parameter: Tensor) -> Tensor:
    """This rank's part of a tensor of state. A whole one is cut where it is, if it can be."""
    if not is_dtensor(parameter) or is_dtensor(tensor):
        return placed_like(tensor, parameter)
    mesh, library = parameter.device_mesh, _library()
    is_simple = all(type(it) in (library.Shard, library.Replicate) for it in parameter.placements)
    if not is_simple or (coordinate := mesh.get_coordinate()) is None:
        return placed_like(tensor, parameter)
    for axis, placement in enumerate(parameter.placements):
        if (dim := getattr(placement, "dim", None)) is not None:
            chunks, at = tensor.chunk(mesh.size(axis), dim), coordinate[axis]
            tensor = chunks[at] if at < len(chunks) else tensor.narrow(dim, 0, 0)
    return tensor


def wrapper_for(parameter: Tensor) -> Callable[[Tensor], Tensor]:
    """Makes this rank's part of the state into what torch.optim would hold for `parameter`."""
    if not is_dtensor(parameter):
        return _unchanged
    place = parameter.device_mesh, parameter.placements
    form = {"shape": parameter.shape, "stride": parameter.stride()}
    kind = _library().DTensor

    # from_local would bring the part itself to the mesh's device.
    def wrap(part: Tensor) -> Tensor:
        spec = kind.from_local(part.to("meta"), *place, **form)._spec
        wrapped: Tensor = kind(part, spec, requires_grad=False)
        return wrapped

    return wrap


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor


class GlobalNorm:
    """Adds up the ranks' squares, on the mesh's own process groups, so a GPU need not wait.

    The squares are fixed-point numbers in int64 cells, so the total is exact.
    """

    def __init__(self, mesh: "DeviceMesh", held: Sequence[Tensor], device: torch.device) -> None:
        self._mesh, self._device = mesh, device
        first = min(_ranks_of(mesh))
        meshes = {p.device_mesh for p in held if is_dtensor(p)}
        has_first = {each: first in _ranks_of(each) for each in meshes}

        def counts_here(p: Tensor) -> bool:
            if not is_dtensor(p):
                return dist.get_rank() == first
            places = zip(p.placements, p.device_mesh.get_coordinate() or (), strict=False)
            return has_first[p.device_mesh] and not any(
                at for it, at in places if it.is_replicate()
            )

        # What several ranks hold alike is counted on one of them.
        self.counted_elsewhere = [i for i, p in enumerate(held) if not counts_here(p)]

    @classmethod
    def over(cls, held: Sequence[Tensor], device: torch.device) -> "GlobalNorm | None":
        """None if this rank has all of the parameters, whole."""
        if any(getattr(p, "_fsdp_flattened", False) for p in held):
            raise ValueError(
                "max_grad_norm cannot find the other shards under FullyShardedDataParallel. "
                "Use fully_shard, or the wrapper's own clip_grad_norm_."
            )
        meshes = dict.fromkeys(p.device_mesh for p in held if is_dtensor(p))
        ranks = {mesh: _ranks_of(mesh) for mesh in meshes if mesh.get_coordinate() is not None}
        if not ranks:
            return None
        widest = max(ranks, key=lambda mesh: len(ranks[mesh]))
        if not all(each <= ranks[widest] for each in ranks.values()):
            raise ValueError(
                "max_grad_norm needs one parameter's mesh to span all of the others', but they are "
                + " and ".join(map(str, ranks))
            )
        return cls(widest, held, device)

    def blank(self, lanes: int, cells: int) -> Tensor:
        return torch.zeros(lanes, cells, dtype=torch.int64, device=self._device)

    def total(self, squares: Tensor) -> Tensor:
        total = squares.sum(0)
        if total.device.type != self._mesh.device_type:
            total = total.to(self._mesh.device_type)
        for group in self._mesh.get_all_groups():
            dist.all_reduce(total, group=group)
        return total.to(self._device)


def _ranks_of(mesh: "DeviceMesh") -> set[int]:
    return set(mesh.mesh.flatten().tolist())
