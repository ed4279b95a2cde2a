"""Order, fairness, coalescing and debounce."""

import itertools
import time

import pytest
from celery import chain, chord

from t.harness.marks import across, on
from t.harness.options import NEVER
from t.harness.process import wait_for

ORDERED = {"flush_key": True, "max_batches_per_key": 1, "flush_interval": 0.1, "acks_late": True}
COALESCED = {"coalesce": True, "flush_interval": NEVER, "acks_late": True}


def in_order(cluster):
    return [number for batch in cluster.batches() for number in batch]


@across("*redis/prefork", "rabbitmq/threads", "redis/gevent")
def test_a_keys_batches_run_one_at_a_time_in_order_while_other_keys_use_other_slots(cluster, pool):
    for n in range(120):
        cluster.send("batch", [n], key=n % 2, sleep=0.1 * (n % 3), do="raise" * (n in (7, 50)))
    cluster.worker(pool=pool, concurrency=4, batch={**ORDERED, "isolate_failures": True})
    cluster.wait(118)
    for key in range(2):
        expected = [n for n in range(key, 120, 2) if n not in (7, 50)]
        assert [n for n in in_order(cluster) if n % 2 == key] == expected
    starts = {run["numbers"][0]: run["at"] for run in cluster.ledger.read("start")}
    spans = sorted(
        (starts[r["numbers"][0]], r["at"], r["numbers"][0] % 2) for r in cluster.ledger.read("end")
    )
    overlaps = {(a[2] == b[2]) for a, b in itertools.combinations(spans, 2) if b[0] < a[1]}
    assert overlaps == {False}
    cluster.assert_nothing_left()


@on("redis", "rabbitmq")
def test_a_blocked_hot_key_does_not_idle_the_pool(cluster):
    cluster.send("batch", range(150), key="hot", gate="gate")
    cluster.send("batch", [1000], key="cold")
    worker = cluster.worker(concurrency=2, batch=ORDERED)
    assert cluster.wait(1) == [1000]
    summary = worker.ask("batches")["batch"]
    assert (summary["keys"], summary["blocked_keys"]) == (1, 1)
    cluster.ledger.open_gate()
    cluster.wait(151)
    assert in_order(cluster) == [1000, *range(150)]


@pytest.mark.parametrize("signal", ["SIGTERM", "SIGKILL"])
@on("rabbitmq", "quorum", "sqs")
def test_order_holds_across_workers_through_a_deploy_and_a_kill(cluster, broker, signal):
    if broker == "sqs":
        cluster.queue += ".fifo"
        cluster.queues = {cluster.queue: {}}
        cluster.configure({"visibility_timeout": 3}, task_default_queue=cluster.queue)
    else:
        cluster.queues[cluster.queue]["x-single-active-consumer"] = True
    options = {**ORDERED, "flush_every": 5, "lease": 3}
    first = cluster.worker(concurrency=2, batch=options)
    for n in range(60):
        gate = {"gate": "gate"} if n >= 20 else {}
        cluster.send("batch", [n], {"MessageGroupId": str(n % 2)}, key=n % 2, **gate)
    wait_for(lambda: any(n >= 20 for n in cluster.numbers("start")), "the gate")
    cluster.worker(concurrency=2, batch=options)
    cluster.ledger.open_gate("gate-w2")
    first.kill(signal)
    if signal == "SIGTERM":
        first.wait_for_log("Warm shutdown")
        time.sleep(1)  # in which the other worker must not overtake it
        cluster.ledger.open_gate()
    first.wait()
    assert cluster.wait(60) == list(range(60))
    assert sorted(in_order(cluster), key=lambda n: n % 2) == [*range(0, 60, 2), *range(1, 60, 2)]
    assert cluster.numbers(worker="w2")


def test_a_hand_back_on_redis_keeps_the_order(cluster):
    options = {**ORDERED, "reschedule_on_shutdown": True, "shutdown_grace": 0.5}
    cluster.send("batch", range(100), key="a", gate="gate")
    first = cluster.worker(concurrency=2, batch=options)
    cluster.wait(1, "start")
    first.kill("SIGTERM")
    first.wait()
    cluster.ledger.open_gate()
    cluster.worker(concurrency=2, batch=options)
    cluster.wait(100)
    assert in_order(cluster) == list(range(100))


def test_keys_that_are_due_take_turns(cluster):
    cluster.send("batch", range(300), key="hot", gate="gate")
    cluster.send("batch", [1000], key="cold")
    conf = {"batches_auto_prefetch": False, "worker_prefetch_multiplier": 400}
    worker = cluster.worker(
        conf=conf, batch={"flush_key": True, "flush_interval": 0.2, "acks_late": True}
    )
    worker.holds(301)
    wait_for(lambda: min(each["age"] for each in worker.ask("inflight")) > 0.2, "its interval")
    cluster.ledger.open_gate()
    cluster.wait(301)
    assert cluster.batches().index([1000]) <= 2


@across("*redis/prefork", "rabbitmq/threads", "redis/gevent", "redis/solo")
def test_only_the_newest_runs_and_the_others_share_its_outcome(cluster, backend, pool):
    def call(number, doc, do="succeed"):
        return cluster.app.signature("batch", (number,), {"doc": doc, "do": do})

    linked = chain(call(1, "a"), cluster.app.signature("plain"))()
    total = chord([call(2, "a"), call(3, "a")])(cluster.app.signature("plain"))
    failed = [call(4, "b").delay(), call(5, "b", "fail").delay()]
    stored = [call(6, "c").delay(), call(7, "c", "store").delay()]
    call(8, "d").delay()
    cluster.worker(pool=pool, batch={"flush_every": 4, **COALESCED})
    assert (linked.get(timeout=30), total.get(timeout=30)) == (12, 12)
    assert [str(result.get(timeout=30, propagate=False)) for result in failed] == ["bad 5"] * 2
    assert [result.get(timeout=30) for result in stored] == [14, 14]
    assert cluster.batches(task="batch") == [[3, 5, 7, 8]]
    cluster.assert_nothing_left()


@pytest.mark.parametrize("do", ["flaky", "kill-once"])
def test_replaced_requests_outlast_a_retry_and_a_crash(cluster, backend, do):
    results = cluster.send("batch", range(3), doc="a", do=do)
    options = {"autoretry_for": True, "default_retry_delay": 0, "reject_on_worker_lost": True}
    cluster.worker(conf={"worker_lost_wait": 0.1}, batch={**COALESCED, "debounce": 1, **options})
    values = [result.get(timeout=30) for result in results]
    assert cluster.batches("start")[0] == [2]
    if do == "flaky":  # what has come back replaces nothing, and the newest still runs last
        assert (values, cluster.batches()[-1][-1]) == ([0, 2, 4], 2)
    else:
        assert (values, cluster.batches()) == ([4, 4, 4], [[2]])
    cluster.assert_nothing_left()


def test_isolation_keeps_replaced_requests_with_the_newest(cluster, backend):
    good = cluster.send("batch", range(2), doc="a", do="succeed")
    bad = cluster.send("batch", [2, 3], doc="b", do="raise")
    cluster.send("batch", [4], doc="c")
    cluster.worker(batch={**COALESCED, "flush_every": 3, "isolate_failures": True})
    assert [result.get(timeout=30) for result in good] == [2, 2]
    assert [str(result.get(timeout=30, propagate=False)) for result in bad] == ["bad 3"] * 2
    cluster.assert_nothing_left()
    assert set(cluster.numbers("start")) == {1, 3, 4}


@on("redis", "rabbitmq")
def test_a_hand_back_returns_replaced_requests_in_their_order(cluster, backend):
    first = cluster.worker(batch={**COALESCED, "flush_every": 2})
    results = cluster.send("batch", range(3), doc="a", do="succeed")
    first.holds(3)
    assert first.ask("batches")["batch"]["coalesced"] == 2
    first.kill("SIGTERM")
    first.wait()
    cluster.worker(batch={**COALESCED, "flush_every": 3})
    assert [result.get(timeout=30) for result in results] == [0, 2, 4]
    assert cluster.batches() == [[0, 1, 2]]
    cluster.assert_nothing_left()


def test_a_revoke_runs_the_next_newest(cluster, backend):
    worker = cluster.worker(batch={**COALESCED, "flush_every": 2})
    results = cluster.send("batch", range(3), doc="a", do="succeed")
    worker.holds(3)
    worker.ask("revoke", task_id=results[2].id)
    cluster.send("batch", [9], doc="b")
    assert [result.get(timeout=30) for result in results[:2]] == [2, 2]
    wait_for(results[2].ready)
    assert (cluster.batches(), results[2].state) == ([[1, 9]], "REVOKED")
    cluster.assert_nothing_left()


@on("redis", "rabbitmq")
def test_a_flood_of_one_value_stays_within_the_room_and_is_flushed(cluster):
    cluster.configure(transport={"confirm_publish": False})
    cluster.send("batch", range(1000), doc="a", gate="gate")
    worker = cluster.worker(batch={**COALESCED, "flush_every": 5, "flush_interval": 1})
    cluster.wait(1, "start")
    assert len(worker.ask("inflight")) < 2 * 160 + 50
    cluster.ledger.open_gate()
    wait_for(lambda: 999 in cluster.numbers(), "the last")
    assert len(cluster.batches()) < 30
    cluster.assert_nothing_left()


def test_quick_updates_make_one_run_once_they_stop(cluster):
    worker = cluster.worker(batch={**COALESCED, "flush_key": True, "debounce": 2})
    sent = []
    for number in range(15):
        sent.append(time.time())
        cluster.send("batch", [number], key="index", doc="a")
        time.sleep(0.2)
    wait_for(lambda: [14] in cluster.batches(), "the last")
    for run in cluster.ledger.read("start"):  # one, unless a stall has made a pause of 2 s
        assert run["at"] >= sent[run["numbers"][-1]] + 2
    worker.wait_for_log("flushed by debounce")
    cluster.assert_nothing_left()


def test_a_bad_value_to_coalesce_by_fails_alone(cluster, backend):
    cluster.worker(batch={**COALESCED, "flush_every": 1})
    missing, unhashable = cluster.send("batch", [0]) + cluster.send("batch", [1], doc=[])
    assert cluster.send("batch", [2], doc="a", do="succeed")[0].get(timeout=30) == 4
    errors = [result.get(timeout=30, propagate=False) for result in (missing, unhashable)]
    assert list(map(type, errors)) == [KeyError, TypeError]
    cluster.assert_nothing_left()


def test_a_batch_whose_results_were_not_stored_runs_again_before_the_next(cluster, backend):
    cluster.send("batch", range(60), key="a", do="succeed")
    backend.client.config_set("maxmemory", 1)
    try:
        cluster.worker(concurrency=2, batch=ORDERED).wait_for_log("10 unrecorded", 2)
    finally:
        backend.client.config_set("maxmemory", 0)
    wait_for(lambda: 59 in cluster.numbers(), "the last")
    cluster.assert_nothing_left()
    firsts = [batch[0] for batch in cluster.batches()]
    assert firsts == sorted(firsts)


@on("rabbitmq", "quorum")
def test_order_holds_through_a_wait_near_the_consumer_timeout(cluster):
    cluster.send("plain", [-1], gate="gate")  # a batch would be ended at the timeout
    cluster.send("batch", range(600), key="a")
    worker = cluster.worker(conf={"batches_consumer_timeout": 3}, batch=ORDERED)
    wait_for(lambda: worker.ask("inflight"), "the first to arrive")
    since = time.monotonic()

    def all_came_again():
        waited = time.monotonic() - since
        return max((each["age"] for each in worker.ask("inflight")), default=waited) < waited

    wait_for(all_came_again, "those that wait to be requeued")
    cluster.ledger.open_gate()
    cluster.wait(601)
    assert in_order(cluster) == list(range(-1, 600))


@on("rabbitmq")
def test_a_request_that_was_handed_back_does_not_replace_a_newer_one(cluster):
    options = {**COALESCED, "isolate_failures": True}
    first = cluster.worker(batch=options)
    cluster.send("batch", [1], doc="a")
    first.holds(1)
    first.kill("SIGTERM")
    first.wait()
    cluster.send("batch", [2], doc="a")
    cluster.worker(batch={**options, "debounce": 2})
    assert cluster.wait(1) == [2]
