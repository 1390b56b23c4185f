"""The client's collectives. tests/client crosses them with transports and strategies."""

import functools
import os
import random
import subprocess
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist

import gradweld
from processes import run_ranks

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
OPS = {
    "sum": torch.add,
    "min": torch.minimum,
    "max": torch.maximum,
    "product": torch.mul,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}


def noise(seed, shape, dtype=torch.float32, device="cpu"):
    generator = torch.Generator().manual_seed(seed)
    if dtype.is_floating_point or dtype.is_complex:
        wide = torch.complex128 if dtype.is_complex else torch.float64
        return torch.randn(shape, generator=generator, dtype=wide).to(device, dtype)
    values = torch.randint(-100, 100, shape, generator=generator)
    return (values > 0 if dtype == torch.bool else values).to(device, dtype)


def reduced(op, tensors):
    dtype = tensors[0].dtype
    wide = torch.float32 if dtype in FLOATS[:2] else dtype
    if op != "avg":
        return functools.reduce(OPS[op], [t.to(wide) for t in tensors]).to(dtype)
    total = sum(t.to(torch.int64 if dtype in INTEGERS else wide) for t in tensors)
    return total.div(len(tensors), rounding_mode="trunc" if dtype in INTEGERS else None).to(dtype)


def every_dtype_and_reduction(rank, device):
    with gradweld.connect() as client:
        cases = [(dtype, op) for dtype in INTEGERS for op in [*OPS, "avg"]]
        cases += [(dtype, op) for dtype in FLOATS for op in ("sum", "avg", "min", "max", "product")]
        cases += [(torch.bool, op) for op in OPS] + [(torch.complex64, "sum")]
        for dtype, op in cases:
            for count in (37, 70_001):
                terms = [noise(r, [count], dtype) for r in range(client.world_size)]
                if dtype in FLOATS:
                    terms[-1][5] = torch.nan
                result = client.all_reduce(terms[rank].to(device, copy=True), op).result().cpu()
                exactly = {"rtol": 0, "atol": 0, "equal_nan": True, "msg": f"{dtype} {op}"}
                torch.testing.assert_close(result, reduced(op, terms), **exactly)
        for dtype in (torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.uint16, torch.complex128):
            own = torch.full([4, 16], rank, dtype=torch.uint8, device=device).view(dtype)
            stacked = client.all_gather(own).result().view(torch.uint8)
            assert stacked.flatten(1).unique(dim=1).flatten().tolist() == [0, 1, 2]


def test_every_dtype_and_reduction_gives_torchs_bits(device):
    run_ranks(3, every_dtype_and_reduction, device)


def every_collective(rank, device):
    with gradweld.connect() as client:
        n, root = client.world_size, client.world_size // 2
        for count in (0, 1, 513, 150_001):
            every = torch.stack([noise(r, [n, count], device=device) for r in range(n)])
            own, total = every[rank].clone(), reduced("sum", list(every))
            pairs = [
                (client.all_reduce(own.clone()), total),
                (client.reduce(own.clone(), root), total if rank == root else own),
                (client.broadcast(own.clone(), root), every[root]),
                (client.all_gather(own), every),
                (client.gather(own, root), every if rank == root else None),
                (client.reduce_scatter(own), total[rank : rank + 1]),
                (client.reduce_scatter(list(own)), total[rank]),
                (client.scatter(list(own), root), every[root, rank]),
                (client.all_to_all(own), every[:, rank]),
                (client.barrier(), None),
            ]
            if n > 1:
                pairs.append((client.send(own, (rank + 1) % n), None))
                pairs.append((client.recv(torch.empty_like(own)), every[rank - 1]))
                assert pairs[-1][0].source() == (rank - 1) % n
            for index, (handle, expected) in enumerate(pairs):
                torch.testing.assert_close(
                    handle.result(), expected, rtol=0, atol=0, msg=str(index)
                )
            assert torch.equal(own, every[rank])


@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 7])
def test_every_collective(ranks, device):
    run_ranks(ranks, every_collective, device)


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_every_collective_through_daemons(cluster, transport, device):
    environment = cluster.add_workers(2) | {"GRADWELD_TRANSPORT": transport}
    run_ranks(3, every_collective, device, environment=environment)


def test_the_cpp_example_shares_a_job_with_a_python_client(cluster):
    cluster.add_workers(1)
    command = [Path(__file__).parents[2] / "build/examples/all_reduce", cluster.address, "1", "2"]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as example,
        gradweld.connect(cluster.address, job="cpp-example", world_size=2) as client,
    ):
        assert (
            client.all_reduce(torch.full([1000], 4.0), "avg", name="values").result() == 2.5
        ).all()
        assert example.communicate()[0] == "2.5\n"


def uneven_parts(rank):
    with gradweld.connect() as client:
        for scale in (1, 30_000):
            parts = [noise(r, [r * scale, 2]) for r in range(3)]
            gathered = client.all_gather(parts[rank], [torch.empty_like(p) for p in parts]).result()
            assert all(map(torch.equal, gathered, parts))
            assert torch.equal(client.reduce_scatter(parts, "max").result(), parts[rank])

            rows = [[(s + 2 * d) % 3 * scale for d in range(3)] for s in range(3)]
            sent = [noise(s, [sum(rows[s]), 2]) for s in range(3)]
            splits = {"input_splits": rows[rank], "output_splits": [row[rank] for row in rows]}
            expected = torch.cat([sent[s].split(rows[s])[rank] for s in range(3)])
            assert torch.equal(client.all_to_all(sent[rank], **splits).result(), expected)


def test_parts_may_differ_in_size():
    run_ranks(3, uneven_parts)


def awkward_tensors(rank, device):
    with gradweld.connect() as client:
        views = [
            lambda t: t.transpose(0, 2),
            lambda t: t[:, 1::3],
            lambda t: t[1, :, 5],
            lambda t: t[2, 3, 4],
            lambda t: t[:0],
        ]
        for view in views:
            own, other = (noise(r, [5, 70, 90], device=device) for r in (rank, 1 - rank))
            expected = own.clone()
            view(expected).add_(view(other))
            client.all_reduce(view(own)).result()
            assert torch.equal(own, expected)

        columns = torch.ones(100, 2, device=device)
        handles = [client.all_reduce(columns[:, i], name=str(i)) for i in (rank, 1 - rank)]
        mixed = [noise(1, [3], dtype, device) for dtype in (torch.int8, torch.float64, torch.half)]
        expected = [t * 2 for t in mixed]
        handles.append(client.all_reduce([*mixed, mixed[0]]))
        [handle.result() for handle in handles]
        assert all(map(torch.equal, mixed, expected)) and (columns == 2).all()

        for lazy in (torch.tensor([1j]).conj(), torch.tensor([1j]).conj().imag):
            with pytest.raises(gradweld.InvalidArgumentError, match="resolve_conj"):
                client.all_gather(lazy).result()

        first, second = (noise(r, [300, 300], device=device) for r in range(2))
        unlike = second.t().contiguous().t() if rank else first.clone()
        client.all_reduce(unlike)
        assert torch.equal(client.all_reduce(unlike).result(), 2 * (first + second))
        twice = noise(rank, [2_000_000], device=device)
        total = noise(0, [2_000_000], device=device) + noise(1, [2_000_000], device=device)
        assert torch.equal(client.reduce_scatter([twice, twice], out=twice).result(), total)

        for count in (4, 200_000):
            every = torch.stack([noise(r, [2, count], device=device) for r in range(2)])
            own = every[rank].clone()
            assert torch.equal(client.all_to_all(own, own).result(), every[:, rank])
            for place in (rank, 1 - rank):
                own[place] = every[rank, 0]
                assert torch.equal(client.all_gather(own[place], own).result(), every[:, 0])


def test_strided_empty_mixed_and_overlapping_tensors(device):
    run_ranks(2, awkward_tensors, device)


def numpy_arrays(rank):
    with gradweld.connect() as client:
        values = np.arange(12, dtype=np.uint32).reshape(3, 4) + rank
        client.all_reduce(values[::-1, ::2], "max").result()
        assert values[0].tolist() == [1, 1 + rank, 3, 3 + rank]
        values.flags.writeable = False
        assert client.all_gather(values).result()[:, 0, 1].tolist() == [1, 2]
        with pytest.raises(gradweld.InvalidArgumentError, match="read-only"):
            client.all_reduce(values).result()
        either = np.ones(3, np.float16) if rank else torch.ones(3, dtype=torch.float16)
        assert client.all_reduce(either).result().tolist() == [2, 2, 2]
        for wrong in (np.array(["a"]), np.ones(2, ">f4"), [1.0], "text"):
            with pytest.raises(TypeError, match="expected a tensor"):
                client.all_reduce(wrong)


def test_numpy_arrays():
    run_ranks(2, numpy_arrays)


def average_of_60000(rank):
    with gradweld.connect() as client:
        tensors = [torch.full([n], 60000, dtype=torch.float16) for n in (4, 500_000)]
        return [client.all_reduce(t, "avg").result().unique().item() for t in tensors]


def test_a_float16_average_does_not_overflow():
    assert run_ranks(4, average_of_60000) == [[60000, 60000]] * 4


def in_any_order(rank):
    with gradweld.connect() as client:
        tensors = {f"t{i}": torch.full([1 + 37 * i * i], float(i)) for i in range(60)}
        names = random.Random(rank).sample(list(tensors), len(tensors))
        handles = [client.all_reduce(tensors[name], name=name) for name in names * 2]
        [handle.result() for handle in handles]
        return [t.unique().item() for t in tensors.values()]


def test_named_operations_may_come_in_any_order():
    assert run_ranks(3, in_any_order) == [[9 * i for i in range(60)]] * 3


def mismatches(rank, count):
    with gradweld.connect() as client:
        odd, messages = rank == 2, []
        same = functools.partial(torch.ones, count, 6)
        other = torch.ones(6, count) if odd else same()
        for tensor, submit in [
            (other, lambda t: client.all_reduce(t, name="layer3.weight")),
            (same(dtype=torch.int32 if odd else None), client.all_reduce),
            (same(), client.broadcast if odd else client.all_reduce),
            (same(), lambda t: client.all_reduce(t, "max" if odd else "sum")),
            (same(), lambda t: client.reduce(t, root=int(odd))),
            (same(), lambda t: client.broadcast(t, root=3 * odd)),
            (same(), lambda t: client.all_reduce(t, "bor")),
            (same(), lambda t: client.all_gather(t, torch.empty(3 - odd, count, 6))),
            (other, client.all_gather),
        ]:
            assert (client.all_reduce(same()).result() == 3).all()
            dist.barrier()
            with pytest.raises(gradweld.InvalidArgumentError) as caught:
                submit(tensor).result(timeout=10)
            assert (tensor == 1).all()
            messages.append(str(caught.value).replace(str(count), "N"))
        return messages


@pytest.mark.parametrize("count", [7, 70_000])
def test_ranks_that_disagree_all_see_both_sides_and_go_on(count):
    first, *others = run_ranks(3, mismatches, count)
    assert others == [first, first] or others[0][:6] == others[1][:6] == first[:6]
    expected = [
        'all_reduce "layer3.weight": rank 0 sent float32[N,6] but rank 2 sent float32[6,N]. '
        "Every rank must pass the same shape and dtype.",
        "rank 0 sent float32[N,6] but rank 2 sent int32[N,6]",
        "rank 0 called all_reduce but rank 2 called broadcast",
        "rank 0 asked for sum but rank 2 asked for max",
        "rank 0 gave root 0 but rank 2 gave root 1",
        "on rank 2: there is no rank 3",
        "bor is not defined for float32",
        "on rank 2: float32[2,N,6] does not hold 3 parts of float32[N,6]",
        "all_gather: rank 0 sent float32[N,6] but rank 2 sent float32[6,N]",
    ]
    for message, part in zip(first, expected, strict=True):
        assert part in message


def unlike_parts(rank):
    with gradweld.connect() as client:
        with pytest.raises(gradweld.InvalidArgumentError, match=r"float32\[2\] but .* float64"):
            client.reduce_scatter([torch.ones(2), torch.ones(2).double()]).result()
        frozen = np.broadcast_to(np.ones(1), [1])
        with pytest.raises(gradweld.InvalidArgumentError, match=r"on rank 1: .* read-only"):
            (client.recv(frozen, 0) if rank else client.send(frozen, 1)).result(timeout=10)


def test_a_fault_in_one_part_or_at_one_end_is_an_error_on_both_ranks():
    run_ranks(2, unlike_parts)


def far_ahead(rank):
    with gradweld.connect() as client:
        values = torch.arange(60_000.0).view(-1, 1) * (1 - rank)
        sends = [client.send(value, 1) for value in values] if rank == 0 else []
        client.barrier(name="all are sent").result()
        recvs = [client.recv(value, None if i % 2 else 0) for i, value in enumerate(values) if rank]
        [handle.result() for handle in sends + recvs]
        return torch.equal(values.flatten(), torch.arange(60_000.0))


def test_sends_far_ahead_of_their_receiver_arrive_in_order():
    assert run_ranks(2, far_ahead) == [True, True]


def one_is_late(rank, log):
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), 2)
    with gradweld.connect() as client:
        if rank == 1:
            dist.barrier()
        with pytest.raises(gradweld.DeadlineError) as caught:
            client.all_reduce(torch.ones(1), name="loss").result()
        if rank != 1:
            dist.barrier()
        return str(caught.value), client.all_reduce(torch.ones(1), name="loss").result().item()


def test_a_missing_rank_is_named_in_a_warning_and_then_in_the_error(tmp_path):
    log = tmp_path / "log"
    log.touch()
    for message, after in run_ranks(3, one_is_late, log, environment={"GRADWELD_TIMEOUT": "4s"}):
        assert message.startswith('all_reduce "loss"') and "for rank 1" in message and after == 3
    assert any("has waited 2" in line and "for rank 1" in line for line in log.open())


def one_goes(rank, how):
    with gradweld.connect() as client:
        client.barrier().result()
        if rank == 1:
            return os.kill(os.getpid(), 9) if how == "killed" else None
        return client.all_reduce(torch.ones(100_000)).result()


@pytest.mark.parametrize("how", ["killed", "left"])
def test_a_rank_that_has_gone_is_named(how):
    results = run_ranks(3, one_goes, how, raises=True)
    for error in results[::2]:
        assert isinstance(error, gradweld.UnavailableError) and "rank 1" in str(error)


def overtaking(rank):
    with gradweld.connect() as client:
        large = client.all_reduce(torch.ones(100 << 20), name="large", priority=1)
        while (found := client.fusion.find("large")) and not found.ready:
            time.sleep(0.001)
        client.all_reduce(torch.ones(100_000), name="urgent").result()
        overtaken = not large.done()
        return overtaken and bool((large.result() == 2).all())


def test_a_large_transfer_does_not_hold_up_an_urgent_one():
    assert run_ranks(2, overtaking, environment={"GRADWELD_TRANSPORT": "tcp"}) == [True, True]


def ever_new_shapes(rank):
    with gradweld.connect() as client:
        values, sizes = torch.zeros(100_000), []
        for count in range(1, 60_001):
            client.all_reduce(values[:count], name=str(count)).result()
            if count % 30_000 == 0:
                sizes.append(psutil.Process().memory_info().rss)
        return sizes[1] - sizes[0]


def test_caches_stay_bounded_when_shapes_and_names_never_repeat():
    # Were they kept, the later Routes alone would take 100 MiB.
    assert max(run_ranks(2, ever_new_shapes)) < 30 << 20


def dropped(rank):
    with gradweld.connect() as client:
        if rank == 1:
            dist.barrier()
        client.all_reduce(torch.ones(300_000))
        litter = [torch.zeros(300_000) for _ in range(4)]
        if rank == 0:
            dist.barrier()
        client.barrier().result()
        return any(each.any() for each in litter)


def test_a_dropped_handle_keeps_its_tensors_alive():
    assert run_ranks(2, dropped) == [False, False]
