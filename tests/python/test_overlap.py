"""attach(model, overlap=True), against the same training without it."""

import copy
import gc
import io
import signal
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradweld
from processes import run_ranks

SHIPPED = "already shipped.*max_grad_norm.*data_parallel.*no_sync"


class Model(nn.Module):
    """Its head is tied, and it reads one weight outside that weight's module."""

    def __init__(self, device, dtype=torch.float32, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.spare = nn.Linear(96, 96)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(96), nn.Linear(96, 1031), nn.Tanh(), nn.Linear(1031, 96))
            for _ in range(3)
        )
        self.embedding = nn.Parameter(torch.randn(3001, 96) / 10)
        self.reentrant = reentrant
        self.to(device, dtype)

    def forward(self, x, order=(0, 1, 2), spare=False):
        x = x @ self.embedding + self.blocks[2][3].bias
        for block in (self.blocks[i] for i in order):
            if self.reentrant is None:
                x = x + block(x)
            else:
                x = x + checkpoint(block, x, use_reentrant=self.reentrant)
        return ((self.spare(x) if spare else x) @ self.embedding.T).float().square().mean()


def batch(model, seed):
    values = torch.randn(4, 3001, generator=torch.Generator().manual_seed(seed))
    return values.to(next(model.parameters()).device, next(model.parameters()).dtype)


def build(device, overlap, dtype=torch.float32, reentrant=None, name="AdamW", **options):
    model = Model(device, dtype, reentrant)
    groups = [{"params": [p for p in model.parameters() if p.ndim == n]} for n in (2, 1)]
    optimizer = getattr(gradweld.optim, name)(groups, lr=0.01, **options)
    optimizer.attach(model, overlap=overlap)
    return model, optimizer


def train(model, optimizer, steps=4, rank=0):
    """Ranks differ in the order of their gradients, in which they have, and in their passes."""
    seen = []
    for step in range(steps):
        order, spare = (0, 1, 2) if rank % 2 else (2, 0, 1), (step + rank) % 3 == 0
        with optimizer.no_sync():
            for extra in range((step + rank) % 3):
                model(batch(model, 50 + extra + rank), spare=step == 1).backward()
        loss = model(batch(model, 10 * step + rank), order, spare)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seen.append((loss.item(), optimizer.last_step))
    return seen


def outcome(rank, device, overlap, options):
    model, optimizer = build(device, overlap, **options)
    seen = train(model, optimizer, rank=rank)
    weights = {key: value.cpu() for key, value in model.state_dict().items()}
    return seen, weights, optimizer.state_dict()["state"]


def assert_same_bits(ours, theirs):
    assert ours[0] == theirs[0]
    torch.testing.assert_close(ours[1:], theirs[1:], rtol=0, atol=0)


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"max_grad_norm": 0.5, "dtype": torch.bfloat16},
        {"max_grad_norm": 0.5, "reentrant": False},
        {"dtype": torch.float64, "name": "SGD", "momentum": 0.9, "reentrant": False},
        {"dtype": torch.float16, "amsgrad": True},
    ],
)
def test_the_bits_are_those_without_overlap(device, offload, options):
    options = options | {"offload": offload}
    assert_same_bits(*(outcome(0, device, overlap, options) for overlap in (True, False)))


def both_ways(rank, device, options):
    assert_same_bits(*(outcome(rank, device, overlap, options) for overlap in (True, False)))


@pytest.mark.parametrize(
    ("ranks", "workers", "transport", "offload"),
    [
        (2, 0, "auto", False),
        (3, 0, "auto", True),
        (2, 0, "tcp", True),
        (1, 2, "auto", True),
        (2, 2, "auto", False),
        (2, 1, "tcp", True),
    ],
)
def test_among_ranks_and_on_daemons(device, cluster, ranks, workers, transport, offload):
    place = "cpu" if offload else device
    environment = cluster.add_workers(workers, "--device", place) if workers else {}
    options = {"dtype": torch.bfloat16, "max_grad_norm": 0.5, "data_parallel": True}
    environment = environment | {"GRADWELD_TRANSPORT": transport}
    run_ranks(ranks, both_ways, device, options | {"offload": offload}, environment=environment)


def passes_add_up(rank, device, world_size):
    model, optimizer = build(
        device, True, torch.bfloat16, name="SGD", max_grad_norm=1e9, data_parallel=True
    )
    twin = Model(device, torch.bfloat16)
    sums = [torch.zeros_like(p, dtype=torch.float32) for p in twin.parameters()]
    for each in range(world_size):
        for number in range(3 + each):
            data, spare = batch(twin, 10 * each + number), number == each
            if each == rank:
                model(data, spare=spare).backward()
            twin.zero_grad()
            twin(data, spare=spare).backward()
            for total, p in zip(sums, twin.parameters(), strict=True):
                total += 0 if p.grad is None else p.grad.float() / world_size
    optimizer.step()
    norm = torch.cat([total.flatten() for total in sums]).double().norm().item()
    assert optimizer.last_step.grad_norm == pytest.approx(norm, rel=1e-6)
    for p, start, total in zip(model.parameters(), twin.parameters(), sums, strict=True):
        expected = start.float() - 0.01 * total
        torch.testing.assert_close(optimizer.state[p]["master"], expected, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("world_size", [1, 2])
def test_passes_outside_no_sync_add_up_in_float32(device, world_size):
    run_ranks(world_size, passes_add_up, device, world_size)


def test_reentrant_checkpointing(device):
    results = [outcome(0, device, o, {"reentrant": True, "name": "SGD"}) for o in (True, False)]
    torch.testing.assert_close(results[0][1], results[1][1])


def clearing(rank, device, overlap, set_to_none):
    model, optimizer = build(device, overlap, max_grad_norm=0.5, data_parallel=True)
    for step in range(3):
        model(batch(model, rank), spare=rank == 0).backward()
        (model if step else optimizer).zero_grad(set_to_none)
        if step != 1:
            model(batch(model, 7 + rank), spare=rank == 1).backward()
        if step == 2:
            model.blocks[0].zero_grad()
        optimizer.step()
        model.zero_grad()
    return [optimizer.last_step], model.state_dict(), optimizer.state_dict()["state"]


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_zero_grad_discards_what_was_shipped(device, world_size, set_to_none):
    results = [run_ranks(world_size, clearing, device, o, set_to_none)[0] for o in (True, False)]
    assert_same_bits(*results)


def clear_on_one_rank(rank):
    model, optimizer = build("cpu", True, data_parallel=True)
    model(batch(model, 0)).backward()
    if rank == 1:
        model.zero_grad()
    with pytest.raises(gradweld.InvalidArgumentError, match="zero_grad"):
        optimizer.step()


def test_ranks_must_discard_alike():
    run_ranks(2, clear_on_one_rank)


READERS = {
    "state_dict": lambda model: model.state_dict()["spare.weight"].clone(),
    "data": lambda model: model.spare.weight.data.clone(),
    "list": lambda model: torch.stack([model.spare.weight])[0].detach(),
    "deepcopy": lambda model: copy.deepcopy(model).spare.weight.detach(),
    "save": lambda model: torch.load(saved(model), weights_only=False).spare.weight.detach(),
    "constructor": lambda model: torch.as_tensor(model.spare.weight, dtype=torch.float64),
    "parameter": lambda model: nn.Parameter(model.spare.weight).detach(),
    "vmap": lambda model: torch.vmap(torch.clone)(model.spare.weight),
    "cast": lambda model: model.double().spare.weight.detach().float(),
}


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return file


@pytest.mark.parametrize("reader", [*READERS, "alias", "compiled", "kernel", "collective"])
def test_no_reader_sees_old_weights(device, reader):
    model = nn.Module()
    model.spare = nn.Linear(8, 8, bias=False, device=device)
    model.large = nn.Parameter(torch.zeros(30_000_000, device=device))
    alias = model.spare.weight.detach().zero_()
    compiled = torch.compile(lambda: model.spare.weight * 1, backend="eager", fullgraph=True)
    optimizer = gradweld.optim.SGD(model.parameters(), lr=1.0, offload=True)
    optimizer.attach(model, overlap=True)
    client = gradweld.connect()
    if reader == "kernel":
        model.spare.forward = alias.clone  # As an extension would, it bypasses torch's functions.
    for step in range(1, 3 if reader != "cast" else 2):
        # The weight whose gradient comes first is updated last.
        model.spare.weight.sum().backward()
        model.large.sum().backward()
        optimizer.step()
        if reader == "alias":
            optimizer.synchronize()
        own = {"alias": alias.clone, "compiled": compiled, "kernel": model.spare}
        own["collective"] = lambda: client.all_gather(model.spare.weight).result()
        assert (own[reader]() if reader in own else READERS[reader](model)).eq(-step).all()
    optimizer.synchronize()
    assert {type(p) for p in model.parameters()} == {nn.Parameter}
    assert not any("_compiled_call_impl" in vars(module) for module in model.modules())
    assert torch.tensor is torch._C._VariableFunctions.tensor


def test_a_model_that_is_saved_or_dropped_in_mid_step_keeps_nothing_of_gradweld():
    model = nn.Sequential(nn.Linear(8, 8), nn.GRU(8, 8))
    optimizer = gradweld.optim.SGD(model.parameters())
    optimizer.attach(model, overlap=True)
    for saves in (True, False):
        model(torch.ones(1, 8))[0].sum().backward()
        optimizer.step()
        assert not saves or b"gradweld" not in saved(model).getvalue()
    weight = weakref.ref(model[0].weight)
    del model, optimizer
    gc.collect()
    gc.collect()
    assert weight() is None


def late(rank, overlap):
    model, optimizer = build("cpu", overlap, max_grad_norm=0.5, data_parallel=True)
    if overlap:
        model.blocks[1][1].weight.register_hook(lambda _: time.sleep(1.3 * rank))
    return train(model, optimizer, 1, rank), model.state_dict(), optimizer.state_dict()["state"]


def test_shipments_that_a_late_rank_misses_go_later():
    assert_same_bits(*(run_ranks(3, late, overlap)[0] for overlap in (True, False)))


def read_alone(rank):
    model, optimizer = build("cpu", True, data_parallel=True)
    train(model, optimizer, 1)
    model(batch(model, 0), order=[0, 1, 2] if rank == 0 else []).backward()
    if rank == 0:
        assert optimizer.state_dict()["state"]
    dist.barrier()
    optimizer.step()
    return optimizer.state[model.blocks[0][1].weight]["step"].item()


def test_one_rank_may_read_the_state_while_its_gradients_wait_for_the_others():
    assert run_ranks(2, read_alone) == [2, 2]


def test_rolling_back_while_the_old_state_is_held(device, monkeypatch):
    monkeypatch.setattr(gradweld._offload, "LARGE_BYTES", 1)
    model, optimizer = build(device, True, offload=True)
    train(model, optimizer, 1)
    held = optimizer.state_dict()
    first = copy.deepcopy(held)
    train(model, optimizer, 2)
    optimizer.load_state_dict(first)
    train(model, optimizer, 1)
    assert (held["state"][1]["step"], optimizer.state_dict()["state"][1]["step"]) == (3, 2)


def test_evaluation_takes_torchs_fast_path(device):
    results = []
    for overlap in (True, False):
        torch.manual_seed(0)
        model = nn.TransformerEncoderLayer(64, 4, dropout=0, batch_first=True, device=device)
        x = torch.randn(2, 5, 64, device=device)
        optimizer = gradweld.optim.AdamW(model.parameters(), offload=True)
        optimizer.attach(model, overlap=overlap)
        model(x).square().sum().backward()
        optimizer.step()
        with torch.no_grad():
            results.append(model.eval()(x))
    assert torch.equal(*results)


@pytest.mark.parametrize(
    "use",
    [
        lambda model: nn.utils.clip_grad_norm_(model.parameters(), 1.0),
        lambda model: nn.utils.clip_grad_value_(model.parameters(), 1.0),
        lambda model: model.embedding.grad.data.mul_(0.5),
        lambda model: setattr(model.embedding.grad, "data", model.embedding.data),
        lambda model: model.embedding.grad.detach().norm(),
        lambda model: torch.optim.SGD(model.parameters()).step(),
        lambda model: gradweld.optim.SGD(model.parameters()).step(),
        lambda model: saved(model.embedding.grad),
    ],
)
def test_code_that_needs_a_shipped_gradient_is_told_what_to_do(device, use):
    model, optimizer = build(device, True, max_grad_norm=1.0)
    twin, reference = build(device, False, max_grad_norm=1.0)
    for each in (model, twin):
        each(batch(each, 0)).backward()
    with pytest.raises(gradweld.InvalidArgumentError, match=SHIPPED):
        use(model)
    optimizer.step()
    reference.step()
    assert optimizer.last_step == reference.last_step


def test_a_collective_refuses_a_shipped_gradient():
    model, _optimizer = build("cpu", True)
    model(batch(model, 0)).backward()
    with gradweld.connect() as client, pytest.raises(ValueError, match="shipped"):
        client.all_reduce(model.embedding.grad).result()


def under_ddp(rank):
    model, _optimizer = build("cpu", True)
    wrapper = nn.parallel.DistributedDataParallel(model)
    with pytest.raises(gradweld.InvalidArgumentError, match=SHIPPED):
        wrapper(batch(model, 0), spare=True).backward()
    with pytest.raises(gradweld.InvalidArgumentError, match="data_parallel=True"):
        gradweld.optim.SGD(model.parameters()).attach(wrapper, overlap=True)


def test_a_ddp_wrapper_is_refused():
    run_ranks(1, under_ddp)


def scaled(rank, device, overlap):
    model, optimizer = build(device, overlap, max_grad_norm=0.5, data_parallel=True, fused=True)
    scaler, seen = torch.amp.GradScaler(device, growth_interval=2), []
    for step in range(6):
        loss = model(batch(model, step + rank)) * (torch.inf if (step, rank) == (2, 0) else 1)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        seen.append((scaler.get_scale(), optimizer.last_step.skipped))
    assert [skipped for _, skipped in seen] == [step == 2 for step in range(6)]
    return seen, model.state_dict(), optimizer.state_dict()["state"]


@pytest.mark.parametrize("world_size", [1, 2])
def test_grad_scaler(device, world_size):
    assert_same_bits(*(run_ranks(world_size, scaled, device, o)[-1] for o in (True, False)))


def changing(device, overlap):
    model, optimizer = build(device, overlap, name="SGD", offload=True)
    extra = nn.Parameter(torch.ones(5, device=device))
    seen = train(model, optimizer, 1)
    changes = [
        lambda: optimizer.add_param_group({"params": [extra]}),
        lambda: optimizer.param_groups[0].update(momentum=0.9),
        lambda: setattr(optimizer, "max_grad_norm", 0.1),
        lambda: model.embedding.data.mul_(0.5),
        lambda: optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict())),
        lambda: model.spare.requires_grad_(False),
        model.double,
    ]
    for change in changes:
        change()
        extra.sum().backward()
        seen += train(model, optimizer, 2)
        extra.grad = None
    return seen, model.state_dict(), extra, optimizer.state_dict()["state"]


def test_anything_may_change_between_steps(device):
    assert_same_bits(changing(device, True), changing(device, False))


def test_a_change_that_would_lose_shipped_gradients_is_refused(device):
    model, optimizer = build(device, True)
    model(batch(model, 0)).backward()
    optimizer.param_groups[0]["amsgrad"] = True
    with pytest.raises(gradweld.InvalidArgumentError, match=r"amsgrad.*before backward"):
        optimizer.step()
    optimizer.param_groups[0]["amsgrad"] = False
    optimizer.step()
    assert optimizer.state[model.embedding]["exp_avg"].any()


def uneven(rank, overlap):
    model, optimizer = build("cpu", overlap, max_grad_norm=0.5, data_parallel=True)
    with optimizer.join():
        train(model, optimizer, 3 * rank, rank)
        if rank == 1:
            model(batch(model, 0)).backward()
            model.zero_grad()
            train(model, optimizer, 1)
    dist.barrier()
    return [optimizer.last_step], model.state_dict(), optimizer.state_dict()["state"]


def test_join():
    assert_same_bits(run_ranks(2, uneven, True)[0], run_ranks(2, uneven, False)[1])


def test_zeroed_gradients_keep_an_unused_weight_moving(device):
    results = []
    for overlap in (True, False):
        model, optimizer = build(device, overlap)
        for step in range(3):
            model(batch(model, step), spare=step == 0).backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
        results.append(model.spare.weight)
    assert torch.equal(*results)


def test_an_interrupt_after_the_step_has_begun_waits_for_it(monkeypatch):
    model, optimizer = build("cpu", True)
    twin, reference = build("cpu", False)
    alias = model.blocks[2][3].weight.detach()
    for each in (model, twin):
        each(batch(each, 0)).backward()
    reference.step()
    monkeypatch.setattr(model, "modules", lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        optimizer.step()
    assert torch.equal(alias, twin.blocks[2][3].weight)
    assert model.embedding.grad is None


def test_overlap_that_does_not_fit_stays_off(cluster, monkeypatch):
    cluster.add_workers(1, "--memory", "10MiB")
    monkeypatch.setenv("GRADWELD_ADDRESS", cluster.address)
    model = nn.Linear(1000, 1000)
    optimizer = gradweld.optim.AdamW(model.parameters())
    with pytest.raises(gradweld.OutOfMemoryError, match=r"needs \d+ bytes.*stays off"):
        optimizer.attach(model, overlap=True)
    model(torch.ones(1000)).sum().backward()
    optimizer.step()
    assert model.weight.grad.eq(1).all()


def test_closing_gives_the_model_back(device):
    model, optimizer = build(device, True)
    train(model, optimizer, 1)
    model(batch(model, 0)).backward()
    optimizer.close()
    model(batch(model, 0)).backward()
    assert type(model.embedding.grad) is torch.Tensor


def test_a_lost_worker_is_an_error_where_the_weights_are_needed(cluster, monkeypatch):
    monkeypatch.setenv("GRADWELD_ADDRESS", cluster.add_workers(1)["GRADWELD_ADDRESS"])
    model = nn.Linear(8000, 8000)
    optimizer = gradweld.optim.AdamW(model.parameters())
    optimizer.attach(model, overlap=True)
    model(torch.ones(8000)).sum().backward()
    optimizer.step()
    cluster.workers[0].kill()
    with pytest.raises(gradweld.UnavailableError, match="worker"):
        model(torch.ones(8000)).sum().backward()
        optimizer.step()


@pytest.mark.gpu
def test_gradients_are_freed_on_the_gpu():
    model = nn.Sequential(*(nn.Linear(2048, 2048, device="cuda") for _ in range(64)))
    optimizer = gradweld.optim.AdamW(model.parameters(), offload=True)
    optimizer.attach(model, overlap=True)
    for _ in range(2):
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        model(torch.ones(4, 2048, device="cuda")).sum().backward()
        left, peak = torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()
        optimizer.step()
    assert left - before < 1 << 20
    assert peak - before < sum(p.nbytes for p in model.parameters()) / 2
