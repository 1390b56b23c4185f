"""A seeded script that does anything between two steps, to gradweld's optimizer and to torch's.

Every rank draws the same actions. The reference is torch.optim on CPU copies, in float32 or wider,
given the average of all ranks' gradients.
"""

import copy
import io
import math
import pickle
import random

import torch
from torch import nn

import gradweld

SHAPES = [(), (1,), (0, 3), (7,), (33, 65), (4097,), (6, 5, 4, 3), (2, 1, 3, 3), (300, 401)]
DTYPES = [torch.float32] * 3 + [torch.bfloat16, torch.float16, torch.float64, torch.complex64]
ACTIONS = []


def action(function):
    ACTIONS.append(function)
    return function


def precision(dtype):
    return torch.promote_types(dtype, torch.float32)


class Script:
    def __init__(self, seed, device="cpu", rank=0, world_size=None, offload=False):
        self.random = random.Random(seed)
        self.device, self.rank, self.world_size = device, rank, world_size or 1
        self.name = self.random.choice(["AdamW", "Adam", "SGD"])
        self.history = [f"seed {seed}", self.name]
        self.weights, self.copies = [], []
        self.gradients = []  # For each weight: each rank's, or None.
        self.options = self.draw_options()
        self.extras = {"data_parallel": world_size is not None, "offload": offload}
        self.extras["max_grad_norm"] = self.random.choice([None, 3.0])
        groups = [self.new_group(self.random.randint(1, 4)), self.new_group(0), self.new_group(2)]
        ours, theirs = zip(*groups, strict=True)
        self.ours = getattr(gradweld.optim, self.name)(ours, **self.options, **self.extras)
        self.reference = getattr(torch.optim, self.name)(theirs, **self.options)

    def run(self, length):
        try:
            for _ in range(length):
                chosen = self.random.choice([Script.train] * 8 + ACTIONS)
                self.history.append(chosen.__name__)
                chosen(self)
            self.train()
            self.check_state()
        except Exception as error:
            raise AssertionError(", ".join(self.history)) from error
        self.ours.close()

    def coin(self, chance=0.5):
        return self.random.random() < chance

    def noise(self, shape, dtype):
        generator = torch.Generator().manual_seed(self.random.getrandbits(32))
        return torch.randn(shape, dtype=precision(dtype), generator=generator).to(dtype)

    def laid_out(self, tensor):
        """The same values on the device, contiguous, transposed, channels-last or with gaps."""
        tensor, choice = tensor.to(self.device, copy=True), self.random.randrange(5)
        if choice == 0 and tensor.ndim == 4:
            return tensor.contiguous(memory_format=torch.channels_last)
        if choice <= 1 and tensor.ndim >= 2:
            return tensor.mT.contiguous().mT
        if choice == 2:
            return torch.stack([tensor, tensor], -1)[..., 1]
        return tensor.contiguous()

    def draw_options(self):
        options = {"lr": self.random.uniform(0.001, 0.03), "maximize": self.coin(0.2)}
        options["weight_decay"] = self.random.choice([0, 0.1])
        if self.name != "SGD":
            betas = self.random.choice([(0.9, 0.999), (0.4, 0.6)])
            return options | {"betas": betas, "eps": 1e-2, "amsgrad": self.coin(0.3)}
        momentum = self.random.choice([0, 0.5, 0.9])
        if momentum and self.coin():
            return options | {"momentum": momentum, "nesterov": True}
        return options | {"momentum": momentum, "dampening": self.random.choice([0, 0.3])}

    def new_group(self, size):
        first = len(self.weights)
        for _ in range(size):
            values = self.noise(self.random.choice(SHAPES), self.random.choice(DTYPES))
            self.weights.append(nn.Parameter(self.laid_out(values), self.coin(0.85)))
            self.copies.append(values.to(precision(values.dtype), copy=True))
            self.gradients.append([None] * self.world_size)
        settings = {"label": first, "lr": self.random.uniform(0.001, 0.03)}
        return [{"params": side[first:], **settings} for side in (self.weights, self.copies)]

    def pick(self):
        return self.random.randrange(len(self.weights))

    def both_groups(self):
        index = self.random.randrange(len(self.ours.param_groups))
        return self.ours.param_groups[index], self.reference.param_groups[index]

    def backward(self):
        """Each rank adds gradients, to some of the weights, as often as it likes."""
        for weight, gradients in zip(self.weights, self.gradients, strict=True):
            if not weight.requires_grad or self.coin(0.15):
                continue
            for rank in range(self.world_size):
                for _ in range(self.random.choice([0, 1, 1, 1, 2, 3])):
                    new, old = self.noise(weight.shape, weight.dtype), gradients[rank]
                    gradients[rank] = new if old is None else old + new
                    spread = self.laid_out(new).to(weight.device)
                    if rank == self.rank and old is None:
                        weight.grad = spread
                    elif rank == self.rank:
                        weight.backward(spread)

    def step(self):
        calls = []
        closure = (lambda: calls.append(torch.is_grad_enabled()) or 7) if self.coin(0.2) else None
        with torch.set_grad_enabled(self.coin()):
            assert self.ours.step(closure) == (closure and 7)
        assert calls == [True] * bool(closure)
        for twin, gradients in zip(self.copies, self.gradients, strict=True):
            terms = [each.to(twin.dtype) for each in gradients if each is not None]
            twin.grad = sum(terms) / self.world_size if terms else None
        report, limit = self.ours.last_step, self.ours.max_grad_norm
        if limit is None:
            assert report.grad_norm is None
        else:
            gradients = [twin.grad for twin in self.copies if twin.grad is not None]
            norm = math.sqrt(sum(each.abs().double().square().sum() for each in gradients))
            assert report.skipped == (not math.isfinite(norm))
            if report.skipped:
                return
            assert math.isclose(report.grad_norm, norm, rel_tol=1e-6)
            for each in gradients:
                each.mul_(min(1, limit / (report.grad_norm + 1e-6)))
        self.reference.step()

    def zero_grad(self, set_to_none=True):
        self.ours.zero_grad(set_to_none)
        for gradients in self.gradients:
            gradients[:] = [None if set_to_none or g is None else g * 0 for g in gradients]

    def train(self):
        self.backward()
        self.step()
        self.zero_grad(set_to_none=self.coin(0.8))
        for weight, twin in zip(self.weights, self.copies, strict=True):
            rounding = torch.finfo(weight.dtype).eps if weight.dtype != twin.dtype else 0
            self.compare(weight.detach().to(twin), twin, rounding)

    def compare(self, actual, expected, rounding=0):
        """Only what has always been float64 is held to its precision."""
        exact = actual.dtype == torch.float64 and "cast" not in self.history
        tolerance = 1e-11 if exact else 2e-5
        torch.testing.assert_close(actual, expected, rtol=tolerance + rounding, atol=tolerance)

    def adopt(self, index, where=...):
        """Tells the reference of an edit. A float32 copy keeps its digits where none was made."""
        weight, twin = self.weights[index].detach().cpu(), self.copies[index]
        twin[where] = weight[where].to(twin.dtype)

    @action
    def check_state(self):
        ours, theirs = self.ours.state_dict(), self.reference.state_dict()
        assert ours["param_groups"] == theirs["param_groups"]
        for index, twin in enumerate(self.copies):
            values = dict(ours["state"].get(index, {}))
            values.pop("master", None)
            expected = self.reference.state.get(twin, {})
            assert values.keys() == expected.keys()
            for key, value in values.items():
                self.compare(value.to(expected[key]), expected[key])

    @action
    def accumulate(self):
        self.backward()

    @action
    def step_and_keep_the_gradients(self):
        self.step()

    @action
    def overflow(self):
        index, rank = self.pick(), self.random.randrange(self.world_size)
        weight = self.weights[index]
        if self.ours.max_grad_norm is not None and weight.requires_grad:
            self.gradients[index][rank] = torch.full_like(weight, math.inf, device="cpu")
            if rank == self.rank:
                weight.grad = torch.full_like(weight, math.inf)
            self.step()
            self.zero_grad()

    @action
    def scale_gradients(self):
        self.backward()
        for weight, gradients in zip(self.weights, self.gradients, strict=True):
            if weight.grad is not None:
                weight.grad.div_(4)
            gradients[:] = [None if each is None else each / 4 for each in gradients]

    @action
    def clip_gradients(self):
        if not self.extras["data_parallel"]:
            self.backward()
            if real := [w for w in self.weights if w.grad is not None and not w.is_complex()]:
                nn.utils.clip_grad_norm_(real, 2.0)
                nn.utils.clip_grad_value_(real, 0.1)
            self.gradients = [
                [w.grad if w.grad is None else w.grad.cpu().clone()] for w in self.weights
            ]

    @action
    def edit_weights(self):
        index = self.pick()
        weight = self.weights[index]
        before = weight.detach().cpu().clone()
        mask = self.noise(weight.shape, torch.float32) > 0.5
        new = torch.where(mask, self.noise(weight.shape, weight.dtype), before)
        way, spread = self.random.randrange(3), self.laid_out(new)
        if way == 0:
            weight.data.copy_(new)
        elif way == 1:
            weight.data = spread.to(weight.device)
        else:
            weight.detach().copy_(new)
        self.adopt(index, new != before)

    @action
    def cast(self):
        index, dtype = self.pick(), self.random.choice(DTYPES[:-1])
        weight, twin = self.weights[index], self.copies[index]
        # Between the two 16-bit types a master copy survives only where both round alike.
        if weight.is_complex() or dtype == weight.dtype or dtype.itemsize == weight.itemsize == 2:
            return
        self.zero_grad()
        weight.data, twin.grad = weight.data.to(dtype), None
        twin.data = weight.data.to("cpu", precision(dtype), copy=True)
        for key, value in self.reference.state.get(twin, {}).items():
            self.reference.state[twin][key] = value if key == "step" else value.to(twin.dtype)
        self.train()

    @action
    def move(self):
        self.zero_grad()
        target = self.random.choice(["cpu", self.device])
        for weight in self.weights if self.coin() else [self.weights[self.pick()]]:
            weight.data = weight.data.to(target, copy=True)

    @action
    def freeze_or_thaw(self):
        weight = self.weights[self.pick()]
        self.zero_grad()
        weight.requires_grad_(not weight.requires_grad)

    @action
    def add_group(self):
        ours, theirs = self.new_group(self.random.randint(0, 2))
        self.ours.add_param_group(ours)
        self.reference.add_param_group(theirs)

    @action
    def change_settings(self):
        options = self.draw_options()
        options.pop("amsgrad", None)  # torch cannot turn it on later.
        if self.coin(0.3):
            options["lr"] = torch.tensor(options["lr"], dtype=torch.float64)
        for group in self.both_groups():
            group.update(options)

    @action
    def change_the_limit(self):
        self.ours.max_grad_norm = self.random.choice([None, 0.5, 30.0, math.inf])

    @action
    def read_state_on_one_rank(self):
        index, rank = self.pick(), self.random.randrange(self.world_size)
        weight, expected = self.weights[index], self.reference.state.get(self.copies[index], {})
        if rank == self.rank:
            for key, value in expected.items():
                self.compare(self.ours.state[weight][key].to(value), value)

    @action
    def edit_state(self):
        index, deletes = self.pick(), self.coin()
        for optimizer, side in ((self.ours, self.weights), (self.reference, self.copies)):
            values = optimizer.state.get(side[index], {})
            for key in list(values):
                if deletes and key != "master":
                    del values[key]
                elif key in ("exp_avg", "momentum_buffer"):
                    values[key].data.mul_((-1, 0, 0.5)[index % 3])
                elif key == "step" and index % 2:
                    values[key].zero_()

    @action
    def forget_state(self):
        self.ours.state.clear()
        self.reference.state.clear()
        for index in range(len(self.weights)):
            self.adopt(index)

    @action
    def save_and_resume(self):
        file = io.BytesIO()
        torch.save(self.ours.state_dict(), file)
        file.seek(0)
        if self.coin():
            groups = [{"params": group["params"]} for group in self.ours.param_groups]
            extras = self.extras | {"max_grad_norm": self.ours.max_grad_norm}
            self.ours.close()
            self.ours = type(self.ours)(groups, **self.options, **extras)
        self.ours.load_state_dict(torch.load(file))

    @action
    def roll_back(self):
        sides = (self.ours, self.weights), (self.reference, self.copies)
        saved = [copy.deepcopy((o.state_dict(), [w.data for w in side])) for o, side in sides]
        self.train()
        for (optimizer, side), (state, values) in zip(sides, saved, strict=True):
            optimizer.load_state_dict(state)
            for weight, value in zip(side, values, strict=True):
                weight.data.copy_(value)

    @action
    def swap_state_with_torch(self):
        ours, theirs = copy.deepcopy((self.ours.state_dict(), self.reference.state_dict()))
        for values in ours["state"].values():
            values.pop("master", None)
        self.ours.load_state_dict(theirs)
        self.reference.load_state_dict(ours)
        for index in range(len(self.weights)):
            self.adopt(index)

    @action
    def duplicate(self):
        self.zero_grad()
        old, pair = self.ours, (self.weights, self.ours)
        self.weights, self.ours = (
            copy.deepcopy(pair) if self.coin() else pickle.loads(pickle.dumps(pair))
        )
        old.close()
