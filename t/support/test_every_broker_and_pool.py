"""The manual's support table: one short test of each feature, on each broker and pool."""

import time
from functools import partial

from celery import chain, chord

from t.harness.marks import across
from t.harness.options import NEVER, both
from t.harness.process import wait_for

BROKERS = "redis", "rabbitmq", "quorum", "sqs"
POOLS = "prefork", "threads", "gevent", "eventlet", "solo"
#: Celery has no remote control on SQS, which has no lasting connection either.
CONNECTED = BROKERS[:3]
#: The solo pool hears nothing while a body runs.
CONCURRENT = POOLS[:4]


def each(brokers=BROKERS, pools=POOLS):
    return across(*(f"{broker}/{pool}" for broker in brokers for pool in pools))


acking_late = partial(both, acks_late=True)


def values(results):
    return [repr(result.get(timeout=60, propagate=False)) for result in results]


@each()
def test_batches_fill_past_celerys_prefetch_and_follow_keys_and_weights(cluster, pool):
    by_size = {"flush_every": 25, "flush_interval": NEVER, "acks_late": True}
    by_key = {**by_size, "flush_key": True, "weigh": True, "flush_weight": 6}
    cluster.worker(pool=pool, batch=by_size, other=by_key)
    cluster.send("batch", range(50))
    cluster.wait(50)
    assert list(map(len, cluster.batches())) == [25, 25]
    for n in range(6):
        cluster.send("other", [n], key=n % 2, weight=2)
    cluster.wait(56)
    assert sorted(map(sorted, cluster.batches(task="other"))) == [[0, 2, 4], [1, 3, 5]]
    cluster.assert_nothing_left()


@each()
def test_results_failures_retries_isolation_and_canvas(cluster, backend, pool):
    options = {"acks_late": True, "autoretry_for": True, "default_retry_delay": 0}
    isolating = {**options, "flush_every": 4, "flush_interval": NEVER, "isolate_failures": True}
    cluster.worker(pool=pool, batch={**options, "flush_interval": 0.05}, other=isolating)
    asks = enumerate(["succeed", "raise", "fail", "succeed"])
    results = [cluster.send("other", [n], do=do)[0] for n, do in asks]
    assert values(results) == ["0", "ValueError('bad 1')", "ValueError('bad 2')", "6"]
    assert values(cluster.send("batch", [7], do="flaky")) == ["14"]
    assert cluster.numbers("start", task="batch") == [7, 7, 7]

    def step(*args):
        return cluster.app.signature("batch", args, {"do": "succeed"})

    assert values([chain(step(1), step())(), chord([step(1), step(2)], step())()]) == ["4", "6"]
    cluster.assert_nothing_left()


@each()
def test_an_async_body(cluster, backend, pool):
    cluster.worker(pool=pool, module="t.integration.apps.async_app", batch={"flush_every": 1})
    assert values(cluster.send("batch", range(2))) == ["[0, 0, False]", "[1, 0, False]"]
    cluster.assert_nothing_left()


@each(pools=["prefork", "gevent"])
def test_a_hard_time_limit(cluster, backend, pool):
    cluster.worker(pool=pool, **acking_late())
    hung = cluster.send("batch", range(2), {"time_limit": 1}, gate="never")
    assert values(hung) == ["TimeLimitExceeded(1)"] * 2
    assert values(cluster.send("batch", range(2), do="succeed")) == ["0", "2"]
    cluster.assert_nothing_left()


@each(CONNECTED, CONCURRENT)
def test_terminating_a_request(cluster, backend, pool):
    worker = cluster.worker(pool=pool, **acking_late())
    revoked, kept = cluster.send("batch", range(2), do="succeed", gate="gate")
    cluster.wait(2, "start")
    worker.ask("revoke", task_id=revoked.id, terminate=True)
    worker.holds(1)
    cluster.ledger.open_gate()
    assert (values([kept]), revoked.state) == (["2"], "REVOKED")
    cluster.assert_nothing_left()


@each(CONNECTED)
def test_reconnecting(cluster, proxy, pool):
    worker = cluster.worker(pool=pool, conf=cluster.behind(proxy), **acking_late())
    cluster.send("batch", [0])
    worker.holds(1)
    worker.reconnect(proxy.cut)
    cluster.send("batch", [1])
    assert cluster.wait(2) == [0, 1]
    cluster.assert_nothing_left()


@each()
def test_unstarted_work_is_handed_back(cluster, pool):
    cluster.configure(transport={"visibility_timeout": 3600})
    worker = cluster.worker(pool=pool, **acking_late())
    cluster.send("batch", [0])
    cluster.send("single", [1], {"countdown": NEVER})
    wait_for(lambda: cluster.broker.held(cluster.queue) == 2, "the worker to take them")
    cluster.send("plain", [2])  # once this has run, the worker has seen the others
    cluster.wait(1)
    worker.kill("SIGTERM")
    assert worker.wait() == 0
    assert cluster.numbers("rescheduled") == [0, 1]
    wait_for(lambda: cluster.broker.depth(cluster.queue) == 2, "them to be back")


@each(pools=CONCURRENT)
def test_running_work_is_handed_back(cluster, pool):
    cluster.configure(transport={"visibility_timeout": 3600})
    worker = cluster.worker(pool=pool, concurrency=2, **acking_late(reschedule_on_shutdown=True))
    cluster.send("batch", range(2), gate="never")
    cluster.send("single", [2], gate="never")
    cluster.wait(3, "start")
    worker.kill("SIGTERM")
    wait_for(lambda: cluster.broker.depth(cluster.queue) == 3, "them to be back")
    assert cluster.numbers("rescheduled", started=True) == [0, 1, 2]


@each()
def test_leased_work_stays_with_a_live_worker_and_leaves_a_killed_one(cluster, pool):
    cluster.configure(transport={"visibility_timeout": 3600})
    first = cluster.worker(pool=pool, **acking_late(lease=3))
    cluster.send("batch", range(2), gate="gate")
    cluster.wait(2, "start")
    # One that a quorum queue had delivered twice already runs apart, and leaves the other short.
    cluster.worker(batch={"flush_every": 2, "flush_interval": 0.1, "lease": 3})
    time.sleep(7)  # two leases
    assert cluster.numbers("start") == [0, 1]
    first.kill("SIGKILL")
    cluster.ledger.open_gate()
    assert cluster.wait(2, worker="w2") == [0, 1]
    cluster.assert_nothing_left()
