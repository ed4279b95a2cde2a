"""A request that kills its process, or the whole worker, does not trap the others."""

import itertools

import pytest

from t.harness.marks import CELERY, across, on
from t.harness.options import NEVER
from t.harness.process import wait_for

FATAL = 1000
QUICK = {"worker_lost_wait": 0.1}


def runs_of_fatal(cluster):
    return [run for run in cluster.ledger.read("start") if FATAL in run["numbers"]]


def restart_until(cluster, done, most, **arguments):
    """Be the supervisor of one worker, and return how often it died."""
    for deaths in range(most + 1):
        worker = cluster.worker(wait=False, **arguments)
        wait_for(lambda w=worker: done() or w.container.status != "running", "an end or a crash")
        if done():
            return deaths
    raise AssertionError(f"{most} restarts were not enough")


@pytest.mark.core
@on("redis", "rabbitmq", "quorum")
def test_a_request_that_kills_its_process_ends_up_alone_and_backs_off(cluster):
    conf = {"batches_max_crashes": None, "task_reject_on_worker_lost": True, **QUICK}
    cluster.send("batch", [FATAL], do="kill")
    cluster.send("batch", range(200))
    cluster.worker(concurrency=4, conf=conf, batch={"flush_every": 16, "flush_interval": 0.03})
    assert cluster.wait(200) == list(range(200))
    wait_for(lambda: [r["numbers"] for r in runs_of_fatal(cluster)].count([FATAL]) >= 3, "3 alone")
    runs = runs_of_fatal(cluster)
    for before, after in itertools.pairwise(run["numbers"] for run in runs):
        assert set(after) < set(before) or after == [FATAL]
    first, second, third = [run["at"] for run in runs if run["numbers"] == [FATAL]][:3]
    assert (second - first >= 1, third - second >= 2) == (True, True)


@on("redis", "rabbitmq")
def test_another_worker_does_not_mix_a_fatal_request_with_new_ones(cluster):
    options = {"flush_interval": 0.2, "max_crashes": None, "reject_on_worker_lost": True}
    first = cluster.worker(conf=QUICK, batch=options)
    cluster.send("batch", [FATAL], do="kill")
    first.wait_for_log("1 requeued")
    first.kill("SIGTERM")
    first.wait()
    cluster.send("batch", range(5))
    cluster.worker(conf=QUICK, batch={**options, "flush_every": 5, "flush_interval": NEVER})
    wait_for(lambda: {0, FATAL} <= set(cluster.numbers("start", worker="w2")), "both to start")
    assert set(map(tuple, cluster.batches("start", worker="w2"))) == {(0, 1, 2, 3, 4), (FATAL,)}


@on("redis", "rabbitmq", "sqs")
def test_max_crashes_fails_a_request_that_keeps_killing_its_process(cluster, backend):
    results = cluster.send("batch", range(3), do="succeed")
    (fatal,) = cluster.send("batch", [FATAL], do="kill")
    options = {"flush_every": 4, "flush_interval": 2, "acks_late": True, "max_crashes": 2}
    cluster.worker(conf=QUICK, batch=options)
    assert type(fatal.get(timeout=60, propagate=False)).__name__ == "WorkerLostError"
    assert [result.get(timeout=30) for result in results] == [0, 2, 4]
    cluster.assert_nothing_left()
    assert cluster.batches("start").count([FATAL]) == 2


@across("redis/prefork", "rabbitmq/prefork", "quorum/prefork", "sqs/prefork", "sqs/gevent")
@pytest.mark.long
def test_a_request_that_kills_the_worker_lets_the_others_finish_and_then_fails(
    cluster, backend, pool
):
    count = 14 if "sqs" in cluster.broker.url else 29  # there each suspect needs a copy and a poll
    if "sqs" in cluster.broker.url:  # kombu 5.5's long poll holds up each step of each trial
        wait = 0 if CELERY == (5, 5) else 1
        cluster.configure(transport={"visibility_timeout": 2, "wait_time_seconds": wait})
    results = cluster.send("batch", range(4), do="succeed")
    (fatal,) = cluster.send("batch", [FATAL], do="kill-worker")
    results += cluster.send("batch", range(4, count), do="succeed")
    options = {"flush_interval": 0.5, "acks_late": True, "lease": 1, "isolate_failures": True}

    def done():
        return all(result.ready() for result in [fatal, *results])

    restart_until(cluster, done, 8, pool=pool, batch={**options, "max_crashes": 2})
    assert [result.result for result in results] == [2 * n for n in range(count)]
    assert type(fatal.result).__name__ == "WorkerLostError"
    assert cluster.batches("start").count([FATAL]) == 2
    cluster.assert_nothing_left()


@on("redis", "quorum")
def test_with_no_option_the_brokers_count_narrows_a_batch_that_kills_the_worker(cluster):
    cluster.send("batch", range(4))
    cluster.send("batch", [FATAL], do="kill-worker")
    cluster.send("batch", range(4, 29))
    options = {"flush_interval": 0.5, "acks_late": True, "lease": 1}
    restart_until(cluster, lambda: [FATAL] in cluster.batches("start"), 6, batch=options)


@pytest.mark.parametrize("signal", ["SIGTERM", "SIGKILL"])
@on("redis", "rabbitmq", "quorum")
def test_a_hand_back_or_a_single_crash_keeps_batches_full(cluster, signal):
    options = {"flush_interval": NEVER, "acks_late": True, "lease": 1, "isolate_failures": True}
    options["reschedule_on_shutdown"] = True
    # Sent first: a quorum queue redelivers what is on its way as the worker changes its prefetch.
    cluster.send("batch", range(20), gate="gate")
    first = cluster.worker(batch=options)
    cluster.wait(10, "start")
    first.holds(20)
    first.kill(signal)
    first.wait()
    cluster.ledger.open_gate()
    second = cluster.worker(batch=options)
    cluster.wait(20)
    cluster.send("batch", range(20, 40))
    assert cluster.wait(40) == list(range(40))
    assert list(map(len, cluster.batches())) == [10] * 4
    second.holds(0)  # or the shutdown would hand back a run that has yet to report
    cluster.assert_nothing_left()


@pytest.mark.parametrize("do", ["unreachable", "self-retry"])
def test_a_last_attempt_is_split_before_anything_fails(cluster, backend, do):
    options = {"autoretry_for": True, "max_retries": 2, "default_retry_delay": 0}
    bad, *good = cluster.send("batch", [0], do=do) + cluster.send("batch", [1, 2, 3], do="succeed")
    cluster.worker(batch={"flush_every": 4, "isolate_failures": True, **options})
    assert [result.get(timeout=30) for result in good] == [2, 4, 6]
    assert str(bad.get(timeout=30, propagate=False)) == "bad 0"
    assert list(map(len, cluster.batches("start"))) == [4, 4, 4, 2, 1, 1, 1, 2]
    cluster.assert_nothing_left()


@on("redis", "rabbitmq", "quorum", "sqs")
@pytest.mark.long
def test_a_request_that_kills_the_worker_takes_no_other_tasks_slow_request_with_it(cluster, broker):
    cluster.configure(batches_lease=1, batches_flush_every=1)
    if broker == "sqs":
        cluster.configure(transport={"visibility_timeout": 2, "wait_time_seconds": 0})
    cluster.send("other", [0], sleep=3)
    cluster.send("batch", [FATAL], do="kill-worker", sleep=0.5)
    restart_until(cluster, lambda: cluster.numbers() and runs_alone(cluster), 9, concurrency=2)
    cluster.assert_nothing_left()
    # A letter that takes longer than this lease to publish is published twice.
    assert (cluster.numbers(), cluster.dead() > 0, cluster.dead("other")) == ([0], True, 0)


def runs_alone(cluster):
    return any("may have killed its worker" in w.logs() for w in cluster.workers) and cluster.dead()


@pytest.mark.parametrize("where", ["flush_key", "an ordered body"])
@on("redis", "rabbitmq", "quorum")
def test_a_request_that_kills_the_worker_is_counted_with_keys_too(cluster, broker, where):
    cluster.send("batch", range(9), key="a")
    fatal = {"key": "kill-worker"} if where == "flush_key" else {"key": "a", "do": "kill-worker"}
    cluster.send("batch", [FATAL], **fatal)
    cluster.send("batch", range(9, 19), key="a")
    options = {"flush_key": True, "flush_interval": 0.5, "lease": 1, "max_batches_per_key": 1}

    def done():
        return len(cluster.numbers()) >= 19 and runs_alone(cluster)

    restart_until(cluster, done, 7, batch=options)
    cluster.assert_nothing_left()
    assert cluster.numbers() == list(range(19))
    if broker == "rabbitmq":  # the others do not return a dead worker's messages in order
        assert list(itertools.chain(*cluster.batches())) == list(range(19))
    assert "killed its worker 3 times" in cluster.letters()[0].headers["x-batches-error"]


@across("*rabbitmq/prefork", "quorum/threads", "rabbitmq/gevent")
def test_a_run_that_completes_ends_its_request_however_often_it_is_delivered(cluster, proxy, pool):
    options = {"concurrency": 2, "pool": pool, "batch": {"flush_every": 1}}
    worker = cluster.worker(conf=cluster.behind(proxy), **options)
    cluster.send("batch", [0], gate="gate")
    for _ in range(5):
        worker.runs(1)
        worker.reconnect(proxy.cut)
    cluster.ledger.open_gate()
    cluster.wait(1)
    worker.holds(0)
    cluster.assert_nothing_left()
    assert (cluster.numbers("start"), cluster.dead()) == ([0], 0)


@on("redis", "sqs")
def test_a_body_that_holds_the_gil_past_its_lease_is_no_killer(cluster):
    options = {"pool": "threads", "batch": {"flush_every": 1, "lease": 1}}
    workers = [cluster.worker(**options) for _ in range(2)]
    cluster.send("batch", [0], hold_gil=4)
    cluster.wait(1)
    cluster.assert_nothing_left()
    assert cluster.dead() == 0
    assert all(len(cluster.numbers("start", worker=each.name())) <= 1 for each in workers)
