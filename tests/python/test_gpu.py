import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.profiler import ProfilerActivity, profile

import gradweld
from processes import run_ranks
from twins import Twins, parameters

pytestmark = pytest.mark.gpu


def started(tensors):
    weights = parameters(0, torch.bfloat16, "cuda", [(100 + i,) for i in range(tensors)])
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    optimizer = gradweld.optim.AdamW(weights, max_grad_norm=1.0)
    optimizer.step()
    return optimizer


@pytest.mark.parametrize("tensors", [3, 3000])
def test_a_step_is_three_launches_for_any_number_of_tensors(tensors):
    optimizer = started(tensors)
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        optimizer.step()
        torch.cuda.synchronize()
    assert sum(event.name == "cudaLaunchKernel" for event in trace.events()) == 3


def test_steps_do_not_wait_for_the_gpu():
    optimizer = started(3000)
    optimizer.grad_scale = torch.full((), 2.0, device="cuda")
    optimizer.found_inf = torch.zeros((), device="cuda")
    torch.cuda._sleep(4_000_000_000)
    for _ in range(10):
        optimizer.step()
    assert not torch.cuda.current_stream().query()


def test_steps_follow_the_callers_stream_however_far_the_host_runs_ahead():
    twins = Twins("AdamW", device="cuda", max_grad_norm=1.0)
    twins.train()
    twins.set_gradients()
    gradients = [weight.grad for weight in twins.weights]
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(1_000_000_000)
        for step in range(40):
            for weight, gradient in zip(twins.weights, gradients, strict=True):
                weight.grad = gradient * (-1) ** (step // 3)
            twins.ours.step()
    for step in range(40):
        for twin, gradient in zip(twins.copies, gradients, strict=True):
            twin.grad = gradient.cpu() * (-1) ** (step // 3)
        twins.step_reference()
    torch.cuda.synchronize()
    twins.check()


def test_state_that_does_not_fit_the_gpu_is_refused_and_fits_later():
    weight = torch.zeros(1 << 28, device="cuda", requires_grad=True)
    weight.grad = torch.ones_like(weight)
    optimizer = gradweld.optim.AdamW([weight], lr=1.0)
    torch.cuda.empty_cache()
    ballast = torch.empty(
        torch.cuda.mem_get_info()[0] - (1 << 30), dtype=torch.uint8, device="cuda"
    )
    with pytest.raises(gradweld.OutOfMemoryError, match=r"needs \d+ bytes .* cuda:0 has \d+ bytes"):
        optimizer.step()
    del ballast
    optimizer.step()
    assert weight[-1].item() == pytest.approx(-1)


def sharded_steps(rank):
    model = fully_shard(torch.nn.Linear(64, 64, device="cuda"))
    model(torch.ones(64, device="cuda")).sum().backward()
    optimizer = gradweld.optim.AdamW(model.parameters(), max_grad_norm=1.0)
    optimizer.step()
    torch.cuda._sleep(4_000_000_000)
    for _ in range(5):
        optimizer.step()
    return torch.cuda.current_stream().query()


def test_a_global_norm_on_nccl_does_not_wait_for_the_gpu():
    assert run_ranks(1, sharded_steps, backend="nccl") == [False]


def capture_a_step(rank):
    optimizer = started(3)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="CUDA graph"):
        optimizer.step()
    optimizer.step()
    return optimizer.state_dict()["state"][0]["step"]


def test_capturing_a_step_is_refused():
    assert run_ranks(1, capture_a_step) == [2]
