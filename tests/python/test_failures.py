"""Bad input and dying processes each give an error that names the cause."""

import gc
import os
import re
import signal
import socket
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch

import gradweld
from processes import run_ranks, wait_until


def make(size=1000, **options):
    weight = torch.zeros(size, requires_grad=True)
    weight.grad = torch.ones(size)
    return gradweld.optim.AdamW([weight], **options), weight


def assert_all(errors, kind, pattern):
    for error in errors:
        assert isinstance(error, kind), error
        assert re.search(pattern, str(error)), error


def test_a_wrong_token(cluster, monkeypatch):
    monkeypatch.setenv("GRADWELD_ADDRESS", cluster.address)
    monkeypatch.setenv("GRADWELD_TOKEN", "guess")
    with pytest.raises(gradweld.AuthenticationError, match="refused the token from GRADWELD_TOKEN"):
        make()


def spoil_one_token(rank):
    if rank == 1:
        os.environ["GRADWELD_TOKEN"] = "guess"
    make(data_parallel=True)


def test_one_ranks_wrong_token_is_every_ranks_error(cluster):
    errors = run_ranks(2, spoil_one_token, environment=cluster.add_workers(1), raises=True)
    assert_all(errors, gradweld.AuthenticationError, "refused the token")
    assert "rank 1" in str(errors[0])


def test_an_unreachable_address(monkeypatch):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        monkeypatch.setenv("GRADWELD_TOKEN", "token")
        with pytest.raises(gradweld.UnavailableError, match=f"cannot reach .* {address}"):
            gradweld.connect(address)


@pytest.mark.parametrize(
    ("name", "value"),
    [("ADDRESS", "host"), ("TRANSPORT", "rdma"), ("TIMEOUT", "soon"), ("INTERFACE", "nil0")],
)
def test_a_bad_setting_is_named(name, value, monkeypatch):
    monkeypatch.setenv(f"GRADWELD_{name}", value)
    with pytest.raises(gradweld.InvalidArgumentError, match=f"GRADWELD_{name}: .*'{value}'"):
        make()


def build_different_models(rank):
    make(1000 + (rank == 2), data_parallel=True)


def test_ranks_whose_models_differ():
    errors = run_ranks(3, build_different_models, raises=True)
    pattern = r"models differ.*float32\[1000\] but rank 2 sent float32\[1001\]"
    assert_all(errors, gradweld.InvalidArgumentError, pattern)


def step_with_different(rank, name, values):
    make(data_parallel=True, **{name: values[rank]})[0].step()


@pytest.mark.parametrize(
    ("name", "values"),
    [("eps", (0.1, 0.2)), ("amsgrad", (False, True)), ("max_grad_norm", (None, 1.0))],
)
def test_ranks_whose_settings_differ(name, values):
    errors = run_ranks(2, step_with_different, name, values, raises=True)
    assert_all(errors, gradweld.InvalidArgumentError, f"{name}.* on rank . but .* on rank")


def disagree_then_agree(rank):
    optimizer, weight = make(data_parallel=True, lr=1.0 + rank)
    with pytest.raises(gradweld.Error, match="lr of parameter group 0 is 1 on rank 0 but 2 on"):
        optimizer.step()
    untouched = not weight.any()
    optimizer.param_groups[0]["lr"] = 1.0
    optimizer.step()
    return untouched, weight[0].item(), optimizer.state[weight]["step"].item()


def test_a_refused_step_loses_nothing():
    assert run_ranks(2, disagree_then_agree) == [(True, pytest.approx(-1), 1)] * 2


def test_a_job_larger_than_the_workers_memory(cluster, monkeypatch):
    cluster.add_workers(2, "--memory", "1MiB")
    monkeypatch.setenv("GRADWELD_ADDRESS", cluster.address)
    optimizer, weight = make(1 << 20)
    with pytest.raises(gradweld.OutOfMemoryError, match=r"8388608 bytes .* 1966080 bytes .* free"):
        optimizer.step()
    assert not weight.any()
    assert [w["stats"]["state_bytes"] for w in cluster.status()["workers"]] == ["0", "0"]


def step_until_struck(rank, victim, number):
    """Rank 1 sends the signal, to itself if the victim is None, as the steps follow each other."""
    optimizer, _ = make(4_000_000, max_grad_norm=1.0, data_parallel=True)
    optimizer.step()
    if rank == 1:
        threading.Timer(0.2, os.kill, (victim or os.getpid(), number)).start()
    while True:
        optimizer.step()


def assert_nothing_is_held(cluster):
    for worker in cluster.workers:
        maps = Path(f"/proc/{worker.pid}/maps")
        wait_until(lambda maps=maps: "gradweld-link" not in maps.read_text())
    wait_until(lambda: not cluster.status()["jobs"])
    for worker in cluster.status()["workers"]:
        assert (worker["stats"]["state_bytes"], worker["stats"]["links"]) == ("0", 0)


@pytest.mark.parametrize("transport", ["auto", "tcp"])
@pytest.mark.parametrize("daemons", [False, True])
def test_a_trainer_killed_in_mid_step(daemons, transport, cluster):
    environment = (cluster.add_workers(2) if daemons else {}) | {"GRADWELD_TRANSPORT": transport}
    results = run_ranks(
        3, step_until_struck, None, signal.SIGKILL, environment=environment, raises=True
    )
    assert_all(results[::2], gradweld.UnavailableError, "rank 1 .*killed")
    assert_nothing_is_held(cluster)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP])
def test_a_worker_lost_in_mid_step(number, cluster):
    environment = cluster.add_workers(2)
    with cluster.workers.pop() as victim:
        errors = run_ranks(
            2, step_until_struck, victim.pid, number, environment=environment, raises=True
        )
    assert_all(errors, gradweld.UnavailableError, f"the worker at {victim.address}")
    assert_nothing_is_held(cluster)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_coordinator_lost_in_mid_step(number, cluster):
    environment = cluster.add_workers(1)
    victim = cluster.coordinator.pid
    errors = run_ranks(2, step_until_struck, victim, number, environment=environment, raises=True)
    assert_all(errors, gradweld.UnavailableError, f"lost the coordinator at {cluster.address}")


def step_without_rank_one(rank, how):
    optimizer, _ = make(data_parallel=True)
    if rank == 0:
        if how == "interrupt":
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        optimizer.step()
    elif how != "leave":
        wait_until(lambda: optimizer.cluster_status()["jobs"] == [])


def test_a_rank_that_leaves_early_is_named():
    error = run_ranks(2, step_without_rank_one, "leave", raises=True)[0]
    assert_all([error], gradweld.UnavailableError, "rank 1 has exited")


def test_a_rank_that_never_arrives_is_named_at_the_timeout(cluster):
    environment = cluster.add_workers(1) | {"GRADWELD_TIMEOUT": "3s"}
    error = run_ranks(2, step_without_rank_one, "stall", environment=environment, raises=True)[0]
    assert_all([error], gradweld.DeadlineError, "for rank 1 to reach its optimizer step")


def test_ctrl_c_ends_a_step_that_waits_for_another_rank(cluster):
    environment = cluster.add_workers(1)
    error = run_ranks(2, step_without_rank_one, "interrupt", environment=environment, raises=True)[
        0
    ]
    assert isinstance(error, KeyboardInterrupt)


@pytest.mark.parametrize("daemons", [False, True])
def test_optimizers_that_are_dropped_leave_nothing_behind(daemons, cluster, monkeypatch):
    def resources():
        gc.collect()
        return process.num_fds(), process.num_threads(), process.memory_info().rss >> 20

    if daemons:
        monkeypatch.setenv("GRADWELD_ADDRESS", cluster.add_workers(1)["GRADWELD_ADDRESS"])
    process = psutil.Process()
    make(5_000_000)[0].step()
    before = resources()
    for _ in range(30):
        make(5_000_000)[0].step()
    wait_until(
        lambda: all(
            now <= was + slack
            for now, was, slack in zip(resources(), before, (4, 4, 150), strict=True)
        )
    )
    assert "gradweld-link" not in Path("/proc/self/maps").read_text()
    assert_nothing_is_held(cluster)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_forked_child_neither_uses_nor_harms_the_job():
    optimizer, weight = make(lr=1.0)
    child = os.fork()
    if child == 0:
        try:
            optimizer.step()
        except gradweld.Error:
            del optimizer
            gc.collect()
            os._exit(0)
        os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    optimizer.step()
    assert weight[0].item() == pytest.approx(-1)


def change_one_rank(rank, change):
    optimizer, weight = make(data_parallel=True, lr=1.0, weight_decay=0.0)
    optimizer.step()
    if rank == 1 and change == "weights":
        weight.data.fill_(5)
    if rank == 1 and change == "max_grad_norm":
        optimizer.max_grad_norm = 1.0
    with pytest.raises(gradweld.InvalidArgumentError, match=change):
        optimizer.step()
    weight.data.fill_(5)
    optimizer.max_grad_norm = 100.0
    optimizer.step()
    return weight[0].item(), optimizer.state[weight]["step"].item()


@pytest.mark.parametrize("change", ["weights", "max_grad_norm"])
def test_a_later_change_on_one_rank_is_refused_and_loses_nothing(change):
    assert run_ranks(2, change_one_rank, change) == [(pytest.approx(4), 2)] * 2


def die_before_joining(rank):
    torch.distributed.barrier()
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    make(data_parallel=True)


def test_a_rank_that_dies_before_it_joins():
    errors = run_ranks(3, die_before_joining, raises=True)
    assert_all(errors[::2], gradweld.UnavailableError, "rank 1 exited or was killed")


def join_late_and_save_late(rank):
    time.sleep(1.5 * rank)
    optimizer, weight = make(100_000, data_parallel=True)
    optimizer.step()
    torch.distributed.barrier()
    if rank == 0:
        wait_until(lambda: optimizer.cluster_status()["jobs"][0]["ranks"] == 1)
        time.sleep(1)
        return optimizer.state[weight]["exp_avg"].unique().item()


def test_a_forked_rank_may_come_late_and_serves_its_shard_after_it_returns():
    assert run_ranks(2, join_late_and_save_late)[0] == pytest.approx(0.1)


def test_workers_that_share_a_host_do_not_each_count_all_of_its_memory(cluster, monkeypatch):
    monkeypatch.setenv("GRADWELD_ADDRESS", cluster.add_workers(3)["GRADWELD_ADDRESS"])
    untouched = [torch.empty(psutil.virtual_memory().total // 64) for _ in range(10)]
    optimizer = gradweld.optim.AdamW([weight.requires_grad_() for weight in untouched])
    with pytest.raises(gradweld.OutOfMemoryError, match=r"needs \d+ bytes .* \d+ bytes .* free"):
        optimizer.step()
