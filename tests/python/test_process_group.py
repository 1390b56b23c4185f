"""PyTorch's own distributed training, unchanged, on init_process_group("gradweld")."""

import copy
import os
import subprocess
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import gradweld
from processes import run_ranks
from torch_suite import outcomes_on


def run(*arguments, **options):
    return run_ranks(*arguments, backend="gradweld", **options)


def model_on(device, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(30, 301), nn.Tanh(), nn.Linear(301, 301), nn.Linear(301, 7)).to(
        device
    )


def train(model, optimizer, device, share=slice(None)):
    for step in range(3):
        batch = torch.randn(24, 30, generator=torch.Generator().manual_seed(step)).to(device)
        optimizer.zero_grad()
        model(batch[share]).square().mean().backward()
        optimizer.step()


def data_parallel(rank, kind, device):
    reference, model = model_on(device), model_on(device, rank if kind != "fsdp" else 0)
    settings = {"lr": 0.1, "momentum": 0.9}
    train(reference, torch.optim.SGD(reference.parameters(), **settings), device)
    if kind == "fsdp":
        mesh = init_device_mesh(device, (dist.get_world_size(),))
        for module in (model[0], model[2], model):
            fully_shard(module, mesh=mesh)
    elif kind != "gradweld":
        model = DistributedDataParallel(model, bucket_cap_mb=0.1, find_unused_parameters=True)
    if kind == "zero":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, **settings)
    elif kind == "gradweld":
        optimizer = gradweld.optim.SGD(model.parameters(), data_parallel=True, **settings)
    else:
        optimizer = torch.optim.SGD(model.parameters(), **settings)
    train(model, optimizer, device, slice(rank, None, dist.get_world_size()))
    if kind == "zero":
        optimizer.consolidate_state_dict()
    weights = [p.full_tensor() if kind == "fsdp" else p for p in model.parameters()]
    torch.testing.assert_close(weights, list(reference.parameters()))
    dist.destroy_process_group()


@pytest.mark.parametrize("kind", ["ddp", "zero", "fsdp", "gradweld"])
def test_data_parallel_training_matches_one_process(kind, device):
    run(3, data_parallel, kind, device)


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_likewise_through_daemons(cluster, kind):
    run(2, data_parallel, kind, "cpu", environment=cluster.add_workers(2))


def hooked(rank):
    model = DistributedDataParallel(model_on("cpu"))
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    train(model, torch.optim.SGD(model.parameters(), lr=0.1), "cpu", slice(rank, None, 2))
    return list(model.parameters())


def test_a_hook_may_wait_for_one_future_inside_another():
    torch.testing.assert_close(run(2, hooked), run_ranks(2, hooked))


def checkpoints(rank, folder):
    saved, loaded = (
        fully_shard(model_on("cpu", seed), mesh=init_device_mesh("cpu", (2,))) for seed in (0, 1)
    )
    dcp.save(saved.state_dict(), checkpoint_id=folder / "now")
    dcp.async_save(saved.state_dict(), checkpoint_id=folder / "later").result()
    for name in ("now", "later"):
        state = copy.deepcopy(loaded.state_dict())
        dcp.load(state, checkpoint_id=folder / name)
        whole = {key: value.full_tensor() for key, value in state.items()}
        torch.testing.assert_close(whole, dict(model_on("cpu").state_dict()), rtol=0, atol=0)


def test_distributed_checkpoints(tmp_path):
    run(2, checkpoints, tmp_path)


def pipelined(rank, device):
    reference, model = model_on(device), model_on(device)
    batch, target = torch.randn(8, 30).to(device), torch.randn(8, 7).to(device)
    nn.functional.mse_loss(reference(batch), target).backward()
    own = slice(*[(0, 2), (2, 3), (3, 4)][rank])
    stage = PipelineStage(model[own], rank, 3, batch.device)
    schedule = Schedule1F1B(stage, 4, loss_fn=nn.functional.mse_loss)
    schedule.step(*[batch][: rank == 0], **({"target": target} if rank == 2 else {}))
    gradients = ([p.grad for p in each[own].parameters()] for each in (model, reference))
    torch.testing.assert_close(*gradients)


def test_pipelining(device):
    run(3, pipelined, device)


def subgroups(rank):
    evens, gloo = dist.new_group([0, 2]), dist.new_group([1, 2, 3], backend="gloo")
    value = torch.tensor([rank + 1.0])
    if rank % 2 == 0:
        dist.all_reduce(value, group=evens)
        assert gradweld.client_of(evens).fusion.statistics().total.operations_submitted == 1
    if rank > 0:
        dist.all_reduce(value, group=gloo)
    values = [None] * 4
    dist.all_gather_object(values, value.item())

    whole = torch.arange(24.0).view(4, 6)
    mesh = init_device_mesh("cpu", (2, 2))
    moved = distribute_tensor(whole, mesh, [Shard(0), Shard(1)]).redistribute(
        mesh, [Shard(1), Replicate()]
    )
    assert torch.equal((moved @ moved.t()).full_tensor(), whole @ whole.t())
    return values


def test_subgroups_meshes_and_a_gloo_group_beside_them():
    assert run(4, subgroups) == [[4, 10, 10, 10]] * 4


def works(rank, device):
    group, value = dist.group.WORLD, torch.ones(1000, device=device)
    aside = dist.new_group()
    group.allreduce(value).wait()
    group.allreduce([value], dist.ReduceOp.MAX).wait()
    dist.all_reduce(value, dist._make_nccl_premul_sum(0.25))
    work = dist.all_reduce(value, async_op=True)
    while not work.is_completed():
        pass
    assert work.get_future().wait()[0] is value and (value == 2).all()

    failed = dist.all_reduce(value[rank:], async_op=True)
    with pytest.raises(RuntimeError, match=r"rank 0 sent float32\[1000\] but rank 1"):
        failed.get_future().wait()
    assert not failed.is_success()

    with dist._coalescing_manager(device=value.device, async_ops=True) as block:
        dist.broadcast(value[rank:], 0, async_op=True)
    with pytest.raises(gradweld.InvalidArgumentError):
        block.wait()

    if rank == 1:
        dist.barrier(group=aside)
    first, second = (dist.all_reduce(t, async_op=True).get_future() for t in torch.ones(2, 1))
    both = first.then(lambda _: second.wait())
    if rank == 0:
        dist.barrier(group=aside)
    assert both.wait()[0].item() == 2

    sparse = torch.eye(3, device=device)[rank].to_sparse()
    dist.all_reduce(sparse)
    assert sparse.to_dense().tolist() == [1, 1, 0]

    if rank == 0:
        late = dist.irecv(value, tag=5)
        with pytest.raises(gradweld.DeadlineError):
            late.wait(timedelta(milliseconds=10))
    dist.barrier()
    if rank == 0:
        assert late.wait() and late._source_rank() == 1
    else:
        dist.send(value, 0, tag=5)

    dist.all_reduce(value, async_op=True)
    dist.destroy_process_group()
    assert (value == 4).all()


def test_works_and_futures(device):
    run(2, works, device)


def impatient(rank):
    aside, value = dist.new_group(backend="gloo"), torch.ones(1)
    if rank == 0:
        dist.group.WORLD.set_timeout(timedelta(seconds=1))
        works = [dist.all_reduce(value, async_op=True) for _ in range(3)]
        with pytest.raises(gradweld.DeadlineError, match=r"monitored.*for rank 1"):
            dist.group.WORLD.monitored_barrier(timedelta(seconds=0.1))
        with pytest.raises(gradweld.DeadlineError, match="for rank 1"):
            works[-1].wait()
    dist.barrier(aside)


def test_timeouts_can_be_changed_and_apply_behind_other_collectives():
    run(2, impatient)


def on_a_busy_stream(rank):
    with torch.cuda.stream(torch.cuda.Stream()):
        values = torch.zeros(3_000_000, device="cuda")
        torch.cuda._sleep(500_000_000)
        values += rank + 1
        future = dist.all_reduce(values, async_op=True).get_future()
        return future.then(lambda done: done.value()[0] * 2).wait().unique().item()


@pytest.mark.gpu
def test_a_collective_follows_the_callers_cuda_stream():
    assert run(2, on_a_busy_stream) == [6, 6]


def dies_before_the_optimizer(rank):
    dist.barrier()
    if rank == 1:
        os.kill(os.getpid(), 9)
    gradweld.optim.SGD([torch.ones(1, requires_grad=True)], data_parallel=True)


def test_an_optimizer_learns_from_the_group_that_a_rank_has_died():
    assert "rank 1 exited" in str(run(2, dies_before_the_optimizer, raises=True)[0])


def test_torch_finds_the_backend_and_loads_it_only_when_asked():
    script = """
import sys, torch, torch.distributed as dist
assert "gradweld" not in sys.modules
for _ in range(2):
    dist.init_process_group("gradweld", store=dist.HashStore(), rank=0, world_size=1)
    dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()
    print(dist.get_backend())
    dist.destroy_process_group()
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "gradweld\n" * 2


def profiled(rank):
    with torch.profiler.profile(record_shapes=True) as profile:
        dist.all_reduce(torch.ones(3, 5))
    return [(e.name, e.input_shapes) for e in profile.events() if "gradweld" in e.name]


@pytest.mark.skipif(torch.__version__ < "2.9", reason="it drops events that change threads")
def test_the_profiler_shows_collectives():
    assert run(2, profiled) == [[("gradweld:all_reduce", [[3, 5]])]] * 2


@pytest.mark.timeout(1200)
def test_torchs_own_suite_passes():
    outcomes = outcomes_on("gradweld")
    assert [name for name, outcome in outcomes.items() if outcome == "failed"] == []
    assert list(outcomes.values()).count("passed") > 50
