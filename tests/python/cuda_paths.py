"""Takes a few steps by each way that a GPU's tensors travel, in one process, for a sanitizer."""

import os
import secrets

import torch

import gradweld
from processes import Cluster
from twins import Twins


def train(**options):
    for overlap in (False, True):
        twins = Twins("AdamW", torch.bfloat16, "cuda", max_grad_norm=1.0, **options)
        small = [torch.zeros(n, device="cuda", requires_grad=True) for n in range(1, 40)]
        twins.ours.add_param_group({"params": small})
        twins.ours.attach(torch.nn.Module(), overlap=overlap)
        for _ in range(3):
            for weight in small:
                weight.grad = torch.zeros_like(weight)
            twins.train()
        twins.check()
        twins.ours.close()


def main():
    os.environ["GRADWELD_TOKEN"] = secrets.token_hex(32)
    train(offload=False)
    train(offload=True)
    with Cluster() as cluster:
        cluster.add_workers(1, "--streams", 2)
        os.environ.update(cluster.add_workers(1, "--device", "cuda:0"))
        for transport in ("auto", "tcp"):
            os.environ["GRADWELD_TRANSPORT"] = transport
            train(offload=False)
            train(offload=True)
        cluster.workers[0].terminate()
        cluster.workers[0].wait()
        os.environ["GRADWELD_TRANSPORT"] = "auto"
        with gradweld.connect() as client:
            values = torch.ones(1_000_003, device="cuda")
            client.all_reduce(values, "avg").result()
            assert values.eq(1).all()
        cluster.workers[1].terminate()
        assert cluster.workers[1].wait() == 0


if __name__ == "__main__":
    main()
