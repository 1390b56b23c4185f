"""The sum of a sparse tensor, as DDP needs it for sparse embeddings."""

import torch
import torch.distributed as dist
from torch import Tensor

from gradweld.client import Client
from gradweld.errors import InvalidArgumentError


def add_up(tensor: Tensor, client: Client, group: dist.ProcessGroup) -> None:
    """Gathers every rank's entries, and lets torch add them."""
    own = tensor.detach().coalesce()
    form = f"{own.dtype}{list(own.shape)} with {own.sparse_dim()} sparse dimensions"
    ranks = [(form, own._nnz())] * client.world_size
    dist.all_gather_object(ranks, ranks[0], group)
    for rank, (other, _) in enumerate(ranks):
        if other != ranks[0][0]:
            raise InvalidArgumentError(
                f"all_reduce: rank 0 sent {ranks[0][0]} but rank {rank} sent {other}. "
                "Every rank must pass the same shape and dtype."
            )
    handles = [
        client.all_gather(part, [part.new_empty(count, *part.shape[1:]) for _, count in ranks])
        for part in (own.indices().t(), own.values())
    ]
    indices, values = (torch.cat(handle.result()) for handle in handles)
    total = torch.sparse_coo_tensor(indices.t(), values, own.shape, check_invariants=False)
    with torch.no_grad():
        tensor.copy_(total.coalesce())
