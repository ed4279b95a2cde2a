"""A worker holds only what it can soon run."""

import pytest

from t.harness.marks import across, on
from t.harness.options import NEVER
from t.harness.process import wait_for


def settled_count(cluster, worker, sent):
    """Return how many the worker holds, once it has stopped taking more."""
    counts = []

    def steady():
        counts.append((len(worker.ask("inflight")), cluster.broker.depth(cluster.queue)))
        return len(counts) > 5 and len(set(counts[-5:])) == 1 and sum(counts[-1]) == sent

    wait_for(steady, "the worker to stop fetching")
    return counts[-1][0]


@on("redis", "rabbitmq", "quorum")
def test_the_room_for_keys_does_not_fill_with_full_batches(cluster):
    for number in range(300):
        cluster.send("batch", [number], key=number % 3, gate="gate")
    worker = cluster.worker(batch={"flush_key": True, "flush_interval": NEVER, "acks_late": True})
    cluster.wait(10, "start")
    assert settled_count(cluster, worker, 300) <= 55
    cluster.ledger.open_gate()
    assert cluster.wait(300) == list(range(300))
    assert set(map(len, cluster.batches())) == {10}
    cluster.assert_nothing_left()


@on("redis", "rabbitmq")
def test_one_flooded_task_among_many_holds_about_its_own_budget(cluster):
    worker = cluster.worker(module="t.integration.apps.many")
    for n in range(20):
        cluster.send(f"batch{n}", [n])
    cluster.wait(20)
    worker.holds(0)
    cluster.send("batch0", range(20, 520), gate="gate")
    cluster.wait(21, "start")
    assert settled_count(cluster, worker, 500) <= 30
    cluster.ledger.open_gate()
    assert cluster.wait(520) == list(range(520))


@on("redis", "rabbitmq", "quorum")
def test_large_messages_stop_the_fetching_and_are_flushed_early(cluster):
    cluster.send("batch", range(60), gate="gate", padding="x" * 200_000)
    options = {"flush_every": 1000, "flush_interval": NEVER, "acks_late": True}
    worker = cluster.worker(conf={"batches_buffer_bytes": 1_000_000}, batch=options)
    cluster.wait(1, "start")
    assert settled_count(cluster, worker, 60) <= 25
    cluster.ledger.open_gate()
    cluster.wait(55)
    assert set(worker.ask("batches")["batch"]["flush_reasons"]) == {"memory"}


@on("rabbitmq")
def test_a_window_shrinks_when_the_messages_grow(cluster):
    options = {"flush_every": 50, "flush_interval": 0.1, "acks_late": True}
    worker = cluster.worker(conf={"batches_buffer_bytes": 1_000_000}, batch=options)
    cluster.send("batch", range(50))
    cluster.wait(50)
    worker.holds(0)
    cluster.send("batch", range(50, 150), gate="gate", padding="x" * 200_000)
    assert settled_count(cluster, worker, 100) < 60
    cluster.ledger.open_gate()
    assert cluster.wait(150) == list(range(150))
    cluster.assert_nothing_left()


@pytest.mark.parametrize("most", [None, 1])
@across("redis/gevent", "rabbitmq/threads")
def test_max_batches_limits_the_overlap_of_which_the_worker_warns_once(cluster, pool, most):
    cluster.send("batch", range(300), sleep=0.2)
    options = {"flush_every": 50, "max_batches": most, "acks_late": True}
    conf = {"worker_prefetch_multiplier": 1}
    worker = cluster.worker(pool=pool, concurrency=20, conf=conf, batch=options)
    assert cluster.wait(300) == list(range(300))
    starts, ends = ([run["at"] for run in cluster.ledger.read(e)] for e in ("start", "end"))
    assert all(end <= start for end, start in zip(ends, starts[1:], strict=False)) == bool(most)
    assert worker.logs().count("set max_batches=1") == (not most)
    cluster.assert_nothing_left()


@on("redis", "rabbitmq")
def test_the_prefetch_follows_max_batches(cluster):
    cluster.send("batch", range(300), gate="gate")
    options = {"max_batches": 2, "acks_late": True}
    conf = {"worker_prefetch_multiplier": 1}
    worker = cluster.worker(pool="threads", concurrency=8, conf=conf, batch=options)
    cluster.wait(20, "start")
    assert 30 <= settled_count(cluster, worker, 300) <= 46
    assert len(cluster.batches("start")) == 2
