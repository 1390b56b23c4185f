"""One process, against torch.optim."""

import copy
import gc
import math
import weakref

import pytest
import torch

import gradweld
from twins import Twins, parameters

RULES = [
    ("AdamW", {}),
    ("AdamW", {"amsgrad": True, "maximize": True, "betas": (0.3, 0.5), "weight_decay": 0.3}),
    ("Adam", {"weight_decay": 0.1, "eps": 1e-3}),
    ("Adam", {"weight_decay": 0.1, "decoupled_weight_decay": True, "betas": (0.0, 0.9)}),
    ("SGD", {"weight_decay": 0.1, "maximize": True}),
    ("SGD", {"momentum": 0.9, "dampening": 0.5}),
    ("SGD", {"momentum": 0.8, "nesterov": True, "weight_decay": 0.1}),
]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.mark.parametrize("limit", [None, 5.0])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("name", "options"), RULES)
def test_every_rule_gives_torchs_numbers(name, options, dtype, limit, device):
    twins = Twins(name, dtype, device, limit, **options)
    twins.train(2, missing={1, 4})
    twins.train(3)
    twins.train(1, missing={0})
    twins.train(2)
    twins.check()
    assert twins.ours.last_step.grad_norm == (limit and pytest.approx(twins.norm, rel=1e-5))


def test_a_small_gradient_is_not_clipped(device):
    twins = Twins("SGD", device=device, max_grad_norm=math.inf)
    assert twins.ours.last_step is None
    twins.train()
    twins.check()
    assert twins.ours.last_step.clip_factor == 1


@pytest.mark.parametrize("poison", [math.inf, math.nan])
def test_a_step_whose_norm_is_not_finite_changes_nothing(poison, device):
    twins = Twins("AdamW", device=device, max_grad_norm=1.0)
    for _ in range(2):
        twins.set_gradients()
        twins.weights[4].grad[-1] = poison
        twins.ours.step()
        assert twins.ours.last_step.skipped
        twins.train()
        assert not twins.ours.last_step.skipped
    twins.check()


@pytest.mark.parametrize("limit", [None, 5.0])
@pytest.mark.parametrize("unscale_first", [False, True])
def test_the_loss_scale_is_removed_before_clipping(unscale_first, limit, device):
    twins = Twins("SGD", device=device, max_grad_norm=limit, momentum=0.9)
    scaler = torch.amp.GradScaler(device, init_scale=1024, growth_interval=2)
    for step in range(6):
        twins.set_gradients()
        for weight in twins.weights:
            weight.grad = scaler.scale(weight.grad)
        overflows = step == 3
        if overflows:
            twins.weights[1].grad[0] = math.inf
        if unscale_first:
            scaler.unscale_(twins.ours)
        scaler.step(twins.ours)
        scaler.update()
        assert twins.ours.last_step.skipped == overflows
        if not overflows:
            norm = twins.step_reference()
            assert twins.ours.last_step.grad_norm == (limit and pytest.approx(norm, rel=1e-5))
    twins.check()


def test_settings_are_read_at_every_step(device):
    twins = Twins("AdamW", device=device)
    optimizers = twins.ours, twins.reference
    schedules = [torch.optim.lr_scheduler.OneCycleLR(o, 0.05, total_steps=9) for o in optimizers]
    for step in range(8):
        twins.train()
        for schedule in schedules:
            schedule.step()
        if step == 3:
            twins.ours.max_grad_norm = 2.0
    twins.check()


def test_momentum_that_is_switched_on_later_is_seeded_then(device):
    twins = Twins("SGD", torch.bfloat16, device, dampening=0.5)
    twins.train(2)
    for optimizer in (twins.ours, twins.reference):
        optimizer.param_groups[0]["momentum"] = 0.9
    twins.train(3)
    twins.check()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_weights_edited_between_steps_are_the_truth(dtype, device):
    twins = Twins("AdamW", dtype, device)
    twins.train(2)
    for weights in (twins.weights, twins.copies):
        weights[0].data[5] = 64.0
    twins.train(2)
    twins.check()


def test_strided_weights_and_gradients(device):
    twins = Twins("AdamW", device=device, max_grad_norm=1.0)
    twins.weights[0].data = twins.weights[0].data.T.contiguous().T
    twins.weights[1].data = twins.weights[1].data.repeat_interleave(2)[::2]
    address = twins.weights[0].data_ptr()
    for _ in range(3):
        twins.set_gradients()
        twins.weights[5].grad = twins.weights[5].grad.mT.contiguous().mT
        twins.ours.step()
        twins.step_reference()
    twins.check()
    assert twins.weights[0].data_ptr() == address


def test_frozen_parameters_get_state_only_when_they_thaw(device):
    def state_bytes():
        return int(twins.ours.cluster_status()["workers"][0]["stats"]["state_bytes"])

    twins = Twins("AdamW", device=device, max_grad_norm=1.0)
    twins.weights[0].requires_grad_(False)
    twins.train(2, missing={0})
    assert state_bytes() < 8 * twins.weights[0].numel() / 10
    twins.weights[0].requires_grad_(True)
    twins.train(2)
    assert state_bytes() == pytest.approx(8 * sum(w.numel() for w in twins.weights), rel=0.02)
    twins.check()


def test_a_group_of_another_dtype_can_be_added(device):
    twins = Twins("AdamW", device=device, max_grad_norm=1.0)
    twins.train(2)
    twins.weights += parameters(9, torch.bfloat16, device, [(5000,)])
    twins.copies.append(twins.weights[-1].detach().cpu().float())
    twins.ours.add_param_group({"params": twins.weights[-1:], "amsgrad": True})
    twins.reference.add_param_group({"params": twins.copies[-1:], "amsgrad": True})
    twins.train(2)
    twins.check()


def test_moving_the_model_takes_the_state_along(device):
    twins = Twins("AdamW")
    twins.train(2)
    for weight, twin in zip(twins.weights, twins.copies, strict=True):
        weight.grad = None
        weight.data = weight.data.to(device, torch.bfloat16)
        twin.copy_(weight.detach())
    twins.train(2)
    twins.check()


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize(("name", "options"), [RULES[1], RULES[4], RULES[5]])
def test_a_state_dict_resumes_with_the_same_bits(name, options, dtype, device):
    first, second = (Twins(name, dtype, device, **options) for _ in range(2))
    first.train(3, missing={1})
    second.train(3)
    for weight, saved in zip(second.weights, first.weights, strict=True):
        weight.data.copy_(saved)
    second.ours.load_state_dict(first.ours.state_dict())
    for twins in (first, second):
        twins.train(2)
    first.check()
    assert all(map(torch.equal, first.weights, second.weights))


@pytest.mark.parametrize(("name", "options"), [RULES[1], RULES[5]])
def test_state_dicts_move_to_and_from_torch(name, options, device):
    twins = Twins(name, device=device, **options)
    twins.train(3, missing={1, 3})
    ours, theirs = twins.ours.state_dict(), copy.deepcopy(twins.reference.state_dict())
    torch.testing.assert_close(ours["state"], theirs["state"])
    twins.ours.load_state_dict(theirs)
    twins.reference.load_state_dict(ours)
    twins.train(2)
    twins.check()


def test_edits_to_the_state_are_honoured():
    twins = Twins("AdamW")
    twins.train(2)
    for optimizer, weights in ((twins.ours, twins.weights), (twins.reference, twins.copies)):
        optimizer.state[weights[0]]["exp_avg"].data.mul_(-3)
    twins.train(2)
    del twins.ours.state[twins.weights[1]], twins.reference.state[twins.copies[1]]
    twins.train(2)
    twins.check()


def test_a_deep_copy_trains_on_by_itself():
    twins = Twins("AdamW", max_grad_norm=1.0)
    twins.train(2)
    twins.weights, twins.ours = copy.deepcopy((twins.weights, twins.ours))
    twins.train(2)
    twins.check()


def test_step_runs_a_closure_keeps_the_gradient_and_tells_autograd(device):
    weight = torch.ones(3, device=device, requires_grad=True)
    optimizer = gradweld.optim.SGD([weight], lr=0.5, max_grad_norm=1.0)
    stale = weight.square().sum()
    assert optimizer.step(lambda: weight.sum().backward() or "loss") == "loss"
    assert weight.grad.tolist() == [1, 1, 1]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"lr": -1}, ValueError, "Invalid learning rate"),
        ({"max_grad_norm": 0}, ValueError, "Invalid max_grad_norm"),
        ({"max_grad_norm": math.nan}, ValueError, "Invalid max_grad_norm"),
        ({"differentiable": True}, ValueError, "differentiable"),
        ({"data_parallel": "yes"}, TypeError, "process group"),
    ],
)
def test_bad_arguments_are_refused(options, error, text):
    with pytest.raises(error, match=text):
        gradweld.optim.AdamW(parameters(), **options)


def test_what_cannot_be_updated_is_refused_with_the_reason():
    with pytest.raises(TypeError, match="float8_e5m2"):
        gradweld.optim.AdamW(parameters(0, torch.float8_e5m2)).step()
    table = torch.nn.Embedding(4, 2, sparse=True)
    table(torch.tensor([1])).sum().backward()
    with pytest.raises(RuntimeError, match="sparse gradients"):
        gradweld.optim.SGD(table.parameters()).step()


def test_parameters_that_share_memory_are_refused():
    first = torch.ones(4, 4, requires_grad=True)
    with pytest.raises(ValueError, match="tensors 0 and 1 share memory"):
        gradweld.optim.SGD([first, first.detach().T.requires_grad_()]).step()


def test_state_that_is_incomplete_or_another_rules_is_refused():
    twins = Twins("AdamW")
    twins.train()
    del twins.ours.state[twins.weights[0]]["exp_avg_sq"]
    with pytest.raises(KeyError, match="exp_avg_sq"):
        twins.ours.step()
    twins.ours.load_state_dict(Twins("SGD").ours.state_dict())
    with pytest.raises(KeyError, match="betas"):
        twins.ours.step()


def test_state_that_is_not_in_use_survives_a_move():
    twins = Twins("SGD", momentum=0.9)
    twins.train(2)
    twins.ours.state[twins.weights[0]]["wrapper's"] = 7
    for momentum, limit in ((0, None), (0, 1.0), (0.9, 1.0)):
        for group in (*twins.ours.param_groups, *twins.reference.param_groups):
            group["momentum"] = momentum
        twins.ours.max_grad_norm = limit
        twins.train()
    twins.check()
    assert twins.ours.state[twins.weights[0]]["wrapper's"] == 7


def test_replaced_parameters_give_their_memory_back():
    weight = torch.zeros(1 << 16, requires_grad=True)
    optimizer = gradweld.optim.AdamW([weight])
    for _ in range(10):
        state = optimizer.state.pop(weight, {})
        weight = optimizer.param_groups[0]["params"][0] = weight.detach().clone().requires_grad_()
        optimizer.state[weight] = state
        weight.grad = torch.ones_like(weight)
        optimizer.step()
    assert optimizer.state[weight]["step"] == 10
    assert int(optimizer.cluster_status()["jobs"][0]["state_bytes"]) == 8 << 16


def test_an_optimizer_in_a_cycle_with_its_parameter_is_collected():
    twins = Twins("AdamW", max_grad_norm=1.0)
    twins.train()
    twins.weights[0].optimizer = twins.ours
    alive = weakref.ref(twins.ours)
    del twins
    gc.collect()
    assert alive() is None


def test_the_last_report_outlives_close():
    twins = Twins("AdamW", max_grad_norm=1.0)
    twins.train()
    twins.ours.close()
    assert twins.ours.last_step.grad_norm == pytest.approx(twins.norm, rel=1e-5)
