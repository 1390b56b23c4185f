"""Fusion as a job sees it. tests/worker/sequencer_test.cc has the cases that need a clock."""

import urllib.request

import pytest
import torch
import torch.distributed as dist

import gradweld
from processes import run_ranks, wait_until


@pytest.fixture
def client():
    with gradweld.connect() as connected:
        yield connected


def of_bytes(count):
    return torch.ones(count, dtype=torch.uint8)


def reasons(client):
    return {k: n for k, n in client.fusion.statistics().total.groups_by_reason.items() if n}


def test_the_defaults():
    assert gradweld.connect().fusion.policy == gradweld.fusion.Policy(
        "size", 25 << 20, 64, 0.01, 256, 256, unified=False, overlap=True, enabled=True
    )


def test_the_environment_sets_the_first_strategy(monkeypatch):
    monkeypatch.setenv("GRADWELD_FUSION", " None ")
    with gradweld.connect() as client:
        handle = client.all_reduce(of_bytes(1000))
        assert client.fusion.pending() == [] and reasons(client) == {"immediate": 1}
        handle.result()


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"strategy": "fast"}, "'fast' is not a fusion strategy"),
        ({"max_bytes": 0}, "max_bytes must be positive"),
        ({"max_bytes": "1 MiB"}, "max_bytes"),
        ({"alignment": 100}, "power of two"),
        ({"max_delay": -1}, "max_delay"),
        ({"bytes": 1}, "no setting 'bytes'"),
    ],
)
def test_a_bad_setting_is_named_and_changes_nothing(client, settings, complaint):
    with pytest.raises((ValueError, TypeError), match=complaint):
        client.fusion.configure(unified=True, **settings)
    assert not client.fusion.policy.unified


def test_operations_get_aligned_offsets_and_can_be_found(client):
    client.fusion.configure(min_bytes=0)
    handles = [client.all_reduce(of_bytes(n), name=str(n)) for n in (100, 50)]
    first, second = client.fusion.pending()
    assert (first.offset, second.offset, first.ready, first.group) == (0, 256, True, None)
    assert (
        client.fusion.find("50").id == second.id != first.id and 0 <= second.age <= first.age < 60
    )
    assert client.fusion.find("other") is None
    statistics = client.fusion.statistics()
    assert (statistics.pending_operations, statistics.pending_bytes) == (2, 150)
    assert not any(handle.done() for handle in handles)
    handles[0].result()
    assert client.fusion.pending() == [] and reasons(client) == {"wait": 1}


def test_size_seals_before_an_overflow_and_a_sealed_group_takes_no_more(client):
    client.fusion.configure(max_bytes=1024, overlap=False)
    handles = [client.all_reduce(of_bytes(n)) for n in (300, 512, 300, 1025, 255, 300)]
    (group,) = client.fusion.ready_groups()
    assert (group.reason, group.bytes, len(group.operations)) == ("size", 1024, 2)
    assert [op.offset for op in client.fusion.pending()] == [0, 512, 0, 512]
    wait_until(lambda: [h.done() for h in handles] == [False, False, False, True, True, False])
    client.fusion.flush()
    total = client.fusion.statistics().total
    assert (total.skipped_large, total.skipped_small, total.flushes) == (1, 1, 1)
    assert (total.operations_submitted, total.bytes_submitted) == (6, 2692)
    assert (total.operations_fused, total.bytes_fused, total.groups) == (4, 1412, 2)
    assert (total.operations_per_group, total.bytes_per_group) == (2, 706)
    assert reasons(client) == {"size": 1, "flush": 1}


def test_count_seals_a_full_group(client):
    client.fusion.configure(strategy="count", max_operations=3)
    handles = [client.all_reduce(of_bytes(1000)) for _ in range(7)]
    assert len(client.fusion.pending()) == 1 and reasons(client) == {"count": 2}
    handles[-1].result()


def test_time_seals_with_no_further_call(client):
    client.fusion.configure(strategy="time")
    handle = client.all_reduce(of_bytes(1000))
    wait_until(handle.done)
    assert reasons(client) == {"time": 1}


def test_a_loop_on_done_ends(client):
    wait_until(client.all_reduce(of_bytes(1000)).done)


def test_flushing_one_collective_leaves_the_others(client):
    handles = [client.all_reduce(of_bytes(1000)), client.all_gather(of_bytes(1000))]
    client.fusion.flush("all_gather")
    assert [op.collective for op in client.fusion.pending()] == ["all_reduce"]
    each = client.fusion.statistics().collectives
    assert (each["all_gather"].flushes, each["all_gather"].groups) == (1, 1)
    assert (each["all_reduce"].flushes, each["all_reduce"].groups) == (0, 0)
    with pytest.raises(ValueError, match="'allreduce' is not a collective"):
        client.fusion.flush("allreduce")
    handles[0].result()


def unified(rank):
    with gradweld.connect() as client:
        client.fusion.configure(unified=True)
        for _ in range(3):
            own = [torch.full([1000], rank + 1.0) for _ in range(3)]
            handles = [
                client.all_reduce(own[0]),
                client.broadcast(own[1], 1),
                client.all_gather(own[2]),
            ]
            client.barrier(name="all are in").result()
            assert [h.result().unique().tolist() for h in handles] == [[3], [2], [1, 2]]
        return client.fusion.statistics()


def test_one_group_carries_different_collectives_and_its_route_is_cached():
    statistics = run_ranks(2, unified)[0]
    assert (statistics.total.groups, statistics.total.operations_per_group) == (3, 3)
    broadcasts = statistics.collectives["broadcast"]
    assert (broadcasts.groups, broadcasts.route_cache_hits, broadcasts.route_cache_misses) == (
        3,
        2,
        1,
    )


def disabling(rank):
    with gradweld.connect() as client:
        if rank == 0:
            accepted = client.all_reduce(torch.ones(1000), name="accepted")
            client.fusion.disable()
            waiting = client.fusion.find("accepted")
            assert (waiting.ready, waiting.missing_ranks, waiting.offset) == (False, [1], None)
        dist.barrier()
        if rank == 1:
            accepted = client.all_reduce(torch.ones(1000), name="accepted")
        with pytest.raises(gradweld.Error, match="fusion is disabled"):
            client.all_reduce(torch.ones(1000)).result()
        assert (accepted.result() == 2).all()
        client.barrier().result()
        client.fusion.enable()
        assert (client.all_reduce(torch.ones(1000)).result() == 2).all()


def test_disabling_refuses_new_work_and_finishes_what_was_accepted():
    run_ranks(2, disabling)


def test_what_is_held_behind_another_operation_counts_as_accepted_and_is_flushed(client):
    values = of_bytes(1000)
    handles = [client.all_reduce(values) for _ in range(3)]
    client.fusion.flush()
    client.fusion.disable()
    [handle.result() for handle in handles]


def test_each_job_has_its_own_and_the_coordinator_shows_it(cluster):
    cluster.add_workers(1)
    with gradweld.connect(cluster.address) as one, gradweld.connect(cluster.address):
        one.fusion.configure(strategy="count")
        one.all_reduce(of_bytes(1000)).result()
        first, second = (job["fusion"] for job in cluster.status()["jobs"])
        assert (first["policy"]["strategy"], first["total"]["groups"]) == ("count", "1")
        assert (second["policy"]["strategy"], second["total"]["groups"]) == ("size", "0")
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        metrics = opener.open(cluster.coordinator.metrics).read().decode()
        assert 'collective_bytes_total{collective="all_reduce",job_id="1"} 1000' in metrics
