"""The gradweld program."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

import grpc
import psutil
import pytest
import torch
from grpc_health.v1 import health_pb2 as health
from grpc_reflection.v1alpha import reflection_pb2 as reflection

import gradweld
from processes import PROGRAM, Daemon, run_program, wait_until


def open_channel(daemon):
    return grpc.insecure_channel(daemon.address, [("grpc.enable_http_proxy", 0)])


def health_of(daemon):
    with open_channel(daemon) as channel:
        reply = channel.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=10)
    return health.HealthCheckResponse.ServingStatus.Name(
        health.HealthCheckResponse.FromString(reply).status
    )


def services_of(daemon, token):
    request = reflection.ServerReflectionRequest(list_services="").SerializeToString()
    with open_channel(daemon) as channel:
        call = channel.stream_stream(
            "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
        )
        reply = next(call(iter([request]), metadata=[("authorization", f"Bearer {token}")]))
    listing = reflection.ServerReflectionResponse.FromString(reply).list_services_response
    return {service.name for service in listing.service}


def metrics_of(daemon):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    lines = opener.open(daemon.metrics, timeout=10).read().decode().splitlines()
    return {n: float(v) for n, v in (line.split() for line in lines if not line.startswith("#"))}


def default_token():
    return Path(os.environ["XDG_CONFIG_HOME"], "gradweld/token").read_text().strip()


def test_health_is_open_and_everything_else_needs_the_token(cluster):
    cluster.add_workers(1)
    for daemon, service in ((cluster.coordinator, "Coordinator"), (cluster.workers[0], "Worker")):
        assert health_of(daemon) == "SERVING"
        assert f"gradweld.v1.{service}" in services_of(daemon, default_token())
        with pytest.raises(grpc.RpcError):
            services_of(daemon, "guess")
        with open_channel(daemon) as channel, pytest.raises(grpc.RpcError) as refusal:
            channel.unary_unary(f"/gradweld.v1.{service}/GetStatus")(b"")
        assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED


def test_metrics_and_status_account_for_a_job(cluster, monkeypatch):
    cluster.add_workers(2)
    monkeypatch.setenv("GRADWELD_ADDRESS", cluster.address)
    weight = torch.zeros(1 << 20, requires_grad=True)
    weight.grad = torch.ones_like(weight)
    optimizer = gradweld.optim.AdamW([weight])
    for _ in range(3):
        optimizer.step()
    for metrics in map(metrics_of, cluster.workers):
        assert metrics["gradweld_worker_updated_elements_total"] == 3 << 19
        assert metrics['gradweld_worker_sent_bytes_total{transport="shared_memory"}'] == 12 << 19
        assert metrics["gradweld_worker_state_bytes"] == pytest.approx(8 << 19, rel=0.01)
    wait_until(lambda: metrics_of(cluster.coordinator)['gradweld_job_steps_total{job_id="1"}'] == 3)
    assert re.search(r"running +1/1 +2 +1048576 +8.0 MiB +3 +0\n", run_program("status").stdout)
    optimizer.found_inf = torch.ones(())
    with pytest.warns(gradweld.SkippedStepWarning):
        optimizer.step()
    skipped = 'gradweld_job_skipped_steps_total{job_id="1"}'
    wait_until(lambda: metrics_of(cluster.coordinator)[skipped] == 1)
    optimizer.close()
    assert metrics_of(cluster.coordinator)["gradweld_jobs_finished_total"] == 1


def test_idle_daemons_use_next_to_no_cpu(cluster):
    cluster.add_workers(1)
    with gradweld.connect(cluster.address) as client:
        client.all_reduce(torch.ones(1 << 20)).result()
        daemons = [psutil.Process(d.pid) for d in (cluster.coordinator, *cluster.workers)]
        before = sum(sum(d.cpu_times()[:2]) for d in daemons)
        time.sleep(3)
        assert sum(sum(d.cpu_times()[:2]) for d in daemons) - before < 0.1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_daemons_stop_cleanly_with_a_job_running(number, cluster):
    cluster.add_workers(1)
    with gradweld.connect(cluster.address):
        for daemon in (cluster.coordinator, *cluster.workers):
            daemon.send_signal(number)
            assert daemon.wait(30) == 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_up_leaves_no_worker_behind(number):
    with Daemon("up", "--workers", 3, "--listen", "127.0.0.1:0", "--memory", "2g") as up:
        shown = run_program("status", "--wait-for-workers", 3, "--json", "--address", up.address)
        workers = [worker["info"] for worker in json.loads(shown.stdout)["workers"]]
        assert [worker["memory_bytes"] for worker in workers] == ["2000000000"] * 3
        processes = [psutil.Process(worker["pid"]) for worker in workers]
        up.send_signal(number)
        assert up.wait(30) == (0 if number == signal.SIGINT else -number)
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                wait_until(lambda p=process: p.status() == psutil.STATUS_ZOMBIE)


def test_a_worker_waits_for_its_coordinator_to_come_back(cluster):
    cluster.add_workers(1)
    cluster.coordinator.__exit__(None, None, None)
    wait_until(lambda: health_of(cluster.workers[0]) == "NOT_SERVING")
    cluster.coordinator = Daemon("coordinator", "--listen", cluster.address)
    assert run_program("status", "--wait-for-workers", 1, **cluster.environment).returncode == 0
    with gradweld.connect(cluster.address) as client:
        assert client.all_reduce(torch.ones(1)).result().item() == 1


def test_a_workers_streams_follow_its_affinity(cluster):
    one_core = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))]
    command = [*one_core, PROGRAM, "worker", "--coordinator", cluster.address]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as worker:
        greeting = worker.stdout.readline()
        worker.terminate()
    assert "streams: 1," in greeting


def test_rubbish_on_the_data_port_harms_nobody(cluster):
    cluster.add_workers(1)
    host, port = cluster.status()["workers"][0]["info"]["data_address"].split(":")
    with socket.create_connection((host, port)), socket.create_connection((host, port)) as noisy:
        noisy.sendall(b"GET / HTTP/1.1\r\n" * 20)
        with gradweld.connect(cluster.address) as client:
            assert client.all_reduce(torch.ones(1)).result().item() == 1


@pytest.mark.parametrize("flag", ["--listen", "--metrics-listen"])
@pytest.mark.parametrize("command", ["coordinator", "worker", "up"])
def test_a_port_in_use_is_named(command, flag, cluster):
    run = run_program(
        command, flag, cluster.address, GRADWELD_LISTEN="127.0.0.1:0", **cluster.environment
    )
    assert run.returncode == 1
    assert f"cannot listen on {cluster.address}: Address already in use" in run.stderr


@pytest.mark.parametrize("command", ["worker", "status"])
def test_a_wrong_token_is_named(command, cluster):
    run = run_program(command, GRADWELD_TOKEN="guess", **cluster.environment)
    assert run.returncode == 1
    assert "refused the token" in run.stderr


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (["coordinator", "--listen", "0.0.0.0:0"], "--plaintext"),
        (["coordinator", "--listen", "7411"], "HOST:PORT"),
        (["worker", "--memory", "lots"], "--memory"),
        (["stauts"], "stauts"),
        (["worker", "--device", "tpu"], "cpu or cuda:N"),
    ],
)
def test_bad_flags_are_refused(arguments, text):
    run = run_program(*arguments)
    assert run.returncode == 2
    assert text in run.stderr


def test_flags_come_from_a_toml_file(cluster, tmp_path):
    config = tmp_path / "gradweld.toml"
    lines = ["\ufeff[worker] # ours", f'coordinator = "{cluster.address}"', 'memory = "3 GiB"']
    config.write_text("\r\n".join([*lines, "streams = 5", "data_port = 0", "plaintext = true"]))
    with Daemon("worker", "--config", config) as worker:
        assert "streams: 5, memory: 3.0 GiB" in worker.greeting
    config.write_text("[worker]\nmemroy = 1\n")
    refusal = run_program("worker", GRADWELD_CONFIG=str(config))
    assert "line 2 of the config file: 'memroy' is not a setting of [worker]" in refusal.stderr
