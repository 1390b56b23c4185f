"""Whole programs: their imports, forks, interrupts and exits."""

import contextlib
import itertools
import os
import signal
import subprocess
import sys
import threading

import pytest
import torch

import gradweld
from processes import run_ranks, wait_until

TRAIN = """
import torch, gradweld
weight = torch.ones(100_000, requires_grad=True)
weight.grad = torch.ones_like(weight)
optimizer = gradweld.optim.SGD([weight], lr=1.0, max_grad_norm=1e9)
optimizer.step()
print(optimizer.state_dict()["state"], weight.sum().item())
"""
IMPORTS = {
    "torch": "import torch, torch._dynamo",
    "gradweld": "import gradweld",
    "grpc": "import grpc; grpc.server(None); grpc.protos_and_services('note.proto')",
}


def run_python(program, folder, environment=None):
    run = subprocess.run(
        [sys.executable, "-c", program],
        cwd=folder,
        env=os.environ | (environment or {}),
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (run.returncode, run.stdout) == (0, "{} 0.0\n"), run.stderr
    assert "Traceback" not in run.stderr


@pytest.mark.parametrize("order", list(itertools.permutations(IMPORTS))[1:], ids="-".join)
def test_any_order_of_imports(order, tmp_path):
    (tmp_path / "note.proto").write_text('syntax = "proto3"; message Note { int32 size = 1; }')
    run_python("\n".join([*map(IMPORTS.get, order), TRAIN]), tmp_path)


def test_exit_without_closing_frees_the_job(cluster, tmp_path):
    run_python(TRAIN, tmp_path, cluster.add_workers(1))
    wait_until(lambda: not cluster.status()["jobs"])
    assert int(cluster.status()["counters"]["jobs_failed"]) == 0


def train_from_forked_loaders(rank):
    weight = torch.zeros((), requires_grad=True)
    optimizer = gradweld.optim.SGD([weight], lr=1.0, data_parallel=True)
    data = torch.arange(8.0) + rank
    for _ in range(3):
        for batch in torch.utils.data.DataLoader(
            data, num_workers=2, multiprocessing_context="fork"
        ):
            weight.grad = batch.sum()
            optimizer.step()
    return weight.item()


@pytest.mark.parametrize("workers", [0, 1])
def test_forked_data_loaders_come_and_go(workers, cluster):
    environment = cluster.add_workers(workers) if workers else {}
    assert run_ranks(2, train_from_forked_loaders, environment=environment) == [-3 * 32] * 2


def interrupt_steps(rank):
    weights = [torch.zeros(4_000_000), torch.zeros(10)[::2]]
    for weight in weights:
        weight.requires_grad_().grad = torch.ones_like(weight)
    optimizer = gradweld.optim.Adam(weights, lr=1.0, betas=(0.0, 0.0), eps=0.0, max_grad_norm=1e9)
    for turn in range(30):
        try:
            threading.Timer(0.002 * turn, signal.raise_signal, [signal.SIGINT]).start()
            while True:
                optimizer.step()
                if turn % 3 == 0:
                    optimizer.load_state_dict(optimizer.state_dict())
        except KeyboardInterrupt:
            pass
    optimizer.step()
    steps = {-optimizer.state[weight]["step"].item() for weight in weights}
    return steps, set(torch.cat(weights).unique().tolist())


@pytest.mark.parametrize("workers", [0, 1])
def test_ctrl_c_leaves_whole_steps_and_a_usable_optimizer(workers, cluster):
    environment = cluster.add_workers(workers) if workers else {}
    ((steps, values),) = run_ranks(1, interrupt_steps, environment=environment)
    assert len(steps) == 1
    assert values == steps


@pytest.mark.parametrize("change", ["read", "cast"])
def test_an_interrupt_at_any_line_before_a_step_loses_no_state(change):
    def interrupt(frame, event, _):
        if "gradweld/_s" not in frame.f_code.co_filename:
            return None
        if event == "line" and next(lines) == target:
            raise KeyboardInterrupt
        return interrupt

    weight = torch.zeros(3, requires_grad=True)
    optimizer = gradweld.optim.Adam([weight], lr=1.0, betas=(0.0, 0.0), eps=0.0)
    for target in itertools.count():
        weight.grad = None
        if change == "cast":
            weight.data = weight.data.to((torch.float32, torch.float64)[target % 2])
        optimizer.state[weight].get("step")
        weight.grad, lines = torch.ones_like(weight), itertools.count()
        sys.settrace(interrupt)
        try:
            optimizer.step()
            break
        except KeyboardInterrupt:
            optimizer.step()
        finally:
            sys.settrace(None)
        assert optimizer.state_dict()["state"][0]["step"] == -weight[0]
    assert target > 50


def interrupt_one_rank(rank):
    model = torch.nn.BatchNorm1d(4)
    optimizer = gradweld.optim.SGD(model.parameters(), lr=1.0, data_parallel=True)
    optimizer.attach(model)
    model.bias.grad = torch.ones_like(model.bias)
    optimizer.step()
    model.running_mean += 1 + rank
    if rank == 1:
        sys.setprofile(lambda frame, *_: frame.f_code.co_name == "_warn_of_skips" and 1 / 0)
    with contextlib.suppress(ZeroDivisionError):
        optimizer.step()
    return model.running_mean[0].item()


def test_a_rank_that_raises_as_its_step_ends_still_shares_the_buffers():
    assert run_ranks(2, interrupt_one_rank) == [1, 1]
