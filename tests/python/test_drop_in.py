"""Whole training loops in one process, run once with each library's optimizer."""

import collections
import copy
import inspect
import math
import pickle
import time
import warnings

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint import state_dict as checkpoints

import gradweld
from processes import wait_until
from twins import Twins, parameters

pytestmark = pytest.mark.filterwarnings("ignore::gradweld.SkippedStepWarning")


def assert_same_with_both(loop, tolerance=2e-5):
    results = []
    for library in (gradweld.optim, torch.optim):
        torch.manual_seed(0)
        results.append(loop(library))
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance, check_device=False)
    return results[0]


def network(device):
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 8)).to(device)


def train(model, *optimizers, steps=4, shape=(5, 8)):
    weight = next(model.parameters())
    for _ in range(steps):
        model.zero_grad()
        model(torch.randn(shape).to(weight.device)).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
    return copy.deepcopy(list(model.state_dict().values()))


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize("listed_twice", [False, True])
def test_tied_weights_are_updated_and_counted_once(listed_twice, device):
    def loop(library):
        model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)).to(device)
        model[2].weight = model[0].weight
        weights = list(model.parameters())
        if library is gradweld.optim:
            optimizer = library.AdamW(weights + weights[:listed_twice], 0.01, max_grad_norm=0.1)
        else:
            optimizer = library.AdamW(weights, 0.01)
            optimizer.register_step_pre_hook(
                lambda *_: nn.utils.clip_grad_norm_(weights, 0.1) * 0 or None
            )
        return train(model, optimizer)

    assert_same_with_both(loop)


def test_channels_last_weights_are_trained_in_place_and_their_state_follows(device):
    def loop(library):
        model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Conv2d(4, 2, 3))
        model.to(device, memory_format=torch.channels_last)
        optimizer = library.Adam(model.parameters(), 0.01, eps=1e-4)
        weights = train(model, optimizer, shape=(2, 3, 8, 8))
        moment = optimizer.state[model[0].weight]["exp_avg"]
        assert (moment.stride(), moment.device) == (model[0].weight.stride(), weights[0].device)
        model.to(memory_format=torch.contiguous_format)
        return moment.clone(), train(model, optimizer, shape=(2, 3, 8, 8))

    assert_same_with_both(loop, 1e-3 if device == "cuda" else 2e-5)  # Convolutions use TF32.


def test_several_optimizers_share_a_model_and_even_a_parameter(device):
    def loop(library):
        model = network(device)
        first = library.AdamW(model[0].parameters(), 0.01)
        second = library.SGD(model.parameters(), 0.1, momentum=0.9)
        return train(model, first, second)

    assert_same_with_both(loop)


def test_weights_are_loaded_and_lazy_ones_made_after_the_optimizer(device):
    def loop(library):
        model = nn.Sequential(nn.LazyLinear(4), nn.Linear(4, 4)).to(device)
        unused = nn.LazyLinear(3)
        optimizer = library.AdamW([*model.parameters(), *unused.parameters()], 0.01)
        saved = dict(zip(model.state_dict(), train(model, optimizer), strict=True))
        train(model, optimizer)
        model.load_state_dict(saved)
        return train(model, optimizer)

    assert_same_with_both(loop)


@pytest.mark.gpu
def test_parameters_may_be_on_several_devices():
    def loop(library):
        model, scale = network("cuda"), torch.ones((), requires_grad=True)
        model.register_forward_hook(lambda _, __, output: output * scale)
        return train(model, library.AdamW([scale, *model.parameters()], 0.01)), scale

    assert_same_with_both(loop)


def test_hooks_run_as_torchs_do(device):
    def loop(library):
        model, calls = network(device), []
        optimizer = library.AdamW(model.parameters(), 0.01)
        weight = model[0].weight

        def halve_the_moment(optimizer, *_):
            calls.append(optimizer.state[weight]["exp_avg"].mul_(0.5).clone())

        optimizer.register_step_pre_hook(lambda *_: calls.append(weight.grad.mul_(3).clone()))
        optimizer.register_step_post_hook(halve_the_moment)
        optimizer.register_state_dict_pre_hook(halve_the_moment)
        optimizer.register_state_dict_post_hook(lambda _, whole: {"wrapped": whole})
        optimizer.register_load_state_dict_pre_hook(lambda _, whole: whole["wrapped"])
        optimizer.register_load_state_dict_post_hook(halve_the_moment)
        train(model, optimizer)
        optimizer.load_state_dict(optimizer.state_dict())
        return calls, train(model, optimizer)

    assert len(assert_same_with_both(loop)[0]) == 18


def test_a_wrapper_keeps_its_own_keys_in_a_state_that_it_holds_on_to(device):
    def loop(library):
        model = network(device)
        optimizer = library.SGD(model.parameters(), 0.1, momentum=0.9)
        state = optimizer.state
        for turn in range(3):
            train(model, optimizer)
            state["turns"] = turn
            for p in model.parameters():
                p.data.copy_(state[p].setdefault("slow", p.data.clone()).lerp_(p.data, 0.5))
            optimizer.load_state_dict(pickle.loads(pickle.dumps(optimizer.state_dict())))
            state = optimizer.state
        return train(model, optimizer), optimizer.state_dict()["state"]

    assert_same_with_both(loop)


def test_reading_one_parameters_state_fetches_no_others(cluster, monkeypatch):
    def sent():
        return sum(int(t["sent_bytes"]) for t in cluster.status()["workers"][0]["stats"]["traffic"])

    monkeypatch.setenv("GRADWELD_ADDRESS", cluster.add_workers(1)["GRADWELD_ADDRESS"])
    twins = Twins("AdamW")
    twins.train()
    assert len(twins.ours.state) == len(twins.weights)
    assert twins.ours.state[twins.weights[1]]["step"] == 1
    weights = 4 * sum(weight.numel() for weight in twins.weights)
    wait_until(lambda: sent() == weights + 8 * twins.weights[1].numel())


@pytest.mark.parametrize("compiles_step", [False, True])
def test_torch_compile(compiles_step, device):
    def loop(library):
        torch.compiler.reset()
        model = network(device)
        optimizer = library.AdamW(model.parameters(), 0.01)
        if compiles_step and library is gradweld.optim:
            optimizer.step = torch.compile(optimizer.step, backend="aot_eager")
        return train(torch.compile(model, backend="aot_eager"), optimizer)

    assert_same_with_both(loop)


@pytest.mark.parametrize("fused", [None, True])
def test_grad_scaler_skips_and_scales_as_with_torchs(fused, device):
    def loop(library):
        model, record = network(device), []
        optimizer = library.AdamW(model.parameters(), 0.01, fused=fused)
        optimizer.register_step_post_hook(lambda *_: record.append(-1.0))
        scaler = torch.amp.GradScaler(device, growth_interval=2)
        for step in range(8):
            optimizer.zero_grad()
            loss = model(torch.randn(5, 8).to(device)).square().mean()
            scaler.scale(loss * (math.inf if step in (0, 4) else 1)).backward()
            if step % 2:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
            record.append(scaler.get_scale())
            if library is gradweld.optim:
                assert optimizer.last_step.skipped == (step in (0, 4))
        return record, model.state_dict(), optimizer.state_dict()["state"]

    assert_same_with_both(loop)


def test_float16_gradients_are_unscaled_without_underflow(device):
    weight = torch.zeros(3, dtype=torch.float16, device=device, requires_grad=True)
    optimizer, scaler = gradweld.optim.SGD([weight], 1e6), torch.amp.GradScaler(device)
    scaler.scale(weight.float().sum() * 2**-30).backward()
    scaler.step(optimizer)
    assert optimizer.state[weight]["master"].tolist() == [-1e6 * 2**-30] * 3


def test_skips_are_warned_of_once_a_minute_and_counted(device, monkeypatch):
    twins = Twins("AdamW", device=device, max_grad_norm=1.0)

    def warnings_from_skips(count):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(count):
                twins.set_gradients()
                twins.weights[1].grad[0] = math.nan
                twins.ours.step()
                assert twins.ours.last_step.skipped
        return [str(each.message) for each in caught]

    twins.train()
    (first,) = warnings_from_skips(5)
    assert "(1 so far)" in first
    monkeypatch.setattr(time, "monotonic", lambda now=time.monotonic: now() + 61)
    assert len(warnings_from_skips(2)) == 1
    wait_until(lambda: int(twins.ours.cluster_status()["jobs"][0]["skipped_steps"]) == 7)


def test_a_loaded_master_counts_only_where_it_rounds_to_the_weight(device):
    weight = torch.ones(2, dtype=torch.bfloat16, device=device, requires_grad=True)
    optimizer = gradweld.optim.SGD([weight], lr=0.0)
    master = torch.tensor([1 + 2**-20, 1.5])
    optimizer.load_state_dict(optimizer.state_dict() | {"state": {0: {"master": master}}})
    weight.grad = torch.ones_like(weight)
    optimizer.step()
    assert optimizer.state[weight]["master"].tolist() == [1 + 2**-20, 1]


def test_distributed_checkpoint_saves_and_loads(device):
    def loop(library):
        model = network(device)
        first, second = (library.AdamW(model.parameters(), 0.01) for _ in range(2))
        train(model, first)
        model.zero_grad()
        saved = checkpoints.get_optimizer_state_dict(model, first)
        checkpoints.set_optimizer_state_dict(model, second, saved)
        return train(model, second)

    assert_same_with_both(loop)


def test_differentiable_is_refused_wherever_it_is_set():
    optimizer = gradweld.optim.AdamW(parameters())
    with pytest.raises(ValueError, match="autograd cannot follow"):
        optimizer.add_param_group({"params": parameters(), "differentiable": True})
    assert len(optimizer.param_groups) == 1
    optimizer.param_groups[0]["differentiable"] = True
    with pytest.raises(ValueError, match="autograd cannot follow"):
        optimizer.step()


def test_weights_that_come_to_share_memory_are_refused():
    twins = Twins("SGD")
    twins.train()
    twins.weights[1].data = twins.weights[4].data[:7]
    with pytest.raises(ValueError, match="share memory"):
        twins.ours.step()


def test_a_lazily_negated_gradient_keeps_its_sign():
    def loop(library):
        real, imaginary = (torch.ones(1, requires_grad=True) for _ in range(2))
        (torch.complex(real, imaginary).conj() * (1 + 2j)).real.sum().backward()
        dense = torch.ones(4, requires_grad=True)
        dense.grad = torch._neg_view(torch.ones(4))
        library.SGD([real, imaginary, dense], 0.1).step()
        return real, imaginary, dense

    assert_same_with_both(loop)


def test_a_state_can_be_put_aside_shared_and_copied(device):
    def loop(library):
        model = network(device)
        first, second = (library.AdamW(model.parameters(), lr) for lr in (0.01, 0.02))
        train(model, first)
        saved, first.state = first.state, collections.defaultdict(dict)
        train(model, first)
        first.state = second.state = saved
        assert isinstance(saved, dict)
        train(model, first, second, copy.copy(first))
        second.load_state_dict(copy.deepcopy(first.state_dict()))
        return train(model, first, second), dict(saved[model[0].bias])

    assert assert_same_with_both(loop)[1]["step"] == 20


def test_an_entry_stays_current_across_steps(device):
    def loop(library):
        model = network(device)
        optimizer = library.AdamW(model.parameters(), 0.01)
        entry = optimizer.state[model[0].weight]
        for _ in range(3):
            train(model, optimizer)
            entry["exp_avg"].neg_()
            entry["turns"] = entry.get("turns", 0) + 1
        assert isinstance(entry, dict)
        return train(model, optimizer), pickle.loads(pickle.dumps(entry))

    assert assert_same_with_both(loop)[1]["step"] == 16


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_parameter_is_pruned_together_with_its_moments(dtype, device):
    def loop(library):
        kind = dtype if library is gradweld.optim else torch.float32
        optimizer = library.Adam([torch.zeros(9, dtype=kind, device=device, requires_grad=True)])
        group = optimizer.param_groups[0]
        for step in range(4):
            (weight,) = group["params"]
            weight.grad = torch.arange(-step, len(weight) - step).to(weight)
            optimizer.step()
            entry = optimizer.state.get(weight)
            for key in ("exp_avg", "exp_avg_sq"):
                entry[key] = entry[key][1:]
            del optimizer.state[weight]
            group["params"][0] = nn.Parameter(weight[1:].detach().to(dtype).to(kind))
            optimizer.state[group["params"][0]] = entry
        return group["params"][0].float(), entry["exp_avg"], entry["step"]

    assert_same_with_both(loop)


def test_a_subclass_may_have_a_max_grad_norm_of_its_own(device):
    def loop(library):
        class PerTensor(library.SGD):
            def __init__(self, weights):
                self.max_grad_norm = 0.01
                super().__init__([{"params": weights, "max_grad_norm": 0}], 1.0)
                self.max_grad_norm *= 2

            def step(self):
                for weight in self.param_groups[0]["params"]:
                    nn.utils.clip_grad_norm_(weight, self.max_grad_norm)
                super().step()

        model = network(device)
        return train(model, PerTensor(model.parameters()))

    assert_same_with_both(loop)


@pytest.mark.parametrize("name", ["AdamW", "Adam", "SGD"])
def test_the_signature_is_torchs_and_three_more(name):
    ours, theirs = (inspect.signature(getattr(it, name)) for it in (gradweld.optim, torch.optim))
    assert list(ours.parameters) == [
        *theirs.parameters,
        "max_grad_norm",
        "data_parallel",
        "offload",
    ]
