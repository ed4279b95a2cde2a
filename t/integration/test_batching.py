"""Which requests run together, when, and how many the worker fetches."""

import time

import pytest

from t.harness.marks import CELERY, across, holds_etas, on
from t.harness.options import NEVER
from t.harness.process import wait_for


def sizes(cluster, **match):
    return [len(batch) for batch in cluster.batches(**match)]


@across("redis/prefork", "*rabbitmq/prefork", "quorum/prefork", "redis/gevent")
def test_default_settings_give_full_batches_to_several_tasks(cluster, pool):
    cluster.configure(transport={"confirm_publish": False})
    options = {"flush_every": 1000, "flush_interval": NEVER, "acks_late": True}
    cluster.worker(pool=pool, concurrency=2, batch=options, other=options)
    for start in range(0, 2000, 250):
        cluster.send("batch", range(start, start + 250), gate="gate")
        cluster.send("other", range(start, start + 250), gate="gate")
    cluster.wait(2000, "start")  # both slots are busy
    cluster.ledger.open_gate()
    cluster.wait(4000)
    for task in ("batch", "other"):
        assert sorted(cluster.batches(task=task)) == [list(range(1000)), list(range(1000, 2000))]
    cluster.assert_nothing_left()


@on("sqs")
def test_sqs_gives_full_batches(cluster):
    cluster.worker(batch={"flush_every": 25, "flush_interval": NEVER, "acks_late": True})
    cluster.send("batch", range(50))
    assert cluster.wait(50) == list(range(50))
    assert sizes(cluster) == [25, 25]
    cluster.assert_nothing_left()


@across("redis/prefork", "rabbitmq/threads", "redis/gevent")
def test_requests_merge_while_the_pool_is_busy_up_to_the_maximum(cluster, pool):
    worker = cluster.worker(pool=pool, batch={"flush_every": 5, "flush_interval": 0})
    cluster.send("plain", [100], gate="gate")
    cluster.wait(1, "start")
    cluster.send("batch", range(8))
    worker.holds(8)
    cluster.ledger.open_gate()
    cluster.wait(9)
    assert cluster.batches(task="batch") == [[0, 1, 2, 3, 4], [5, 6, 7]]
    cluster.assert_nothing_left()


def test_the_interval_runs_from_the_oldest_ready_request(cluster):
    cluster.worker(batch={"flush_interval": 1})
    for n in range(2):
        sent = time.time()
        cluster.send("batch", [n])
        cluster.wait(n + 1)
        assert cluster.ledger.read("start")[n]["at"] >= sent + 1


@across("redis/prefork", "rabbitmq/prefork", "redis/threads", "rabbitmq/gevent", "redis/solo")
def test_batch_and_ordinary_backlogs_share_the_pool(cluster, pool):
    own = cluster.add_queue("batches")
    cluster.send("batch", range(300), {"queue": own}, sleep=0.02)
    cluster.send("plain", range(30), sleep=0.02)
    cluster.worker(pool=pool, batch={"flush_every": 10, "flush_interval": NEVER})
    cluster.wait(330)
    first_half = [entry["task"] for entry in cluster.ledger.read("end")[:30]]
    assert min(first_half.count("batch"), first_half.count("plain")) >= 4
    cluster.assert_nothing_left()


@across("*redis/prefork", "*rabbitmq/prefork", "quorum/prefork")
@holds_etas
def test_buffered_and_eta_requests_block_nothing(cluster, pool):
    worker = cluster.worker(batch={"flush_every": 20, "flush_interval": NEVER})
    cluster.send("batch", range(100, 400), {"countdown": NEVER})
    cluster.send("batch", range(19))
    cluster.send("plain", range(1000, 1010))
    cluster.wait(10)
    assert cluster.batches(task="batch") == []
    cluster.send("batch", [19])
    cluster.wait(30)
    assert cluster.batches(task="batch") == [list(range(20))]
    worker.holds(300)


@on("redis", "rabbitmq", "quorum")
def test_only_batch_queues_get_more_than_celerys_prefetch(cluster):
    own = cluster.add_queue("batches")
    cluster.send("plain", range(30), gate="gate")
    worker = cluster.worker(batch={"flush_every": 50, "flush_interval": NEVER})
    cluster.wait(1, "start")
    wait_for(lambda: len(worker.ask("reserved")) == 4, "Celery's prefetch")
    assert worker.ask("stats")["prefetch_count"] == 4
    cluster.ledger.open_gate()
    cluster.send("batch", [0], {"queue": own})
    cluster.wait(30)
    worker.holds(1)

    cluster.send("plain", range(30), gate="second")
    cluster.send("batch", range(1, 300), {"queue": own})
    wait_for(lambda: len(worker.ask("inflight")) >= 100, "the batch task's budget")
    assert len(worker.ask("inflight")) <= 108
    assert sum(request["name"] == "plain" for request in worker.ask("reserved")) <= 4
    cluster.ledger.open_gate("second")
    cluster.wait(360)
    cluster.assert_nothing_left()


@pytest.mark.parametrize(("broker", "most"), [("redis", 5), ("rabbitmq", 2 * 10 + 4 + 4)])
def test_a_mixed_queue_reserves_a_bounded_number_of_ordinary_tasks(cluster, most):
    worker = cluster.worker(batch={"flush_interval": 0})
    cluster.send("batch", [0])
    cluster.wait(1)
    cluster.send("plain", range(100), gate="gate")
    worker.runs(1)
    wait_for(lambda: len(worker.ask("reserved")) >= 4, "reserved tasks")
    assert len(worker.ask("reserved")) <= most


@on("rabbitmq", "redis")
def test_a_batch_queue_can_be_cancelled_and_added_again(cluster):
    worker = cluster.worker(batch={"flush_every": 20, "flush_interval": NEVER})
    cluster.send("batch", range(20))
    cluster.wait(20)
    assert [queue["name"] for queue in worker.ask("active_queues")] == [cluster.queue]
    worker.ask("cancel_consumer", queue=cluster.queue)
    wait_for(lambda: worker.ask("active_queues") == [], "the cancel")
    cluster.send("batch", range(20, 40))
    wait_for(lambda: cluster.broker.depth(cluster.queue) == 20, "all of them to be queued")
    worker.ask("add_consumer", queue=cluster.queue)
    cluster.wait(40)
    assert sizes(cluster) == [20, 20]
    cluster.assert_nothing_left()


def test_a_cancelled_queue_gives_no_more_messages(cluster):
    other = cluster.add_queue("other")
    worker = cluster.worker(conf={"batches_lease": None})
    worker.ask("cancel_consumer", queue=cluster.queue)
    wait_for(lambda: len(worker.ask("active_queues")) == 1, "the cancel")
    cluster.send("batch", [0])
    cluster.send("plain", [1], {"queue": other})
    assert cluster.wait(1) == [1]
    assert cluster.broker.depth(cluster.queue) == 1


def test_a_bad_option_stops_the_worker_before_it_takes_a_message(cluster):
    cluster.send("batch", [0])
    worker = cluster.worker(batch={"flush_every": "many"}, wait=False)
    assert worker.wait() != 0 or CELERY < (5, 3)  # which ends with 0 after any error
    assert (
        "Task 'batch': flush_every must be a whole number, 1 or more, not 'many'" in worker.logs()
    )
    assert cluster.broker.depth(cluster.queue) == 1


def test_a_batch_never_mixes_keys_and_a_bad_key_fails_alone(cluster, backend):
    cluster.worker(batch={"flush_every": 3, "flush_interval": NEVER, "flush_key": True})
    bad = cluster.send("batch", [100]) + cluster.send("batch", [101], key=["unhashable"])
    for n in range(6):
        cluster.send("batch", [n], key=n % 2)
    cluster.wait(6)
    assert cluster.batches() == [[0, 2, 4], [1, 3, 5]]
    assert [type(r.get(timeout=30, propagate=False)) for r in bad] == [KeyError, TypeError]
    cluster.assert_nothing_left()


@on("redis", "rabbitmq")
def test_part_filled_keys_are_flushed_rather_than_stall_the_worker(cluster):
    cluster.configure(worker_prefetch_multiplier=1)
    worker = cluster.worker(batch={"flush_every": 2, "flush_interval": NEVER, "flush_key": True})
    for n in range(100):
        cluster.send("batch", [n], key=n)
    assert cluster.wait(85) == list(range(85))
    worker.holds(15)
    assert worker.ask("batches")["batch"]["flush_reasons"] == {"crowded": 85}


def test_weight_is_never_overshot_and_a_heavy_request_goes_alone(cluster, backend):
    options = {"flush_every": 100, "flush_interval": NEVER, "flush_weight": 10}
    cluster.worker(batch={**options, "weigh": True}, other={**options, "flush_weight": 2500})
    (bad,) = cluster.send("batch", [100], weight="heavy")
    for n, weight in enumerate([4, 4, 4, 50, 5, 5]):
        cluster.send("batch", [n], weight=weight)
    cluster.send("other", range(3), padding="x" * 1000)
    cluster.wait(8)
    assert cluster.batches(task="batch") == [[0, 1], [2], [3], [4, 5]]
    assert cluster.batches(task="other") == [[0, 1]]
    assert "weigh must return a number" in str(bad.get(timeout=30, propagate=False))
