"""Collectives for callers that have only the .proto file."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest
import torch

import gradweld
from plain_grpc import Rank, floats
from processes import wait_until

EXAMPLE = Path(__file__).parents[2] / "examples/plain_grpc.py"


@pytest.fixture
def join(cluster, tmp_path):
    cluster.add_workers(2)
    token = (tmp_path / "config/gradweld/token").read_text().strip()
    return lambda rank, size: Rank(cluster.address, token, "job", rank, size)


def on_threads(count, function):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(function, range(count)))


def test_the_example_shares_a_job_with_a_python_client(cluster):
    cluster.add_workers(1)
    command = [sys.executable, EXAMPLE, "--address", cluster.address, "--rank", "1"]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as example,
        gradweld.connect(cluster.address, job="plain-grpc", rank=0, world_size=2) as client,
    ):
        ranks = client.all_gather(torch.tensor([7.0]), name="ranks")
        loss = client.all_reduce(np.array([3, 0], np.float32), op="avg", name="loss")
        assert (loss.result().tolist(), ranks.result().tolist()) == ([2, 5], [[7], [1]])
        assert example.communicate()[0] == "loss [2.0, 5.0]\nranks [7.0, 1.0]\n"


def test_every_collective(join):
    def run(rank):
        own = floats(*(10 * rank + i for i in range(3)))
        roots = {"SEND": (rank + 1) % 3, "RECV": -1}
        kinds = "ALL_REDUCE ALL_GATHER REDUCE_SCATTER BROADCAST REDUCE SCATTER GATHER ALL_TO_ALL"
        kinds = [*kinds.split(), "BARRIER", "SEND", "RECV"]
        caller = join(rank, 3)
        reply = caller.call(
            operations=[
                {"collective": f"COLLECTIVE_{kind}", "root": roots.get(kind, 1), "tensor": own}
                for kind in kinds
            ]
        )
        caller.leave()
        assert [result.error.message for result in reply.results] == [""] * len(kinds)
        assert reply.results[-1].source == (rank - 1) % 3
        tensors = [r.tensor if r.HasField("tensor") else None for r in reply.results]
        return [t and np.frombuffer(t.data, np.float32).reshape(t.shape).tolist() for t in tensors]

    rows = [[0, 1, 2], [10, 11, 12], [20, 21, 22]]
    total = [30, 33, 36]
    for rank, results in enumerate(on_threads(3, run)):
        assert results == [
            total,
            rows,
            [total[rank]],
            rows[1],
            total if rank == 1 else None,
            [rows[1][rank]],
            rows if rank == 1 else None,
            [row[rank] for row in rows],
            None,
            None,
            rows[rank - 1],
        ]


def test_a_bad_tensor_is_every_ranks_error_and_the_call_goes_on(join):
    def run(rank):
        caller = join(rank, 2)
        short = floats(1, 2) | {"shape": [2 + rank]}
        huge = {"shape": [1 << 40]}
        reply = caller.call(
            fusion={"policy": {"strategy": "count"}},
            operations=[
                {"tensor": short},
                {"collective": "COLLECTIVE_RECV", "root": 1 - rank, "tensor": huge},
                {"tensor": floats(1)},
            ],
        )
        caller.leave()
        return reply

    for reply in on_threads(2, run):
        assert "on rank 1: float32[3] takes 12 bytes" in reply.results[0].error.message
        assert "over 3.0 MiB" in reply.results[1].error.message
        assert reply.results[2].tensor.data == floats(2)["data"]
        assert reply.fusion.status.policy.strategy == "count"


def test_a_caller_that_is_cut_off_fails_the_job(cluster, join):
    first, second = on_threads(2, lambda rank: join(rank, 2))
    second._channel.close()
    assert "rank 1" in first.call(operations=[{"tensor": floats(1)}]).results[0].error.message
    first.leave()
    wait_until(lambda: not cluster.status()["jobs"])


def test_the_call_needs_the_token(cluster):
    with pytest.raises(grpc.RpcError, match="wrong token"):
        Rank(cluster.address, "guess", "job", 0, 1)
