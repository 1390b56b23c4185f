"""A gradweld optimizer beside the torch optimizer that it must equal."""

import torch

import gradweld

SHAPES = [(300, 401), (7,), (), (0, 3), (4097,), (33, 5, 3)]


def random_tensors(seed, dtype=torch.float32, device="cpu", shapes=SHAPES):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]


def parameters(seed=0, *arguments, **keywords):
    return [t.requires_grad_() for t in random_tensors(seed, *arguments, **keywords)]


def groups_of(weights):
    return [{"params": weights[:2]}, {"params": weights[2:], "lr": 0.03, "weight_decay": 0.0}]


class Twins:
    """The reference trains a float32 copy on the CPU."""

    def __init__(self, name, dtype=torch.float32, device="cpu", max_grad_norm=None, **options):
        self.weights = parameters(0, dtype, device)
        self.copies = [w.detach().to("cpu", torch.float32, copy=True) for w in self.weights]
        options.setdefault("lr", 0.01)
        make, make_reference = getattr(gradweld.optim, name), getattr(torch.optim, name)
        own = {key: options.pop(key) for key in ("offload", "data_parallel") if key in options}
        self.ours = make(groups_of(self.weights), max_grad_norm=max_grad_norm, **own, **options)
        self.reference = make_reference(groups_of(self.copies), **options)
        self._seed = 0

    def set_gradients(self, missing=()):
        self._seed += 1
        gradients = random_tensors(self._seed, shapes=[w.shape for w in self.weights])
        for i, (weight, copy) in enumerate(zip(self.weights, self.copies, strict=True)):
            weight.grad = None if i in missing else gradients[i].to(weight)
            copy.grad = None if i in missing else weight.grad.to(copy, copy=True)

    def step_reference(self):
        norm = None
        if self.ours.max_grad_norm is not None:
            norm = torch.nn.utils.clip_grad_norm_(self.copies, self.ours.max_grad_norm).item()
        self.reference.step()
        return norm

    def train(self, steps=1, missing=()):
        for _ in range(steps):
            self.set_gradients(missing)
            self.ours.step()
            self.norm = self.step_reference()

    def check(self):
        state = self.ours.state_dict()["state"]
        for i, (weight, copy) in enumerate(zip(self.weights, self.copies, strict=True)):
            exact = state.get(i, {}).get("master", weight.detach().cpu().float())
            torch.testing.assert_close(exact, copy, rtol=1e-5, atol=1e-5)
            assert torch.equal(exact.to(weight), weight)
