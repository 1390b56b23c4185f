"""Workers' streams and pools, through `gradweld streams` and Prometheus, and GPU workers."""

import json
import urllib.request

import pytest
import torch
from torch import nn

import gradweld
from processes import run_program, run_ranks, wait_until
from twins import Twins


@pytest.fixture
def streams(cluster, monkeypatch):
    monkeypatch.setenv("GRADWELD_ADDRESS", cluster.address)

    def report(*flags):
        run = run_program("streams", "--json", *flags)
        assert run.returncode == 0, run.stderr
        return json.loads(run.stdout)["workers"][0]["streams"]

    return report


def small_job(count=50_000):
    """It is too small for more than one lane."""
    weight = torch.zeros(count, requires_grad=True)
    weight.grad = torch.ones(count)
    optimizer = gradweld.optim.AdamW([weight], lr=1.0, weight_decay=0)
    optimizer.step()
    return optimizer


def column(report, field):
    return [int(stream["pools"][0][field]) for stream in report["streams"]]


def stream_of(report, operation):
    return next((a["stream"] for a in report["assignments"] if a["operation"] == operation), None)


@pytest.mark.parametrize(
    ("policy", "expected"),
    [("round_robin", [0, 1, 2, 0]), ("Least-Load", [0, 1, 2, 1]), ("most_free", [2, 2, 2, 2])],
)
def test_policies(cluster, streams, policy, expected):
    flags = "--streams", 3, "--pool-size", "8MiB,8MiB,64MiB", "--stream-policy", policy
    cluster.add_workers(1, *flags)
    _jobs = [small_job(count) for count in (60_000, 10_000, 30_000, 5_000)]
    report = streams()
    assert [stream_of(report, f"{job}/0") for job in (1, 2, 3, 4)] == expected
    loads, free = column(report, "allocated_bytes"), column(report, "free_bytes")
    assert report["least_loaded"] == loads.index(min(loads))
    assert report["most_free"] == free.index(max(free))
    assert column(report, "size_bytes") == [8 << 20, 8 << 20, 64 << 20]


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_balancing_moves_running_jobs(cluster, streams, transport, monkeypatch):
    monkeypatch.setenv("GRADWELD_TRANSPORT", transport)
    cluster.add_workers(1, "--streams", 2)
    assert streams()["balanced"]
    jobs = [small_job() for _ in range(4)]
    for job in (1, 2, 3, 4):
        streams("--pin", f"{job}/0=0")
    assert streams("--rebalance")["moved"] < 5
    assert stream_of(streams(), "1/0") == 0
    assert not streams()["balanced"]
    assert streams("--tolerance", 1)["balanced"]

    assert streams("--clear")["assignments"] == []
    for job in jobs:
        job.step()
    report = streams("--rebalance")
    assert report["balanced"]
    assert streams("--rebalance")["moved"] == 0
    for job in jobs:
        job.step()
        assert job.param_groups[0]["params"][0][-1].item() == pytest.approx(-3)
    runs = zip(streams()["streams"], report["streams"], strict=True)
    assert [int(after["runs"]) - int(before["runs"]) for after, before in runs] == [2, 2]


def moved_about(rank):
    twins = Twins("AdamW", max_grad_norm=1.0, data_parallel=True)
    for step in range(9):
        if rank == 0:
            assert run_program("streams", "--pin", f"1/0={step % 3}").returncode == 0
        twins.train(2)
    twins.check()


def test_a_lane_moves_with_all_of_its_ranks(cluster):
    run_ranks(3, moved_about, environment=cluster.add_workers(1, "--streams", 3))


def test_looking_up_and_unassigning(cluster, streams):
    cluster.add_workers(1, "--streams", 2)
    job = small_job()
    (found,) = streams("--pin", "1/0=1", "--find", "1/0")["assignments"]
    assert (found["stream"], found["pinned"]) == (1, True)
    assert int(found["bytes"]) > 8 * 50_000
    assert streams("--unassign", "1/0", "--find", "1/0")["assignments"] == []
    job.step()
    assert stream_of(streams(), "1/0") == 0
    text = run_program("streams").stdout
    assert all(word in text for word in ("FRAGMENTATION", "total", "1/0", "not balanced"))
    for flags, message in [
        (["--pin", "1/0=2"], "no stream 2: the streams are 0 to 1"),
        (["--pin", "1/0"], "OPERATION=STREAM"),
        (["--find", "7/7"], "no operation '7/7'"),
        (["--worker", 99], "no worker 99"),
        (["--tolerance", -1], "tolerance"),
    ]:
        run = run_program("streams", *flags)
        assert run.returncode != 0
        assert message in run.stderr


def metrics_of(worker):
    with urllib.request.urlopen(worker.metrics) as reply:
        lines = reply.read().decode().splitlines()
    pairs = (line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
    return {name: float(value) for name, value in pairs}


def test_steady_steps_allocate_nothing_and_a_finished_job_leaves_nothing(cluster, streams, device):
    cluster.add_workers(1, "--streams", 2, "--device", device)
    twins = Twins("AdamW", device=device, max_grad_norm=1.0)
    twins.train()
    before = streams()["total"]["pools"]
    twins.train(5)
    assert streams()["total"]["pools"] == before
    memory, metrics = before[0]["memory"], metrics_of(cluster.workers[0])
    total = metrics[f'gradweld_streams_allocated_bytes{{memory="{memory}"}}']
    each = (f'gradweld_stream_allocated_bytes{{memory="{memory}",stream="{s}"}}' for s in (0, 1))
    assert total == int(before[0]["allocated_bytes"]) == sum(metrics[name] for name in each)
    twins.ours.close()
    wait_until(lambda: column(streams(), "cached_bytes") == [0, 0] and not streams()["assignments"])
    assert column(streams(), "allocated_bytes") == [0, 0]


def test_a_pool_outgrows_its_size_up_to_the_budget(cluster, streams):
    cluster.add_workers(1, "--streams", 4, "--memory", "16MiB", "--pool-size", "64KiB")
    first, weight = small_job(1_700_000), nn.Parameter(torch.zeros(1_000_000))
    weight.grad = torch.ones_like(weight)
    second = gradweld.optim.AdamW([weight], lr=1.0)
    with pytest.raises(gradweld.OutOfMemoryError, match=r"needs \d+ bytes.* have \d+ bytes"):
        second.step()
    first.step()
    first.close()
    wait_until(lambda: len(cluster.status()["jobs"]) == 1)
    second.step()
    assert weight[-1].item() == pytest.approx(-1)


def on_gpu_workers(rank, device):
    shapes = [(5_000_011,), *[(33,)] * 300]
    weights = [nn.Parameter(torch.zeros(shape, device=device)) for shape in shapes]
    optimizer = gradweld.optim.SGD(weights, lr=1.0, max_grad_norm=1e9, data_parallel=True)
    for step in range(6):
        for weight in weights:
            ramp = torch.arange(len(weight), device=device) % 251
            weight.grad = (ramp + step + 2 * rank).float()
        optimizer.step()
    for weight in weights:
        assert torch.equal(weight, -6.0 * (torch.arange(len(weight), device=device) % 251) - 21)
    traffic = optimizer.cluster_status()["workers"][0]["stats"]["traffic"]
    return max(traffic, key=lambda each: int(each["received_bytes"]))["transport"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("trainer", "transport", "expected"),
    [("cuda", "auto", "cuda_ipc"), ("cuda", "tcp", "tcp"), ("cpu", "auto", "shared_memory")],
)
def test_a_gpu_worker(cluster, trainer, transport, expected):
    environment = cluster.add_workers(1, "--device", "cuda:0", "--streams", 2)
    environment = environment | {"GRADWELD_TRANSPORT": transport}
    assert run_ranks(2, on_gpu_workers, trainer, environment=environment) == [expected] * 2


def reduce_on_a_gpu(rank, device):
    torch.zeros(1, device=device)
    cases = [(torch.bfloat16, "avg"), (torch.float32, "sum"), (torch.float64, "product")]
    cases += [
        (torch.float16, "min"),
        (torch.int8, "avg"),
        (torch.int64, "bxor"),
        (torch.bool, "sum"),
    ]
    results = []
    with gradweld.connect() as client:
        for dtype, op in cases:
            generator = torch.Generator().manual_seed(rank)
            sizes = [5_000_003, *[37] * 30]
            noise = [(torch.randn(n, generator=generator) * 9).round() for n in sizes]
            tensors = [each.to(dtype).to(device) for each in noise]
            client.all_reduce(tensors, op).result()
            results.append(torch.cat(tensors).cpu())
        results.append(
            client.all_gather(torch.full((300_000,), rank, device=device)).result().cpu()
        )
        traffic = client.status()["workers"][0]["stats"]["traffic"]
    return results, max(traffic, key=lambda each: int(each["received_bytes"]))["transport"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("trainer", "transport", "expected"),
    [("cuda", "auto", "cuda_ipc"), ("cuda", "tcp", "tcp"), ("cpu", "auto", "shared_memory")],
)
def test_a_gpu_worker_reduces_as_the_cpu_does(cluster, trainer, transport, expected):
    reference, _ = run_ranks(3, reduce_on_a_gpu, "cpu")[0]
    environment = cluster.add_workers(1, "--device", "cuda:0", "--streams", 2)
    environment = environment | {"GRADWELD_TRANSPORT": transport}
    for results, used in run_ranks(3, reduce_on_a_gpu, trainer, environment=environment):
        torch.testing.assert_close(results, reference, rtol=0, atol=0)
        assert used == expected


def after_a_cuda_error(rank):
    twins = Twins("AdamW", device="cuda", offload=True)
    twins.train()
    torch.ones(1, device="cuda")[torch.tensor([5], device="cuda")]
    with pytest.raises(RuntimeError, match="CUDA"):
        twins.ours.step()


@pytest.mark.gpu
def test_a_cuda_error_is_an_error_and_not_a_wait():
    run_ranks(1, after_a_cuda_error)
