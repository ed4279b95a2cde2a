"""Every final failure is logged, offered to the hooks and dead-lettered, once."""

import pytest
from celery import Celery

from celery_batches import Batches
from t.harness.brokers import Redis
from t.harness.events import Events
from t.harness.marks import across, on
from t.harness.options import never_run
from t.harness.process import wait_for

ON_CALL = "t.integration.apps.on_call"


def sender(cluster, name="batch", **options):
    """Return the task as a producer has it."""
    app = cluster.app
    return app.task(name=name, base=Batches, lazy=False, shared=False, **options)(never_run)


@across("*redis/prefork", "rabbitmq/prefork", "redis/gevent")
def test_each_cause_of_failure_is_logged_hooked_and_dead_lettered_once(cluster, backend, pool):
    dead = f"dead-{cluster.queue[1:]}"
    options = {"flush_every": 1, "flush_key": True, "acks_late": True, "time_limit": 2}
    options |= {"max_retries": 1, "dead_letter_queue": dead}
    conf = {"worker_lost_wait": 0.1}
    worker = cluster.worker(
        "-l", "WARNING", module=ON_CALL, pool=pool, conf=conf, wait=False, batch=options
    )
    causes = {"fail": "ValueError", "raise": "ValueError", "retry": "ValueError"}
    causes |= {"unserializable": "EncodeError", "exit": "WorkerLostError"}
    results = [cluster.send("batch", [n], do=do, key=1)[0] for n, do in enumerate(causes)]
    results += cluster.send("batch", [5], gate="never", key=1) + cluster.send("batch", [6])
    cluster.send("batch", [7], do="succeed", key=1)
    cluster.wait(7, "signal")
    wait_for(lambda: 7 in cluster.numbers(), "the good request")
    cluster.assert_nothing_left()
    assert cluster.numbers("hook") == cluster.numbers("signal") == list(range(7))
    errors = {entry["numbers"][0]: entry["error"] for entry in cluster.ledger.read("hook")}
    assert [errors[n] for n in range(7)] == [*causes.values(), "TimeLimitExceeded", "KeyError"]
    lines = [line for line in worker.logs().splitlines() if "Request of batch failed" in line]
    for number, result in enumerate(results):
        assert [errors[number] in line for line in lines if result.id in line] == [True]
    assert cluster.broker.depth(dead) == 7


def test_many_equal_failures_and_an_isolation_are_a_few_lines(cluster):
    cluster.send("batch", [0], {"ignore_result": True}, do="fail")
    cluster.broker.multiply(cluster.queue, 5000)
    tasks = {"batch": {"flush_every": 5000}, "other": {"flush_every": 64, "isolate_failures": True}}
    worker = cluster.worker(**tasks)
    worker.wait_for_log("5000 failed")
    assert worker.logs().count("failed with") == 6
    before = len(worker.logs().splitlines())
    cluster.send("other", [0], do="raise")
    cluster.send("other", range(1, 64))
    cluster.wait(63, task="other")
    worker.holds(0)
    assert len(worker.logs().splitlines()) - before < 45
    assert worker.logs().count("raise ValueError") == 1


def test_isolation_fires_on_failure_only_for_runs_that_fail_for_good(cluster):
    cluster.send("batch", [0], do="raise")
    cluster.send("batch", range(1, 8))
    cluster.worker(module=ON_CALL, batch={"flush_every": 8, "isolate_failures": True})
    cluster.wait(7)
    assert (len(cluster.ledger.read("task_failure")), cluster.numbers("hook")) == (1, [0])


def test_expired_requests_are_one_line_and_are_revoked(cluster, backend):
    events = Events(cluster)
    try:
        worker = cluster.worker(batch={"flush_every": 100})
        results = cluster.send("batch", range(50), {"expires": 6})
        worker.holds(50)
        wait_for(lambda: worker.ask("inflight")[-1]["age"] > 6, "the last to expire")
        worker.ask("batches_flush", task="batch")
        worker.wait_for_log("Discarding 50 expired requests")
        wait_for(lambda: events.of(results[-1].id) == ["received", "revoked"])
    finally:
        events.close()
    wait_for(lambda: all(result.ready() for result in results))
    assert {result.state for result in results} == {"REVOKED"}
    assert worker.logs().count("Discarding") == 1
    cluster.assert_nothing_left()


@pytest.mark.parametrize("listed", [True, False], ids=["in task_queues", "not listed"])
@on("redis", "quorum", "sqs")
def test_dead_letters_keep_their_message_and_are_replayed_afresh(cluster, backend, listed):
    dead = cluster.add_queue("dead") if listed else f"dead-{cluster.queue[1:]}"
    options = {
        "flush_interval": 0.2,
        "acks_late": True,
        "max_retries": 1,
        "dead_letter_queue": dead,
    }
    sent = {"headers": {"tenant": "é"}, "compression": "gzip", "expires": 600}
    cluster.send("other", [9], do="fail")
    results = cluster.send("batch", range(3), sent, do="retry", show=True)
    first = cluster.worker(batch=options, other=options)
    wait_for(lambda: all(result.failed() for result in results) and cluster.broker.depth(dead) == 4)
    first.kill("SIGTERM")
    first.wait()
    with cluster.broker.connect() as connection:
        channel = connection.default_channel
        letters = [channel.message_to_python(channel.basic_get(dead)) for _ in range(4)]
        (letter,) = [each for each in letters if each.headers["id"] == results[0].id]
        assert (letter.payload[0], letter.headers["tenant"]) == ([0], "é")
        assert letter.headers["x-batches-error"] == "ValueError('bad 0')"
        assert letter.headers["x-batches-queue"] == cluster.queue
        assert letter.headers["x-batches-failed-at"].startswith("20")
        assert "expiration" not in letter.properties
    wait_for(lambda: cluster.broker.depth(dead) == 4, "them to return")

    task = sender(cluster, dead_letter_queue=dead)
    assert task.replay_dead_letters(limit=1) == 1
    wait_for(lambda: cluster.broker.depth(dead) == 3, "the other task's to return")
    assert task.replay_dead_letters() == 2
    wait_for(lambda: cluster.broker.depth(dead) == 1, "the other task's to return")
    cluster.worker(batch={**options, "max_retries": 0, "dead_letter_queue": None})
    assert cluster.wait(3, worker="w2") == [0, 1, 2]
    seen = [each for run in cluster.ledger.read("start", worker="w2") for each in run["seen"]]
    assert {(each["retries"], each["tenant"], each["expires"]) for each in seen} == {(0, "é", None)}
    assert not any("x-batches-error" in each for each in seen)


@on("rabbitmq")
def test_a_request_is_not_acked_until_its_dead_letter_is_confirmed(cluster):
    dead = cluster.add_queue("dead", **{"x-max-length": 1, "x-overflow": "reject-publish"})
    options = {"flush_every": 1, "acks_late": True, "dead_letter_queue": dead}
    worker = cluster.worker(module=ON_CALL, batch=options)
    cluster.send("batch", range(2), do="fail")
    worker.wait_for_log("Could not publish 1 dead letters")
    worker.holds(1)
    with cluster.broker.connect() as connection:
        connection.default_channel.queue_purge(dead)
    worker.holds(0)
    assert cluster.numbers("hook") == cluster.numbers("start") == [0, 1]
    assert cluster.broker.depth(dead) == 1


@on("redis", "rabbitmq")
def test_a_replay_that_is_interrupted_loses_nothing(cluster, proxy, monkeypatch):
    dead = f"dead-{cluster.queue[1:]}"
    worker = cluster.worker(batch={"flush_every": 5, "dead_letter_queue": dead})
    cluster.send("batch", range(5), do="fail")
    worker.wait_for_log("5 failed")
    worker.kill("SIGTERM")
    worker.wait()
    from celery_batches.brokers.stored import base

    monkeypatch.setattr(base, "CHUNK", 2)
    copy_to, copies = base.copy_to, []

    def cut_at_the_third(*args):
        if len(copies) == 2:
            proxy.close()
        copies.append(args)
        return copy_to(*args)

    monkeypatch.setattr(base, "copy_to", cut_at_the_third)
    with Celery(set_as_current=False, changes=cluster.conf | cluster.behind(proxy)) as app:
        task = app.task(name="batch", base=Batches, shared=False, dead_letter_queue=dead)(never_run)
        with pytest.raises(Exception, match=r"(?i)connect|closed|pipe"):
            task.replay_dead_letters()
    if isinstance(cluster.broker, Redis):  # the lock of the replay that was cut off runs out
        assert cluster.broker.client.pexpire(f"celery-batches:v1:dead:{dead}:lock", 1)
    letters = sender(cluster, dead_letter_queue=dead).dead_letters()
    assert [letter.payload for letter in letters] == [2, 3, 4]
    assert (cluster.broker.depth(dead), cluster.broker.depth(cluster.queue)) == (3, 2)


def test_the_batchs_retry_count_is_the_highest_of_its_requests(cluster):
    cluster.send("counting", [0], {"retries": 2})
    cluster.send("counting", [1])
    cluster.worker(module=ON_CALL)
    assert cluster.wait(1, "retries") == [2]


def test_with_early_acks_a_failure_is_seen_though_the_backend_is_down(cluster, proxy):
    dead = f"dead-{cluster.queue[1:]}"
    conf = {"result_backend": proxy.reroute(cluster.broker.url)}
    worker = cluster.worker(
        module=ON_CALL,
        conf=conf,
        batch={"flush_every": 3, "acks_late": False, "dead_letter_queue": dead},
    )
    proxy.close()
    cluster.send("batch", range(3), do="fail")
    worker.wait_for_log("3 failed")
    assert (cluster.numbers("hook"), cluster.broker.depth(dead)) == ([0, 1, 2], 3)


def test_a_worker_that_is_given_the_dead_letter_queue_consumes_it(cluster):
    dead = cluster.add_queue("dead")
    cluster.send("batch", [0], {"queue": dead})
    cluster.worker("-Q", dead, batch={"flush_every": 1, "dead_letter_queue": dead})
    assert cluster.wait(1) == [0]
