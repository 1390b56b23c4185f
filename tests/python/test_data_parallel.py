"""Several ranks, against torch.optim in one process."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

import gradweld
from processes import run_ranks

STEPS = 5


class Model(nn.Module):
    def __init__(self, seed, dtype=torch.float32):
        super().__init__()
        torch.manual_seed(seed)
        self.body = nn.Sequential(nn.Linear(40, 700), nn.Tanh(), nn.Linear(700, 300))
        self.sometimes, self.never = nn.Linear(300, 300), nn.Linear(3, 3)
        self.frozen = nn.Parameter(torch.randn(300), requires_grad=False)
        self.to(dtype)

    def loss(self, rank, step):
        x = torch.randn(8, 40, generator=torch.Generator().manual_seed(100 * rank + step))
        y = self.body(x.to(self.frozen)) * self.frozen
        # In the first step no rank uses this layer, and later only some do.
        return (self.sometimes(y) if step > 0 and (rank + step) % 2 else y).square().mean()

    def groups(self):
        return [
            {"params": [p for p in self.parameters() if p.ndim > 1], "weight_decay": 0.1},
            {"params": [p for p in self.parameters() if p.ndim <= 1], "lr": 0.02},
        ]


OPTIONS = {
    "AdamW": {"lr": 0.01, "eps": 1e-4},
    "SGD": {"lr": 0.1, "momentum": 0.9, "dampening": 0.3},
}


def train(rank, name="AdamW", limit=0.5, device="cpu", dtype=torch.float32):
    model = Model(seed=rank, dtype=dtype).to(device)
    make = getattr(gradweld.optim, name)
    optimizer = make(model.groups(), max_grad_norm=limit, data_parallel=True, **OPTIONS[name])
    norms = []
    for step in range(STEPS):
        optimizer.zero_grad()
        model.loss(rank, step).backward()
        optimizer.step()
        norms.append(optimizer.last_step.grad_norm)
    stats = [worker["stats"] for worker in optimizer.cluster_status()["workers"]]
    state = optimizer.state_dict()["state"]
    return {"weights": model.cpu().state_dict(), "state": state, "norms": norms, "stats": stats}


def train_alone(world_size, name="AdamW", limit=0.5):
    model = Model(seed=0)
    optimizer = getattr(torch.optim, name)(model.groups(), **OPTIONS[name])
    norms = []
    for step in range(STEPS):
        optimizer.zero_grad()
        (sum(model.loss(rank, step) for rank in range(world_size)) / world_size).backward()
        norms.append(limit and nn.utils.clip_grad_norm_(model.parameters(), limit).item())
        optimizer.step()
    return {"weights": model.state_dict(), "state": optimizer.state_dict()["state"], "norms": norms}


def assert_same(result, expected, tolerance=0.0):
    for key in ("weights", "state", "norms"):
        torch.testing.assert_close(result[key], expected[key], rtol=tolerance, atol=tolerance)


def transports_of(result):
    traffic = [entry for stats in result["stats"] for entry in stats["traffic"]]
    return {entry["transport"] for entry in traffic if int(entry["received_bytes"]) > 0}


@pytest.mark.parametrize("world_size", [1, 2, 3, 4])
def test_training_equals_torch_with_the_same_bits_in_every_deployment(world_size, cluster):
    embedded = run_ranks(world_size, train)
    assert_same(embedded[0], train_alone(world_size), tolerance=2e-5)
    results = [*embedded, *run_ranks(world_size, train, environment={"GRADWELD_THREADS": "3"})]
    results += run_ranks(world_size, train, environment={"GRADWELD_TRANSPORT": "tcp"})
    assert transports_of(results[-1]) == {"in_process"} | ({"tcp"} if world_size > 1 else set())

    for workers, transport in ((1, "auto"), (2, "tcp"), (3, "auto")):
        environment = cluster.add_workers(1) | {"GRADWELD_TRANSPORT": transport}
        results += run_ranks(world_size, train, environment=environment)
        assert transport.replace("auto", "shared_memory") in transports_of(results[-1])
        held = [int(stats["state_bytes"]) for stats in results[-1]["stats"]]
        trained = sum(p.numel() for p in Model(0).parameters() if p.requires_grad)
        assert held == pytest.approx([12 * trained / workers] * workers, rel=0.1)
    for result in results:
        assert_same(result, embedded[0])


@pytest.mark.parametrize(("name", "limit"), [("AdamW", None), ("SGD", None), ("SGD", 0.5)])
def test_other_rules_and_unclipped_steps(name, limit, device):
    results = run_ranks(3, train, name, limit, device)
    assert_same(results[0], train_alone(3, name, limit), tolerance=2e-5)
    assert_same(results[2], results[0])


@pytest.mark.gpu
@pytest.mark.parametrize("worker_device", ["cpu", "cuda:0"])
def test_gpu_ranks_train_through_daemons(worker_device, cluster):
    environment = cluster.add_workers(2, "--device", worker_device)
    results = run_ranks(2, train, "AdamW", 0.5, "cuda", environment=environment)
    assert_same(results[1], train_alone(2), tolerance=2e-5)


def train_on_fixed_gradients(rank, dtype, device):
    weight = torch.linspace(-1, 1, 150_001).to(device, dtype).requires_grad_()
    optimizer = gradweld.optim.AdamW([weight], max_grad_norm=1.0, data_parallel=True)
    for step in range(STEPS):
        weight.grad = fixed_gradient(rank, step, dtype).to(device)
        optimizer.step()
    return weight.detach().cpu(), optimizer.state_dict()["state"][0]["master"]


def fixed_gradient(rank, step, dtype):
    # Two of these overflow float16 when they are added.
    noise = torch.rand(150_001, generator=torch.Generator().manual_seed(10 * rank + step))
    return (30_000 * (1 + noise)).to(dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_sixteen_bit_weights_learn_as_a_float32_copy(dtype, device):
    copy = torch.linspace(-1, 1, 150_001).to(dtype).float()
    reference = torch.optim.AdamW([copy])
    for step in range(STEPS):
        copy.grad = sum(fixed_gradient(rank, step, dtype).float() for rank in range(3)) / 3
        nn.utils.clip_grad_norm_([copy], 1.0)
        reference.step()
    for weight, master in run_ranks(3, train_on_fixed_gradients, dtype, device):
        torch.testing.assert_close(master, copy, rtol=1e-5, atol=1e-6)
        assert torch.equal(weight, master.to(dtype))


def overflow_on_one_rank(rank):
    weight = torch.zeros(2, requires_grad=True)
    optimizer = gradweld.optim.SGD([weight], lr=1.0, data_parallel=True)
    scaler = torch.amp.GradScaler("cpu")
    skips = []
    for factor in (float("inf") if rank == 1 else 1.0, 1.0 + 2 * rank):
        optimizer.zero_grad()
        scaler.scale(weight.sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        skips.append(optimizer.last_step.skipped)
    return skips, weight.tolist()


def test_an_overflow_on_one_rank_skips_the_step_on_all():
    assert run_ranks(2, overflow_on_one_rank) == [([True, False], [-2, -2])] * 2


def train_in_pairs(rank):
    pairs = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    weight = torch.full((1,), 10.0 * rank, requires_grad=True)
    optimizer = gradweld.optim.SGD([weight], lr=1.0, data_parallel=pairs[rank % 2])
    weight.grad = torch.full((1,), float(rank))
    optimizer.step()
    return weight.item()


def test_process_groups_train_apart():
    assert run_ranks(4, train_in_pairs) == [-1, 8, -1, 8]


def resume(rank, saved):
    model = Model(seed=rank)
    model.load_state_dict(saved["weights"])
    optimizer = gradweld.optim.AdamW(model.groups(), data_parallel=True, **OPTIONS["AdamW"])
    optimizer.load_state_dict(optimizer.state_dict() | {"state": saved["state"]})
    optimizer.step()
    return optimizer.state_dict()["state"]


def test_state_loads_on_another_number_of_ranks():
    saved = run_ranks(2, train)[0]
    torch.testing.assert_close(run_ranks(3, resume, saved)[1], saved["state"], rtol=0, atol=0)


SAVE_AFTER_THE_OTHERS_EXIT = """
import os, time, torch, gradweld
rank = int(os.environ["RANK"])
weight = torch.zeros(100_000, requires_grad=True)
optimizer = gradweld.optim.SGD([weight], momentum=0.9, data_parallel=True)
weight.grad = torch.full_like(weight, rank)
optimizer.step()
if rank == 1:
    while optimizer.cluster_status()["jobs"][0]["ranks"] > 1:
        time.sleep(0.05)
    time.sleep(2)
    print(optimizer.state_dict()["state"][0]["momentum_buffer"].unique().item())
"""


def test_under_torchrun_a_rank_that_exits_serves_its_shards_until_the_last_has_saved(tmp_path):
    (tmp_path / "script.py").write_text(SAVE_AFTER_THE_OTHERS_EXIT)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    run = subprocess.run(
        [*torchrun, *loopback, tmp_path / "script.py"], capture_output=True, text=True
    )
    assert (run.returncode, run.stdout) == (0, "1.0\n"), run.stderr
    assert "2 workers over shared memory (same host)" in run.stderr
