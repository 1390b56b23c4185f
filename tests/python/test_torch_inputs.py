"""The valid and invalid inputs that PyTorch ships for its own optimizers, and its schedulers."""

import copy
import warnings

import pytest
import torch
from torch.optim import lr_scheduler
from torch.testing._internal import common_optimizers as shipped

import gradweld
from twins import Twins, parameters

INFOS = [i for i in shipped.optim_db if i.optim_cls.__name__ in ("Adam", "AdamW", "SGD")]
each_optimizer = pytest.mark.parametrize("info", INFOS, ids=lambda info: info.optim_cls.__name__)
SHAPES = [(5, 3), (), (70,)]


def counterpart(info):
    return getattr(gradweld.optim, info.optim_cls.__name__)


def train_alike(optimizers, seed):
    for optimizer in optimizers:
        weights = [p for group in optimizer.param_groups for p in group["params"]]
        for i, weight in enumerate(weights):
            generator = torch.Generator().manual_seed(100 * seed + i)
            weight.grad = torch.randn(weight.shape, dtype=weight.dtype, generator=generator).to(
                weight
            )
        optimizer.step()


@each_optimizer
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64], ids=str)
def test_valid_inputs(info, dtype, device):
    inputs = shipped._get_optim_inputs_including_global_cliquey_kwargs(
        device, dtype, info, skip=("differentiable",)
    )
    assert len(inputs) >= 10
    for each in inputs:
        weights = [parameters(0, dtype, device, SHAPES) for _ in range(2)]
        options = each.kwargs
        # torch's own variants refuse some of these, or round the step count to float32.
        plainest = options | {"foreach": False, "fused": False}
        if "capturable" in options:
            plainest["capturable"] = False
        reference = info.optim_cls(weights[1], **copy.deepcopy(plainest))
        try:
            info.optim_cls(weights[1], **options)
        except ValueError as refusal:
            with pytest.raises(ValueError, match=str(refusal)[:20]):
                counterpart(info)(weights[0], **options)
            continue
        ours = counterpart(info)(weights[0], **options)
        for step in range(4):
            train_alike((ours, reference), step)
        # With a float32 tensor among the settings, torch works out the coefficients in float32.
        narrow = "tensor" in repr(options)
        tolerance = 1e-12 if dtype == torch.float64 and not narrow else 2e-5
        for left, right in (weights, (ours.state_dict()["state"], reference.state_dict()["state"])):
            close = {"rtol": tolerance, "atol": tolerance, "check_device": False}
            torch.testing.assert_close(left, right, **close, msg=lambda m, o=options: f"{o}: {m}")


@each_optimizer
def test_invalid_inputs(info, device):
    # Those for a GPU are only what it adds.
    inputs = [i for on in {"cpu", device} for i in info.optim_error_inputs_func(on, torch.float32)]
    assert len(inputs) > 5
    for each in inputs:
        given = each.optimizer_error_input
        expect = pytest.warns if issubclass(each.error_type, Warning) else pytest.raises
        if each.error_on == shipped.OptimizerErrorEnum.CONSTRUCTION_ERROR:
            with expect(each.error_type, match=each.error_regex):
                counterpart(info)(given.params, **given.kwargs)
        else:
            # These are the limits of torch's fused and capturable kernels, which ours do not have.
            assert given.kwargs.get("fused") or given.kwargs.get("capturable"), given.desc
            counterpart(info)(given.params, **given.kwargs).step()


def two_in_turn(optimizer):
    return [lr_scheduler.ConstantLR(optimizer, 0.5, 2), lr_scheduler.ExponentialLR(optimizer, 0.8)]


SCHEDULES = {
    "LambdaLR": lambda o: {"lr_lambda": [lambda n: 1 / (1 + n), lambda n: 0.9**n]},
    "MultiplicativeLR": lambda o: {"lr_lambda": lambda n: 0.8},
    "StepLR": lambda o: {"step_size": 2},
    "MultiStepLR": lambda o: {"milestones": [1, 4]},
    "ConstantLR": lambda o: {"total_iters": 3},
    "LinearLR": lambda o: {"total_iters": 4},
    "ExponentialLR": lambda o: {"gamma": 0.7},
    "SequentialLR": lambda o: {"schedulers": two_in_turn(o), "milestones": [3]},
    "ChainedScheduler": lambda o: {"schedulers": two_in_turn(o)},
    "CosineAnnealingLR": lambda o: {"T_max": 5},
    "CosineAnnealingWarmRestarts": lambda o: {"T_0": 3},
    "ReduceLROnPlateau": lambda o: {"patience": 1},
    "CyclicLR": lambda o: {"base_lr": 0.001, "max_lr": 0.05, "step_size_up": 2},
    "OneCycleLR": lambda o: {"max_lr": 0.05, "total_steps": 10},
    "PolynomialLR": lambda o: {"total_iters": 6, "power": 2.0},
    "SWALR": lambda o: {"swa_lr": 0.05, "anneal_epochs": 3},
}


def test_no_scheduler_is_left_out():
    assert set(lr_scheduler.__all__) - set(SCHEDULES) == {"LRScheduler"}


@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.parametrize(("rule", "options"), [("AdamW", {}), ("SGD", {"momentum": 0.9})])
def test_schedulers_with_numbers_and_tensors_as_rates(name, rule, options, device):
    twins = Twins(rule, device=device, **options)
    make = getattr(lr_scheduler, name, torch.optim.swa_utils.SWALR)
    schedules = []
    for optimizer, place in ((twins.ours, device), (twins.reference, "cpu")):
        optimizer.param_groups[0]["lr"] = torch.tensor(0.01, device=place)
        schedules.append(make(optimizer=optimizer, **SCHEDULES[name](optimizer)))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Detected call|Seems like")
        for _ in range(8):
            twins.train()
            for schedule in schedules:
                schedule.step(*[1.0] * (name == "ReduceLROnPlateau"))
    twins.check()
