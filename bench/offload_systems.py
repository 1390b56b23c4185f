"""Each system's way to take one training step with its optimizer state off the GPU."""

import os
import tempfile
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import gradweld

Step = Callable[[Tensor], Tensor]  # From tokens to the loss.

_ADAMW: dict[str, Any] = {"lr": 1e-4, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}


def _loop(model: Any, update: Callable[[], Any]) -> Step:
    def step(tokens: Tensor) -> Tensor:
        loss: Tensor = model(tokens, labels=tokens).loss
        loss.backward()
        update()
        model.zero_grad()
        return loss.detach()

    return step


def _start_group() -> None:
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    store = f"file://{tempfile.mkdtemp()}/store"
    dist.init_process_group("cuda:nccl,cpu:gloo", store, rank=0, world_size=1)


def compute(model: Any) -> Step:
    return _loop(model, lambda: None)


def ours(model: Any, offload: bool, overlap: bool) -> Step:
    optimizer = gradweld.optim.AdamW(
        model.parameters(), **_ADAMW, max_grad_norm=1.0, offload=offload
    )
    optimizer.attach(model, overlap=overlap)
    return _loop(model, optimizer.step)


def deepspeed_zero2(model: Any) -> Step:
    import deepspeed

    _start_group()
    zero = {"stage": 2, "overlap_comm": True}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "gradient_clipping": 1.0,
        "optimizer": {"type": "AdamW", "params": _ADAMW},
        "zero_optimization": zero | {"offload_optimizer": {"device": "cpu", "pin_memory": True}},
    }
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), config=config
    )

    def step(tokens: Tensor) -> Tensor:
        loss: Tensor = engine(tokens, labels=tokens).loss
        engine.backward(loss)
        engine.step()
        return loss.detach()

    return step


def fsdp2(model: Any) -> Step:
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

    _start_group()
    for parameter in model.parameters():
        parameter.data = parameter.data.float()
    blocks = next(m for m in model.modules() if isinstance(m, torch.nn.ModuleList))
    for part in [*blocks, model]:
        fully_shard(
            part,
            mp_policy=MixedPrecisionPolicy(torch.bfloat16),
            offload_policy=CPUOffloadPolicy(),
            reshard_after_forward=False,
        )
    optimizer = torch.optim.AdamW(model.parameters(), **_ADAMW, fused=True)

    def update() -> None:
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    return _loop(model, update)


# Each with the --device of the daemons that it needs, if any.
SYSTEMS: dict[str, tuple[Callable[[Any], Step], str | None]] = {
    "compute": (compute, None),
    "deepspeed": (deepspeed_zero2, None),
    "fsdp2": (fsdp2, None),
    "offload": (lambda model: ours(model, True, False), None),
    "overlap": (lambda model: ours(model, True, True), None),
    "offload-daemon": (lambda model: ours(model, True, False), "cpu"),
    "overlap-daemon": (lambda model: ours(model, True, True), "cpu"),
    "gpu-embedded": (lambda model: ours(model, False, False), None),
    "gpu-daemon": (lambda model: ours(model, False, False), "cuda:0"),
}
