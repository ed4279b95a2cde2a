"""What a worker holds goes back when it is told to stop, not an hour later."""

import json
import pickle
import threading

import pytest

from t.harness.marks import SQS, across, holds_etas, on, since
from t.harness.options import NEVER, both
from t.harness.process import wait_for

SAFE = {"acks_late": True, "reschedule_on_shutdown": True}


def queued(cluster, count):
    wait_for(lambda: cluster.broker.depth(cluster.queue) == count, f"{count} queued messages")


@across("*redis/prefork", "*rabbitmq/prefork", "quorum/prefork", "sqs/prefork", "redis/threads",
        "rabbitmq/threads", "*redis/gevent", "rabbitmq/gevent", "sqs/gevent",
        "*redis/eventlet")  # fmt: skip
def test_a_second_worker_finishes_what_the_first_was_running(cluster, backend, broker, pool):
    cluster.configure(transport={"visibility_timeout": 3600})
    first = cluster.worker(pool=pool, concurrency=2, **both(**SAFE))
    results = cluster.send("batch", range(2), do="succeed", gate="gate")
    results += cluster.send("single", [2], gate="gate")
    cluster.wait(3, "start")
    first.kill("SIGTERM")
    queued(cluster, 3)
    if pool != "threads":
        assert first.wait() == 0
    first.kill("SIGKILL")
    assert [result.state for result in results] == ["PENDING"] * 3
    assert cluster.numbers("rescheduled", started=True) == [0, 1, 2]
    cluster.ledger.open_gate()
    second = cluster.worker(**both(**SAFE))
    assert [result.get(timeout=30) for result in results] == [0, 2, 4]
    assert cluster.numbers(worker="w2") == cluster.numbers() == [0, 1, 2]
    if broker != "sqs":
        second.holds(0)  # or the check's SIGTERM could hand back a run that is just ending
    cluster.assert_nothing_left()


@across("*redis/prefork", "rabbitmq/prefork", "sqs/prefork", "*rabbitmq/threads", "*redis/gevent")
@holds_etas
def test_unstarted_work_returns_before_the_drain_and_the_rest_is_acked_as_it_ends(cluster, pool):
    worker = cluster.worker(pool=pool, concurrency=2, **both(acks_late=True))
    cluster.send("batch", range(2), gate="first")
    cluster.send("single", [2], gate="last")
    cluster.wait(3, "start")
    cluster.send("batch", range(3, 6))
    cluster.send("single", [6])
    cluster.send("batch", [7], {"countdown": NEVER})
    (last,) = cluster.send("single", [8], {"countdown": NEVER})
    worker.wait_for_log(f"single[{last.id}] received")
    worker.kill("SIGTERM")
    queued(cluster, 6)
    cluster.ledger.open_gate("first")
    wait_for(lambda: cluster.broker.held(cluster.queue) == 1, "the first batch's acks")
    cluster.ledger.open_gate("last")
    assert worker.wait() == 0
    assert cluster.numbers("start") == cluster.numbers() == [0, 1, 2]
    assert cluster.numbers("rescheduled", started=False) == list(range(3, 9))
    assert (cluster.broker.depth(cluster.queue), cluster.broker.held(cluster.queue)) == (6, 0)


@across("*rabbitmq/prefork", "rabbitmq/threads", "rabbitmq/gevent")
def test_heartbeats_go_on_during_a_long_drain(cluster, pool):
    cluster.configure(broker_heartbeat=2)  # RabbitMQ gives up after at most three
    worker = cluster.worker(pool=pool, **both(acks_late=True))
    cluster.send("batch", range(2), sleep=7)
    cluster.wait(2, "start")
    worker.kill("SIGTERM")
    assert worker.wait() == 0
    cluster.assert_nothing_left()


@across("redis/solo", "rabbitmq/solo")
def test_the_solo_pool_hands_back_when_its_body_ends(cluster, pool):
    cluster.send("batch", range(3), gate="gate")
    worker = cluster.worker(pool=pool, **both(**SAFE))
    cluster.wait(2, "start")
    worker.kill("SIGTERM")
    cluster.ledger.open_gate()
    assert worker.wait() == 0
    assert (cluster.numbers(), cluster.broker.depth(cluster.queue)) == ([0, 1], 1)


def test_work_that_ends_within_the_grace_is_kept(cluster):
    worker = cluster.worker(concurrency=2, **both(**SAFE, shutdown_grace=4))
    cluster.send("batch", range(2), gate="gate")
    cluster.send("single", [2], gate="never")
    cluster.send("batch", [3])
    cluster.wait(3, "start")
    worker.holds(4)
    worker.kill("SIGTERM")
    cluster.wait(1, "rescheduled")
    cluster.ledger.open_gate()
    assert worker.wait() == 0
    assert (cluster.numbers(), cluster.numbers("rescheduled")) == ([0, 1], [2, 3])
    assert (cluster.broker.depth(cluster.queue), cluster.broker.held()) == (2, 0)


def test_a_thread_that_cannot_be_ended_stores_nothing_and_acks_nothing(cluster, backend):
    first = cluster.worker(pool="threads", concurrency=2, **both(**SAFE))
    results = cluster.send("batch", range(2), do="succeed", gate="gate")
    results += cluster.send("single", [2], gate="gate")
    cluster.wait(3, "start")
    first.kill("SIGTERM")
    queued(cluster, 3)
    second = cluster.worker(**both(**SAFE))
    second.holds(3)
    second.kill("SIGSTOP")
    cluster.ledger.open_gate()
    assert first.wait() == 0
    assert cluster.numbers(worker="w1") == [0, 1, 2]
    assert [result.state for result in results] == ["PENDING"] * 3
    assert cluster.broker.held() == 3


@pytest.mark.parametrize("acks_late", [True, False])
@across("*redis/prefork", "*rabbitmq/prefork", "sqs/prefork")
def test_a_returned_message_is_the_same_message(cluster, broker, pool, acks_late):
    options = both(acks_late=acks_late, reschedule_on_shutdown=True)
    first = cluster.worker(concurrency=2, **options)
    extras = {"priority": 3, "headers": {"tenant": "é"}, "compression": "gzip"}
    extras["link"] = cluster.app.signature("plain")
    cluster.send("batch", range(2), extras, do="succeed", gate="gate", show=True)
    cluster.send("single", [2], extras, gate="gate", show=True)
    cluster.wait(3, "start")
    if not acks_late:
        wait_for(lambda: not cluster.broker.held(cluster.queue), "the early acks")
    first.kill("SIGTERM")
    assert first.wait() == 0
    queued(cluster, 3)
    cluster.ledger.open_gate()
    cluster.worker(**options)
    assert cluster.wait(3, task="plain") == [0, 2, 4]

    def seen(worker):
        return [r for entry in cluster.ledger.read("start", worker=worker) for r in entry["seen"]]

    def identity(request):
        route = request["delivery_info"]
        kept = [request[key] for key in ("id", "tenant", "retries", "reply_to")]
        return [*kept, route["routing_key"], route["priority"]]

    assert sorted(map(identity, seen("w2"))) == sorted(map(identity, seen("w1")))
    if broker != "sqs":  # which tells the receive count only if asked
        assert all(r["delivery_info"]["redelivered"] or r["redelivered"] for r in seen("w2"))
    cluster.assert_nothing_left()


def test_on_redis_messages_go_to_the_front_in_order_under_the_key_prefix(cluster):
    cluster.configure(transport={"global_keyprefix": "app:"})
    cluster.send("batch", range(1000), gate="never")
    worker = cluster.worker(batch={"flush_every": 300, "lease": 30, **SAFE})
    worker.holds(600)
    cluster.wait(300, "start")
    worker.kill("SIGTERM")
    assert worker.wait() == 0
    client = cluster.broker.client
    messages = [json.loads(raw) for raw in client.lrange(f"app:{cluster.queue}", 0, -1)][::-1]
    assert [m["headers"]["argsrepr"] for m in messages] == [f"({n},)" for n in range(1000)]
    assert [m["headers"].get("redelivered", False) for m in messages] == [True] * 600 + [
        False
    ] * 400
    assert all(key.startswith(b"app:") for key in client.keys("*"))
    assert not client.keys("*unacked") + client.keys("*unacked_index")


def test_a_broken_hook_runs_first_and_stops_nothing(cluster, backend):
    worker = cluster.worker(module="t.integration.apps.hooks")
    cluster.send("hooked", range(3))
    worker.holds(3)
    worker.kill("SIGTERM")
    assert worker.wait() == 0
    assert [entry["held"] for entry in cluster.ledger.read("hook")] == [0, 1, 2]
    assert cluster.broker.depth(cluster.queue) == 3


PATHS = {
    "SIGINT": {},
    "SIGQUIT": {},
    "soft": {"conf": {"worker_soft_shutdown_timeout": 1}},
    "remapped": {"env": {"REMAP_SIGTERM": "SIGQUIT"}},
    "control": {},
}


@pytest.mark.parametrize("path", PATHS)
@across("*redis/prefork", "rabbitmq/gevent")
@pytest.mark.unforked
def test_every_way_of_stopping_hands_back_and_acks_nothing_unfinished(cluster, backend, pool, path):
    # A cold shutdown ends running work whether or not it has the option.
    options = {"acks_late": True} if path in ("SIGQUIT", "soft") else SAFE
    worker = cluster.worker(pool=pool, concurrency=2, **PATHS[path], **both(**options))
    results = cluster.send("batch", range(3), gate="never")
    results += cluster.send("single", [3], gate="never")
    cluster.wait(3, "start")
    worker.holds(4)
    if path == "control":
        cluster.app.control.shutdown()
    else:
        worker.kill({"soft": "SIGQUIT", "remapped": "SIGTERM"}.get(path, path))
    worker.wait()
    queued(cluster, 4)
    assert cluster.numbers("rescheduled") == [0, 1, 2, 3]
    assert {result.state for result in results} == {"PENDING"}


@since(5, 5, reason="soft shutdown")
def test_a_soft_shutdown_keeps_what_ends_in_time(cluster):
    worker = cluster.worker(conf={"worker_soft_shutdown_timeout": NEVER}, **both(acks_late=True))
    cluster.send("batch", range(3), gate="gate")
    cluster.wait(2, "start")
    worker.holds(3)
    worker.kill("SIGQUIT")
    queued(cluster, 1)
    cluster.ledger.open_gate()
    worker.wait()
    assert (cluster.numbers(), cluster.broker.depth(cluster.queue)) == ([0, 1], 1)


def test_the_switch_gives_stock_behaviour(cluster):
    worker = cluster.worker(env={"CELERY_BATCHES_RESCHEDULE": 0}, **both(**SAFE))
    cluster.send("batch", range(3), gate="gate")
    cluster.wait(2, "start")
    worker.holds(3)
    worker.kill("SIGTERM")
    worker.wait_for_log("Warm shutdown")
    wait_for(lambda: not cluster.app.control.ping(timeout=0.5), "the consumer to stop")
    assert cluster.broker.held() == 3
    cluster.ledger.open_gate()
    assert worker.wait() == 0
    assert (cluster.numbers(), cluster.numbers("rescheduled")) == ([0, 1], [])
    assert (cluster.broker.depth(cluster.queue), cluster.broker.held()) == (1, 0)


@across("*redis/prefork", "redis/gevent")
def test_with_the_broker_down_it_ends_and_says_what_it_could_not_return(cluster, pool):
    worker = cluster.worker(pool=pool, **both(**SAFE))
    results = cluster.send("batch", range(3), gate="never")
    cluster.wait(2, "start")
    worker.holds(3)
    cluster.broker.stop()
    worker.wait_for_log("Cannot connect")
    worker.kill("SIGTERM")
    worker.wait()
    (line,) = [line for line in worker.logs().splitlines() if "cannot be reached" in line]
    assert all(result.id in line for result in results)


@across("*rabbitmq/prefork", "redis/prefork")
def test_losing_the_connection_during_the_drain_does_not_hang_it(cluster, proxy, pool):
    worker = cluster.worker(conf=cluster.behind(proxy), **both(acks_late=True))
    cluster.send("batch", range(3), gate="gate")
    cluster.wait(2, "start")
    worker.holds(3)
    worker.kill("SIGTERM")
    queued(cluster, 1)
    proxy.cut()
    worker.wait_for_log("Lost the broker while shutting down")
    cluster.ledger.open_gate()
    worker.wait()
    assert (cluster.numbers(), cluster.broker.held(cluster.queue)) == ([0, 1], 0)


@across("*redis/threads", "redis/gevent")
def test_a_mixin_task_that_exits_fails_once(cluster, backend, pool):
    cluster.worker(pool=pool, single={"acks_late": True})
    (result,) = cluster.send("single", [0], do="exit")
    assert type(result.get(timeout=30, propagate=False)).__name__ == "WorkerLostError"
    cluster.assert_nothing_left()
    assert cluster.numbers("start") == [0]


@on("redis", "rabbitmq")
@pytest.mark.long
def test_a_rolling_deploy_under_load_loses_and_doubles_nothing(cluster):
    options = {"batch": {"flush_every": 20, "flush_interval": 0.2, "acks_late": True}}
    options["single"] = {"acks_late": True}
    sent, stop = [], threading.Event()

    def publish():
        while not stop.wait(0.01):
            cluster.send("batch" if len(sent) % 10 else "single", [len(sent)], sleep=0.02)
            sent.append(len(sent))

    old = cluster.worker(**options)
    publisher = threading.Thread(target=publish)
    publisher.start()
    try:
        for pool in ("threads", "gevent", "solo", "prefork"):
            new = cluster.worker(pool=pool, **options)
            cluster.wait(20, worker=new.name())
            old.kill("SIGTERM")
            assert old.wait() == 0
            old = new
    finally:
        stop.set()
        publisher.join()
    assert cluster.wait(len(sent)) == sent
    cluster.assert_nothing_left()


def test_isolation_hands_its_unfinished_parts_back(cluster, backend):
    options = {"flush_every": 4, "isolate_failures": True, "reschedule_on_shutdown": True}
    first = cluster.worker(batch={**options, "rate_limit": "1/h"})
    results = cluster.send("batch", [0], do="raise") + cluster.send(
        "batch", [1, 2, 3], do="succeed"
    )
    first.wait_for_log("4 suspected")
    first.kill("SIGTERM")
    assert first.wait() == 0
    cluster.worker(batch=options)
    assert [result.get(timeout=30) for result in results[1:]] == [2, 4, 6]
    assert results[0].failed()
    cluster.assert_nothing_left()


@on("sqs")
@holds_etas
def test_a_cold_shutdown_leaves_nothing_with_an_open_long_poll(cluster):
    cluster.configure(transport={"wait_time_seconds": 10, "visibility_timeout": 3600})
    worker = cluster.worker(concurrency=2, **both(**SAFE))
    cluster.send("batch", range(4), gate="never")
    cluster.send("batch", range(4, 7), {"countdown": NEVER})
    (last,) = cluster.send("single", [7], {"countdown": NEVER})
    cluster.wait(4, "start")
    worker.wait_for_log(f"single[{last.id}] received")
    wait_for(lambda: cluster.broker.held(cluster.queue) == 8, "the worker to take them")
    worker.kill("SIGQUIT")
    worker.wait()
    assert (cluster.broker.depth(cluster.queue), cluster.broker.held(cluster.queue)) == (8, 0)


@pytest.mark.parametrize("broker", [pytest.param("sqs", marks=SQS), "rabbitmq", "redis"])
def test_a_copy_keeps_its_compression_and_serializer_but_not_its_delay(cluster):
    cluster.configure(accept_content=["json", "pickle"])
    options = {"flush_every": 4, "flush_interval": NEVER, "reschedule_on_shutdown": True}
    worker = cluster.worker(batch={**options, "acks_late": False})
    extras = {"compression": "gzip", "serializer": "pickle", "delay_seconds": 1, "DelaySeconds": 1}
    cluster.send("batch", [0], extras, gate="never", padding="x" * 1_200_000)
    cluster.send("batch", [1, 2, 3])
    cluster.wait(4, "start")
    worker.kill("SIGTERM")
    assert worker.wait() == 0
    assert cluster.broker.depth(cluster.queue) == 4
    with cluster.broker.connect() as connection:
        queue = cluster.app.amqp.queues[cluster.queue](connection.default_channel)
        copies = [queue.get(accept={"json", "pickle"}) for _ in range(4)]
        (large,) = [copy for copy in copies if copy.headers["argsrepr"] == "(0,)"]
    assert large.headers["compression"] == "application/x-gzip"
    assert len(pickle.loads(large.body)[1]["padding"]) == 1_200_000
    if cluster.broker.url.startswith("sqs"):
        assert not {"delay_seconds", "DelaySeconds"} & set(large.properties)


@on("rabbitmq")
def test_a_worker_that_may_not_queue_copies_says_so_and_ends_no_acked_work(cluster):
    user = cluster.queue
    cluster.broker.ctl("add_user", user, "secret")
    cluster.broker.ctl(
        "set_permissions",
        "-p",
        cluster.broker.vhost,
        user,
        ".*",
        f"{cluster.queue}|pidbox|celeryev",
        ".*",
    )
    conf = {"broker_url": cluster.broker.url.replace("guest:guest", f"{user}:secret")}
    stopped = cluster.worker(conf=conf, wait=False)
    stopped.wait()
    assert "dead-letter queue 'batch.dead': the broker's user lacks write" in stopped.logs()
    conf |= {"batches_dead_letter_queue": None, "batches_acks_late": False}
    worker = cluster.worker(conf=conf, batch={"flush_every": 2, "reschedule_on_shutdown": True})
    assert "lacks write permission on the exchange amq.default, which batch" in worker.logs()
    cluster.send("batch", range(3), gate="gate")
    cluster.wait(2, "start")
    worker.holds(3)
    worker.kill("SIGTERM")
    queued(cluster, 1)
    cluster.ledger.open_gate()
    assert worker.wait() == 0
    assert (cluster.numbers(), cluster.broker.depth(cluster.queue)) == ([0, 1], 1)
