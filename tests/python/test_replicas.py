"""What `data_parallel` does besides averaging, against DDP."""

import contextlib
import copy
import io
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms import Join
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import gradweld
from processes import run_ranks, wait_until

pytestmark = pytest.mark.filterwarnings("ignore::gradweld.SkippedStepWarning")


def network(seed, device="cpu"):
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Linear(6, 9, bias=False), nn.BatchNorm1d(9), nn.Tanh(), nn.Linear(9, 2)
    )
    model[0].requires_grad_(False)
    model[1].running_mean.normal_()
    return model.to(device)


def loss_of(model, rank, step):
    x = torch.randn(4, 6, generator=torch.Generator().manual_seed(100 * rank + step))
    return model(x.to(next(model.parameters()))).square().mean()


def on_host(model):
    return {name: tensor.cpu().clone() for name, tensor in model.state_dict().items()}


def beside_ddp(rank, batches, device):
    """Each rank's model after training with gradweld, and with DDP."""
    results = []
    for ours in (True, False):
        model = wrapped = network(rank, device)
        if ours:
            optimizer = gradweld.optim.SGD(model.parameters(), 0.1, 0.9, data_parallel=True)
            optimizer.attach(model)
            uneven = optimizer.join()
        else:
            wrapped = DistributedDataParallel(model)
            optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
            uneven = Join([wrapped], enable=len(set(batches)) > 1)
        with uneven if len(set(batches)) > 1 else contextlib.nullcontext():
            for step in range(batches[rank]):
                optimizer.zero_grad()
                loss_of(wrapped, rank, step).backward()
                optimizer.step()
        results.append(on_host(model))
    return results


@pytest.mark.parametrize(("batches", "truth"), [((4, 4), 0), ((5, 0, 3), 0), ((2, 6), 1)])
def test_attach_and_join_train_as_ddp_does(batches, truth, device):
    results = run_ranks(len(batches), beside_ddp, batches, device)
    for ours, _ in results:
        torch.testing.assert_close(ours, results[0][0], rtol=0, atol=0)
        if len(set(batches)) > 1:  # DDP's Join takes the statistics of the highest rank instead.
            ours = ours | {k: v for k, v in results[truth][1].items() if "running" in k}
        torch.testing.assert_close(ours, results[truth][1])


def uneven_epochs(rank, device):
    """Two optimizers, a scheduler, a scaler, and weights that are edited after each step."""
    model = network(rank, device)
    make = {"lr": 0.01, "max_grad_norm": 0.5, "data_parallel": True}
    first, second = (gradweld.optim.AdamW(model[i].parameters(), **make) for i in (1, 3))
    first.attach(model)
    schedule = torch.optim.lr_scheduler.LambdaLR(first, lambda n: 1 / (1 + n))
    scaler = torch.amp.GradScaler(device, growth_interval=2)
    for epoch in range(2):
        with first.join(schedule), second.join():
            for step in range(5 if rank == epoch else 2):
                model.zero_grad()
                scaler.scale(loss_of(model, rank, step) * (math.inf if step == 3 else 1)).backward()
                scaler.step(first)
                scaler.step(second)
                scaler.update()
                schedule.step()
                model[3].weight.data.clamp_(-0.2, 0.2)
    steps = second.state[model[3].bias]["step"].item()
    return (
        on_host(model),
        steps,
        schedule.last_epoch,
        first.param_groups[0]["lr"],
        scaler.get_scale(),
    )


@pytest.mark.parametrize("workers", [0, 2])
def test_ranks_that_ran_out_catch_up_for_the_next_epoch(workers, device, cluster):
    environment = cluster.add_workers(workers) if workers else {}
    results = run_ranks(2, uneven_epochs, device, environment=environment)
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert results[0][1:4] == (8, 10, pytest.approx(0.01 / 11))


def one_rank_never_steps(rank):
    model, average = network(0), nn.Embedding(5_000_000, 4)
    optimizer = gradweld.optim.SGD(model.parameters(), data_parallel=True)
    scaler = torch.amp.GradScaler("cpu", init_scale=16, growth_interval=1)
    for steps in (3 * rank, 1):
        with optimizer.join(average):
            for step in range(steps):
                optimizer.zero_grad()
                scaler.scale(loss_of(model, rank, step)).backward()
                scaler.step(optimizer)
                scaler.update()
                average.weight.data += 1
    return scaler.get_scale(), average.weight[-1].tolist()


def test_a_rank_with_no_batches_catches_up_with_the_scale_and_a_large_object():
    first, second = run_ranks(2, one_rank_never_steps)
    assert first == second
    assert first[0] == 256


def misuse(rank, what):
    model = network(0)
    optimizer = gradweld.optim.SGD(model.parameters(), data_parallel=True)
    optimizer.step()
    if rank == 0:
        optimizer.step()
    elif what == "attach":
        optimizer.attach(model)
    else:
        optimizer.join().__enter__()


@pytest.mark.parametrize("what", ["attach", "join"])
def test_a_call_on_one_rank_alone_is_an_error_on_all(what):
    for error in run_ranks(2, misuse, what, raises=True):
        assert isinstance(error, gradweld.InvalidArgumentError)
        assert f"{what}() on rank 1" in str(error)


def test_join_needs_data_parallel():
    with pytest.raises(ValueError, match="needs data_parallel"):
        gradweld.optim.SGD(network(0).parameters()).join()


def scaled(rank, fused, device):
    model = network(rank, device)
    optimizer = gradweld.optim.AdamW(model.parameters(), data_parallel=True, fused=fused)
    optimizer.attach(model)
    scaler, record = torch.amp.GradScaler(device, init_scale=64, growth_interval=2), []
    for step in range(6):
        optimizer.zero_grad()
        factor = math.inf if (step, rank) in ((0, 1), (3, 0)) else 1
        scaler.scale(loss_of(model, rank, step) * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        record.append((optimizer.last_step.skipped, scaler.get_scale()))
    return record


@pytest.mark.parametrize("fused", [None, True])
def test_skips_and_scales_are_equal_on_all_ranks(fused, device):
    expected = [(True, 32), (False, 32), (False, 64), (True, 32), (False, 32), (False, 64)]
    assert run_ranks(2, scaled, fused, device) == [expected] * 2


@pytest.mark.parametrize("clip", [clip_grad_norm_, clip_grad_value_])
def test_clipping_the_local_gradient_is_stopped(clip):
    model, other = network(0), network(1)
    optimizer = gradweld.optim.AdamW(model.parameters(), data_parallel=True)
    for each in (model, other):
        loss_of(each, 0, 0).backward()
    before = model[3].weight.grad.clone()
    with pytest.raises(gradweld.InvalidArgumentError, match="Pass max_grad_norm"):
        clip(model.parameters(), 1e-3)
    clip(model.parameters(), math.inf)
    assert torch.equal(model[3].weight.grad, before)
    clip(other.parameters(), 1e-3)
    model.loop = optimizer.loop = optimizer
    del optimizer, model.loop
    clip(model.parameters(), 1e-3)
    assert model[3].weight.grad.abs().max() <= 1e-3


def drift(rank, elements, way, device):
    weights = [torch.zeros(n, device=device, requires_grad=True) for n in [5] * 20 + [elements]]
    optimizer = gradweld.optim.SGD(weights, data_parallel=True)
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    for step in range(18):
        if rank == 1 and (step == 1 or (step > 1 and way == "data, every step")):
            (weights[-1].detach() if way == "tracked" else weights[-1].data)[elements // 3] += 1e-6
        try:
            optimizer.step()
        except gradweld.InvalidArgumentError as error:
            return step, str(error)


@pytest.mark.parametrize(
    ("elements", "way", "by_step"),
    [(1_000_000, "data", 1), (20_000_000, "tracked", 1), (20_000_000, "data, every step", 16)],
)
def test_one_element_that_drifts_is_caught(elements, way, by_step, device):
    for step, error in run_ranks(2, drift, elements, way, device):
        assert 1 <= step <= by_step
        assert "tensor 20 differ between rank 0 and rank 1" in error


def load_other_state(rank):
    model = network(0)
    optimizer = gradweld.optim.AdamW(model.parameters(), data_parallel=True)
    loss_of(model, rank, 0).backward()
    optimizer.step()
    state = optimizer.state_dict()
    state["state"][3]["exp_avg"][1, 1] += rank
    optimizer.load_state_dict(state)
    optimizer.step()


def test_ranks_that_load_different_state_are_caught():
    for error in run_ranks(2, load_other_state, raises=True):
        assert "loaded or edited differs between rank 0 and rank 1" in str(error)


def other_layouts(rank):
    weight = torch.zeros(3, 3).T if rank else torch.zeros(3, 3)
    optimizer = gradweld.optim.SGD([weight.requires_grad_()], 1.0, data_parallel=True)
    weight.grad = torch.arange(9.0).view(3, 3)
    optimizer.step()
    return weight.flatten().tolist()


def test_ranks_may_lay_a_weight_out_differently():
    assert run_ranks(2, other_layouts) == [[-i for i in range(9)]] * 2


def copy_and_train_on(rank):
    group, _ = dist.new_subgroups(2)
    model = network(rank)
    optimizer = gradweld.optim.AdamW(model.parameters(), data_parallel=group)
    optimizer.attach(model)
    results, file = [], io.BytesIO()
    loss_of(model, rank, 0).backward()
    optimizer.step()
    torch.save((model, optimizer), file)
    file.seek(0)
    pairs = [copy.deepcopy((model, optimizer)), torch.load(file, weights_only=False)]
    for each, its_optimizer in [*pairs, (model, optimizer)]:
        each.zero_grad()
        loss_of(each, rank, 1).backward()
        its_optimizer.step()
        results.append(on_host(each))
    return results


def test_copies_keep_their_process_group_and_their_model():
    results = run_ranks(4, copy_and_train_on)
    for rank, copies in enumerate(results):
        torch.testing.assert_close(copies, [results[rank // 2 * 2][2]] * 3, rtol=0, atol=0)


def save_last(rank):
    model = network(rank)
    optimizer = gradweld.optim.AdamW(model.parameters(), data_parallel=True)
    loss_of(model, rank, 0).backward()
    optimizer.step()
    early = optimizer.state_dict()["state"]
    if rank == 0:
        wait_until(lambda: optimizer.cluster_status()["jobs"][0]["ranks"] == 1)
        return early, optimizer.state_dict()["state"]


@pytest.mark.parametrize("workers", [0, 2])
def test_rank_zero_saves_after_the_others_have_left(workers, cluster):
    environment = cluster.add_workers(workers) if workers else {}
    early, late = run_ranks(3, save_last, environment=environment)[0]
    assert len(late) == 4
    torch.testing.assert_close(late, early, rtol=0, atol=0)
