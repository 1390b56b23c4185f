"""offload=True. On the CPU it changes only how the state is handed out."""

import copy

import psutil
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import gradweld
from gradweld import _offload
from processes import run_ranks
from twins import Twins

COUNT = 1 << 22
STATE_BYTES = 8 * 8 * COUNT


def stepped(device, steps=1, tensors=8, **options):
    weights = [torch.zeros(COUNT, device=device, requires_grad=True) for _ in range(tensors)]
    optimizer = gradweld.optim.AdamW(weights, offload=True, **options)
    for i, weight in enumerate(weights):
        weight.grad = torch.full_like(weight, i + 1)
    for _ in range(steps):
        optimizer.step()
    return optimizer


def first_moments(state_dict):
    return [round(entry["exp_avg"][-1].item(), 4) for entry in state_dict["state"].values()]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("transport", [None, "auto", "tcp"])
def test_it_equals_torch(device, dtype, transport, cluster, monkeypatch):
    if transport is not None:
        monkeypatch.setenv("GRADWELD_ADDRESS", cluster.add_workers(2)["GRADWELD_ADDRESS"])
        monkeypatch.setenv("GRADWELD_TRANSPORT", transport)
    twins = Twins("AdamW", dtype, device, max_grad_norm=1.0, offload=True)
    twins.train(3)
    twins.train(missing=[1])
    twins.check()
    assert twins.ours.last_step.grad_norm == pytest.approx(twins.norm, rel=1e-5)
    workers = twins.ours.cluster_status()["workers"]
    assert {worker["info"]["device_kind"] for worker in workers} == {"DEVICE_KIND_CPU"}
    assert all(t.is_cpu for entry in twins.ours.state.values() for t in entry.values())


def disagree(rank):
    with pytest.raises(gradweld.InvalidArgumentError, match=r"offload is \w+ on rank \d but"):
        gradweld.optim.SGD([nn.Parameter(torch.ones(1))], data_parallel=True, offload=rank == 0)


def test_ranks_must_agree_on_it():
    run_ranks(2, disagree)


def private_bytes():
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def peak_growth(action):
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")
    before = psutil.Process().memory_info().rss
    action()
    with open("/proc/self/status") as file:
        return next(int(line.split()[1]) << 10 for line in file if "VmHWM" in line) - before


def save_and_resume(rank, device, path):
    optimizer = stepped(device, tensors=32)

    def save():
        kept = optimizer.state_dict()
        torch.save(kept, path)
        optimizer.step()

    assert peak_growth(save) < STATE_BYTES
    resumed = stepped(device, steps=0, tensors=32)
    optimizer.close()

    def load():
        resumed.load_state_dict(torch.load(path))
        resumed.step()

    before = private_bytes()
    assert peak_growth(load) < 1.6 * 4 * STATE_BYTES
    assert private_bytes() - before < 1.2 * 4 * STATE_BYTES
    return first_moments(resumed.state_dict())[:2]


def test_saving_and_loading_make_no_second_copy(device, tmp_path):
    assert run_ranks(1, save_and_resume, device, tmp_path / "state") == [[0.19, 0.38]]


def test_state_from_daemons_is_handed_out_in_a_file(device, cluster, monkeypatch):
    monkeypatch.setenv("GRADWELD_ADDRESS", cluster.add_workers(1)["GRADWELD_ADDRESS"])
    optimizer = stepped(device)
    before = private_bytes()
    state = optimizer.state_dict()
    assert private_bytes() - before < STATE_BYTES / 4
    optimizer.step()
    optimizer.load_state_dict(state)
    optimizer.step()
    assert first_moments(optimizer.state_dict())[:2] == [0.19, 0.38]


def test_lent_state_behaves_as_torchs_does(device):
    optimizer = stepped(device)
    live, frozen = optimizer.state_dict(), copy.deepcopy(optimizer.state_dict())
    optimizer.step()
    assert (live["state"][0]["step"], first_moments(live)[0]) == (2, 0.19)

    optimizer.load_state_dict(frozen)
    optimizer.step()
    optimizer.step()
    assert [first_moments(each)[0] for each in (frozen, live)] == [0.1, 0.19]
    assert first_moments(optimizer.state_dict())[0] == 0.271

    a, b = optimizer.param_groups[0]["params"][:2]
    optimizer.state[a], optimizer.state[b] = dict(optimizer.state[b]), dict(optimizer.state[a])
    optimizer.step()
    last = optimizer.state_dict()
    optimizer.close()
    assert first_moments(last)[:2] == [0.5878, 0.4439]


def test_what_was_loaded_is_safe_from_its_source(device, tmp_path):
    source = stepped(device)
    weights = [w.detach().cpu().requires_grad_() for w in source.param_groups[0]["params"]]
    reference = torch.optim.AdamW(weights)
    reference.load_state_dict(copy.deepcopy(source.state_dict()))
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    for each in (source, reference):
        optimizer = stepped(device, steps=0)
        optimizer.load_state_dict(each.state_dict())
        each.step()
        optimizer.step()
        assert first_moments(optimizer.state_dict())[:2] == [0.19, 0.38]

    torch.save(source.state_dict(), tmp_path / "state")
    loaded = torch.load(tmp_path / "state")
    optimizer.load_state_dict(loaded)
    loaded["state"][0]["exp_avg"].zero_()
    with pytest.raises(RuntimeError, match=r"changed since.*deepcopy"):
        optimizer.step()


def gpu_growth(action):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    action()
    return torch.cuda.max_memory_allocated() - before


def through_frameworks(rank):
    from accelerate import Accelerator
    from lightning.fabric.utilities.optimizer import _optimizer_to_device

    optimizer = stepped("cuda")

    def use():
        _optimizer_to_device(optimizer, torch.device("cuda"))
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        Accelerator().prepare(optimizer).step()

    assert gpu_growth(use) < 1 << 20
    return first_moments(optimizer.state_dict())[0]


@pytest.mark.gpu
def test_the_state_never_reaches_the_gpu():
    assert run_ranks(1, through_frameworks, backend="nccl") == [0.19]


def sharded(rank, device, folder, large_bytes):
    _offload.LARGE_BYTES = large_bytes
    mesh = init_device_mesh(device, (torch.distributed.get_world_size(),))

    def build(make, **options):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(301, 1025), nn.Linear(1025, 1)).to(device)
        return fully_shard(model, mesh=mesh), make(model.parameters(), eps=1e-3, **options)

    def train(model, optimizer):
        model(torch.full((301,), rank + 1.0, device=device)).sum().backward()
        if not isinstance(optimizer, gradweld.optim.AdamW):
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    ours, resumed = (build(gradweld.optim.AdamW, max_grad_norm=1.0, offload=True) for _ in "ab")
    theirs = build(torch.optim.AdamW)
    for pair in (ours, theirs, theirs):
        train(*pair)
    if device == "cuda":
        assert gpu_growth(ours[1].state_dict) == 0
    dcp.save(dict(zip("mo", get_state_dict(*ours), strict=True)), checkpoint_id=folder)
    state = dict(zip("mo", get_state_dict(*resumed), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(*resumed, model_state_dict=state["m"], optim_state_dict=state["o"])
    train(*resumed)
    for a, b in zip(resumed[0].parameters(), theirs[0].parameters(), strict=True):
        torch.testing.assert_close(a.to_local(), b.to_local())


@pytest.mark.parametrize("large_bytes", [0, 1 << 30])
def test_under_fsdp2(device, tmp_path, large_bytes):
    ranks, backend = (2, "gloo") if device == "cpu" else (1, "nccl")
    run_ranks(ranks, sharded, device, tmp_path, large_bytes, backend=backend)


@pytest.mark.gpu
def test_gpu_workers_are_not_offloaded_to(cluster, monkeypatch):
    cluster.add_workers(1, "--device", "cuda:0")
    monkeypatch.setenv("GRADWELD_ADDRESS", cluster.address)
    with pytest.raises(gradweld.Error, match="no healthy CPU workers to offload to"):
        stepped("cuda")
