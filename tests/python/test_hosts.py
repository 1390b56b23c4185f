"""Ranks and daemons on separate hosts, which are network namespaces joined by a cable."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from processes import PROGRAM

HOSTS = ["198.18.0.1", "198.18.0.2"]

TRAINER = """
import os, torch, gradweld
weight = torch.full((300_000,), float(os.environ["RANK"]), requires_grad=True)
optimizer = gradweld.optim.SGD([weight], lr=1.0, max_grad_norm=1e9, data_parallel=True)
weight.grad = torch.full_like(weight, 1 + 2 * int(os.environ["RANK"]))
optimizer.step()
print(weight.unique().item())
"""


@pytest.fixture
def start():
    """Starts a command on host 0 or 1."""
    names = [f"gradweld-{os.getpid()}-{host}" for host in range(2)]
    processes = []

    def ip(command):
        subprocess.run(["ip", *command.split()], check=True)

    def start(host, *command, **environment):
        process = subprocess.Popen(
            ["ip", "netns", "exec", names[host], *command],
            env=os.environ | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        processes.append(process)
        return process

    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]]).returncode != 0:
        pytest.skip("needs the right to make network namespaces")
    try:
        ip(f"netns add {names[1]}")
        ip(f"link add cable netns {names[0]} type veth peer name cable netns {names[1]}")
        for name, address in zip(names, HOSTS, strict=True):
            ip(f"-n {name} address add {address}/24 dev cable")
            ip(f"-n {name} link set cable up")
            ip(f"-n {name} link set lo up")
        yield start
    finally:
        for process in processes:
            process.kill()
            process.communicate()
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


def train_on_both_hosts(start, **environment):
    environment |= {"WORLD_SIZE": "2", "MASTER_ADDR": HOSTS[0], "MASTER_PORT": "29500"}
    ranks = [start(r, sys.executable, "-c", TRAINER, RANK=str(r), **environment) for r in range(2)]
    outputs = [rank.communicate(timeout=120) for rank in ranks]
    assert [printed for printed, _ in outputs] == ["-2.0\n"] * 2, outputs
    return outputs[0][1]


def test_an_embedded_job_spans_hosts(start):
    assert "1 worker over TCP (another host" in train_on_both_hosts(start)


CUT_OFF_TRAINER = """
import subprocess, torch, gradweld
weight = torch.zeros(300_000, requires_grad=True)
weight.grad = torch.ones_like(weight)
optimizer = gradweld.optim.SGD([weight])
optimizer.step()
subprocess.run("ip rule add dport 7500 blackhole".split(), check=True)
subprocess.run("ip route flush cache".split(), check=True)
optimizer.step()
"""


def test_a_cut_that_spares_the_heartbeats_still_ends_the_step(start):
    address = f"{HOSTS[0]}:7411"
    start(0, PROGRAM, "coordinator", f"--listen={address}", "--plaintext").stdout.readline()
    flags = [f"--coordinator={address}", f"--listen={HOSTS[0]}:0", "--data-port=7500"]
    start(0, PROGRAM, "worker", *flags, "--plaintext").stdout.readline()
    trainer = start(1, sys.executable, "-c", CUT_OFF_TRAINER, GRADWELD_ADDRESS=address)
    assert re.search("UnavailableError: .*(cut off|killed)", trainer.communicate(timeout=120)[1])


def test_daemons_on_every_interface_advertise_an_address_that_works(start):
    address = f"{HOSTS[0]}:7411"
    start(0, PROGRAM, "coordinator", "--listen=0.0.0.0:7411", "--plaintext").stdout.readline()
    for host in range(2):
        flags = [f"--coordinator={address}", "--listen=0.0.0.0:0", "--plaintext"]
        assert HOSTS[host] in start(host, PROGRAM, "worker", *flags).stdout.readline()
    log = train_on_both_hosts(start, GRADWELD_ADDRESS=address)
    assert "1 worker over shared memory (same host), 1 worker over TCP" in log
