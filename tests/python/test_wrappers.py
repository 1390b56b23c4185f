"""Under DDP and FSDP2, against torch.optim on the whole model in one process."""

import math

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.checkpoint import state_dict as state_dicts
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, parallel
from torch.nn.parallel import DistributedDataParallel

import gradweld
from processes import run_ranks

OPTIONS = {"lr": 0.01, "eps": 1e-4}
LIMIT = 0.05


def network(device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    # The last layer's one row leaves the other ranks an empty shard.
    layers = nn.Linear(6, 400), nn.Tanh(), nn.Linear(400, 301), nn.Tanh(), nn.Linear(301, 1)
    return nn.Sequential(*layers).to(device, dtype)


def loss_of(model, batch, step, device="cpu", dtype=torch.float32):
    x = torch.randn(4, 6, generator=torch.Generator().manual_seed(100 * batch + step))
    return model(x.to(device, dtype)).square().mean()


def alone(batches, steps=range(4), model=None, optimizer=None):
    model = model or network()
    optimizer, norms = optimizer or torch.optim.AdamW(model.parameters(), **OPTIONS), []
    for step in steps:
        optimizer.zero_grad()
        (sum(loss_of(model, batch, step) for batch in range(batches)) / batches).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), LIMIT).item())
        optimizer.step()
    return whole(model), norms


def gathered(tensors):
    return [(t.full_tensor() if isinstance(t, DTensor) else t).detach().cpu() for t in tensors]


def whole(model):
    return gathered(model.parameters())


def wrap(way, device, dtype=torch.float32):
    """The model, and the number of this rank's batch."""
    model, rank, ranks = network(device, dtype), dist.get_rank(), dist.get_world_size()
    if way == "ddp":
        return DistributedDataParallel(model, gradient_as_bucket_view=True), rank
    shape = (2, ranks // 2) if way in ("hybrid", "tensor parallel") else (ranks,)
    mesh = init_device_mesh(device, shape, mesh_dim_names=("outer", "inner")[: len(shape)])
    options = {"offload_policy": CPUOffloadPolicy()} if way == "offloaded" else {}
    if way == "tensor parallel":  # The last layer is on the outer mesh alone.
        plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        parallel.parallelize_module(model, mesh["inner"], plan)
        mesh, rank = mesh["outer"], rank // shape[1]
    fully_shard(model[2], mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options), rank


def run_steps(model, optimizer, batch, steps, *form):
    norms = []
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, batch, step, *form).backward()
        optimizer.step()
        norms.append(optimizer.last_step.grad_norm)
    return norms


def wrapped(rank, way, device):
    model, batch = wrap(way, device)
    optimizer = gradweld.optim.AdamW(model.parameters(), max_grad_norm=LIMIT, **OPTIONS)
    norms = run_steps(model, optimizer, batch, range(4), device)
    if device == "cpu":
        # Not taken from one process, since on Gloo PyTorch 2.8's FSDP2 sums instead of averaging.
        norm = nn.utils.get_total_norm(gathered(p.grad for p in model.parameters()))
        assert norms[-1] == pytest.approx(norm.item(), rel=1e-5)
    return whole(model.to(device) if way == "offloaded" else model), norms


def assert_near(result, expected):
    torch.testing.assert_close(result, expected, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize(
    ("way", "ranks", "batches", "workers"),
    [
        ("ddp", 2, 2, 0),
        ("fsdp", 2, 2, 0),
        ("fsdp", 3, 3, 2),
        ("hybrid", 4, 4, 0),
        ("tensor parallel", 4, 2, 0),
    ],
)
def test_on_gloo(way, ranks, batches, workers, cluster):
    environment = cluster.add_workers(workers) if workers else {"GRADWELD_THREADS": "2"}
    results = run_ranks(ranks, wrapped, way, "cpu", environment=environment)
    for result in results:
        assert_near(result[0], alone(batches)[0])
        assert result[1] == results[0][1]


def test_on_gradwelds_own_backend():
    assert_near(run_ranks(2, wrapped, "fsdp", "cpu", backend="gradweld")[1], alone(2))


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["ddp", "fsdp", "offloaded"])
@pytest.mark.parametrize("backend", ["nccl", "gradweld"])
def test_on_gpus(way, backend):
    ranks = min(torch.cuda.device_count(), 2) if backend == "nccl" else 2  # NCCL needs a GPU each.
    assert_near(run_ranks(ranks, wrapped, way, "cuda", backend=backend)[-1], alone(ranks))


def resumable(rank, folder, steps, device, dtype=torch.float32):
    model, batch = wrap("fsdp", device, dtype)
    optimizer = gradweld.optim.AdamW(model.parameters(), max_grad_norm=LIMIT, **OPTIONS)

    def state():
        return dict(zip("mo", state_dicts.get_state_dict(model, optimizer), strict=True))

    if steps[0] > 0:
        checkpoint.load(loaded := state(), checkpoint_id=folder)
        state_dicts.set_state_dict(
            model, optimizer, model_state_dict=loaded["m"], optim_state_dict=loaded["o"]
        )
    run_steps(model, optimizer, batch, steps, device, dtype)
    if steps[0] == 0:
        checkpoint.save(state(), checkpoint_id=folder)
    options = state_dicts.StateDictOptions(full_state_dict=True, cpu_offload=True)
    return whole(model), state_dicts.get_optimizer_state_dict(model, optimizer, options=options)


def test_a_sharded_checkpoint_resumes_on_another_number_of_ranks(tmp_path):
    run_ranks(2, resumable, tmp_path, range(2), "cpu")
    weights, state = run_ranks(3, resumable, tmp_path, range(2, 4), "cpu")[0]
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), **OPTIONS)
    alone(2, range(2), model, optimizer)
    assert_near(weights, alone(3, range(2, 4), model, optimizer)[0])
    assert_near(state["state"], state_dicts.get_optimizer_state_dict(model, optimizer)["state"])


def test_sharded_master_weights_resume_with_the_same_bits(device, tmp_path):
    ranks, backend = (2, "gloo") if device == "cpu" else (1, "nccl")
    runs = [
        run_ranks(ranks, resumable, tmp_path / name, steps, device, torch.bfloat16, backend=backend)
        for name, steps in (("whole", range(4)), ("parts", range(2)), ("parts", range(2, 4)))
    ]
    expected, resumed = runs[0][0][1]["state"], runs[2][0][1]["state"]
    assert resumed["0.weight"]["master"].dtype == torch.float32
    torch.testing.assert_close(resumed, expected, rtol=0, atol=0)


def from_whole_state(rank, state):
    model, batch = wrap("fsdp", "cpu")
    optimizer = gradweld.optim.AdamW(model.parameters(), max_grad_norm=LIMIT)
    optimizer.load_state_dict(state)
    run_steps(model, optimizer, batch, range(2))
    return whole(model)


def test_one_processs_state_loads_into_shards():
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), **OPTIONS)
    alone(1, range(2), model, optimizer)
    result = run_ranks(2, from_whole_state, optimizer.state_dict())[0]
    model.load_state_dict(network().state_dict())
    assert_near(result, alone(2, range(2), model, optimizer)[0])


def overflow_in_one_shard(rank):
    model, batch = wrap("fsdp", "cpu")
    optimizer = gradweld.optim.AdamW(model.parameters(), max_grad_norm=LIMIT)
    before = whole(model)
    loss_of(model, batch, 0).backward()
    if rank == 1:
        model[0].bias.grad.to_local()[0] = math.inf
    optimizer.step()
    return optimizer.last_step.skipped and all(map(torch.equal, before, whole(model)))


def test_an_overflow_in_one_shard_skips_the_step_in_all():
    assert run_ranks(2, overflow_in_one_shard) == [True, True]


def shards_in_parallel(rank):
    gradweld.optim.AdamW(wrap("fsdp", "cpu")[0].parameters(), data_parallel=True)


def test_data_parallel_refuses_shards():
    for error in run_ranks(2, shards_in_parallel, raises=True):
        assert "leave data_parallel off" in str(error)


def clip_flat_shards(rank):
    model = FullyShardedDataParallel(network(), device_id=torch.device("cpu"), use_orig_params=True)
    gradweld.optim.AdamW(model.parameters(), max_grad_norm=1.0).step()


def test_a_norm_over_the_older_fsdps_shards_is_refused():
    for error in run_ranks(2, clip_flat_shards, raises=True):
        assert "Use fully_shard" in str(error)
