"""Random scripts against torch.optim. DIFFERENTIAL_SEEDS=2000 runs more of them."""

import os
import warnings

import pytest

import gradweld
from processes import run_ranks
from random_script import Script

SEEDS = int(os.environ.get("DIFFERENTIAL_SEEDS", "40"))
pytestmark = pytest.mark.timeout(300 + 5 * SEEDS)


def run_scripts(rank, seeds, device, world_size, offload=False):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", gradweld.SkippedStepWarning)
        for seed in seeds:
            Script(seed, device, rank, world_size, offload).run(40)


def test_embedded(device):
    run_scripts(0, range(SEEDS), device, None)


@pytest.mark.parametrize("workers", [0, 2])
def test_offloaded(device, workers, cluster, monkeypatch):
    monkeypatch.setattr(gradweld._offload, "LARGE_BYTES", 1)
    if workers:
        monkeypatch.setenv("GRADWELD_ADDRESS", cluster.add_workers(workers)["GRADWELD_ADDRESS"])
    run_scripts(0, range(20_000, 20_000 + SEEDS // (1 + workers)), device, None, offload=True)


def test_through_daemons(device, cluster, monkeypatch):
    cluster.add_workers(2)
    monkeypatch.setenv("GRADWELD_ADDRESS", cluster.address)
    run_scripts(0, range(10_000, 10_000 + SEEDS // 2), device, None)


@pytest.mark.parametrize(("world_size", "workers"), [(1, 0), (2, 0), (3, 0), (2, 3)])
def test_data_parallel(world_size, workers, device, cluster):
    environment = cluster.add_workers(workers) if workers else {}
    for first in range(0, SEEDS // 4, 20):
        seeds = [100_000 * world_size + 10_000 * workers + s for s in range(SEEDS // 4)]
        batch = seeds[first : first + 20]
        run_ranks(world_size, run_scripts, batch, device, world_size, environment=environment)
