"""The defaults on a broker that closes, refuses, drops or goes silent."""

import time

import pytest

from t.harness.brokers import rabbitmq_with_timeout
from t.harness.marks import CELERY, KAFKA, across, holds_etas, on
from t.harness.options import NEVER
from t.harness.process import wait_for

MEDDLING = "t.integration.apps.meddling"
REFUSING = "t.integration.apps.refusing_copies"
FULL = {"x-max-length": 0, "x-overflow": "reject-publish"}


def declare(cluster, name, **arguments):
    with cluster.broker.connect() as connection:
        channel = connection.default_channel
        channel.queue_delete(name)
        channel.queue_declare(name, durable=True, auto_delete=False, arguments=arguments)


@pytest.mark.parametrize("what", ["connection", "channel"])
@across("*rabbitmq/prefork", "rabbitmq/gevent")
def test_a_close_by_the_broker_at_each_step_of_a_tick_means_a_reconnect(cluster, pool, what):
    worker = cluster.worker(
        module="t.integration.apps.closing", pool=pool, batch={"flush_every": 2}
    )
    steps = worker.ask("list_steps")
    for n, step in enumerate(steps):
        worker.ask("close_before", step=step, what=what)
        worker.reconnect(lambda n=n: cluster.send("batch", [2 * n, 2 * n + 1]))
        wait_for(lambda n=n: len(set(cluster.numbers())) == 2 * n + 2, f"the batch after {step}")
    assert [entry["step"] for entry in cluster.ledger.read("closed")] == steps
    cluster.assert_nothing_left()


@on("quorum")
@holds_etas
def test_a_quorum_queue_drops_nothing_however_often_it_is_delivered(cluster, proxy):
    cluster.queues[cluster.queue]["x-delivery-limit"] = 4
    worker = cluster.worker(
        module="t.integration.apps.near_limit",
        conf=cluster.behind(proxy),
        batch={"flush_every": 1000, "flush_interval": NEVER},
    )
    sent = cluster.send("batch", range(2))
    sent += cluster.send("batch", [2], {"countdown": NEVER})
    sent += cluster.send("single", [3], {"countdown": NEVER})

    def holds_each():  # perhaps twice, for a cut between a copy and its ack leaves both
        return set(worker.ask("at_rest")) == {result.id for result in sent}

    for _ in range(6):
        wait_for(holds_each)
        worker.reconnect(proxy.cut)
    wait_for(holds_each)
    wait_for(lambda: worker.ask("batches_flush", task="batch") and {*cluster.numbers()} == {0, 1})


@on("quorum")
def test_a_request_whose_copy_is_refused_runs_where_it_is(cluster, proxy):
    cluster.queues[cluster.queue]["x-delivery-limit"] = 2
    conf = cluster.behind(proxy)
    worker = cluster.worker(module=REFUSING, conf=conf, batch={"flush_every": 2})
    cluster.send("batch", [0])
    worker.holds(1)
    worker.reconnect(proxy.cut)
    worker.wait_for_log("Could not queue a copy of 1 messages")
    cluster.send("batch", [1])
    assert cluster.wait(2) == [0, 1]
    cluster.assert_nothing_left()


@pytest.mark.parametrize("what", ["retry", "link"])
@on("rabbitmq")
def test_what_the_broker_refuses_before_an_ack_is_not_lost(cluster, what):
    """The worker has no ``confirm_publish``, and the queue is full until it is purged."""
    full = cluster.add_queue("full", **{**FULL, "x-max-length": 1})
    cluster.send("plain", [9], {"queue": full})
    options = {"flush_every": 1, "autoretry_for": True, "retry_kwargs": {"queue": full}}
    conf = {"broker_transport_options": {}}
    worker = cluster.worker("-Q", cluster.queue, conf=conf, batch=options)
    link = {"link": cluster.app.signature("plain", queue=full)}
    cluster.send("batch", [0], link, do="succeed" if what == "link" else "unreachable")
    worker.wait_for_log("1 unrecorded")
    with cluster.broker.connect() as connection:
        connection.default_channel.queue_purge(full)
    wait_for(lambda: cluster.broker.depth(full) == 1, f"the {what}")


@KAFKA
@on("kafka")
def test_a_dead_letter_that_kafka_does_not_take_is_not_counted_as_sent(cluster):
    from kombu.exceptions import OperationalError

    from celery_batches.client import dead_letters

    cluster.configure(transport={"kafka_producer_config": {"message.timeout.ms": 500}})
    with dead_letters.connect(cluster.app) as channel:
        cluster.broker.kill("SIGSTOP")
        try:
            with pytest.raises(OperationalError, match="Kafka did not take"):
                channel.basic_publish(channel.prepare_message("letter"), "", "batch.dead")
        finally:
            cluster.broker.kill("SIGCONT")


@pytest.fixture(scope="module")
def hasty_rabbitmq(tmp_path_factory):
    server = rabbitmq_with_timeout(tmp_path_factory.mktemp("rabbitmq"), 3000)
    yield server.start()
    server.teardown()


@on("hasty_rabbitmq")
@pytest.mark.long
def test_a_batch_that_outlasts_the_consumer_timeout_is_a_dead_letter_that_says_so(cluster):
    worker = cluster.worker(batch={"flush_every": 2})
    cluster.send("batch", range(2), gate="never")
    wait_for(lambda: cluster.dead() == 2, "the letters")
    cluster.send("batch", range(2, 4))
    assert cluster.wait(2) == [2, 3]
    assert (len(cluster.batches("start")), worker.logs().count("] Connected to")) == (2, 2)
    assert all("consumer_timeout of 3s" in m.headers["x-batches-error"] for m in cluster.letters())
    cluster.assert_nothing_left()


@on("rabbitmq")
def test_a_batch_is_ended_before_a_consumer_timeout_that_is_known(cluster):
    worker = cluster.worker(conf={"batches_consumer_timeout": 2}, batch={"flush_every": 1})
    cluster.send("batch", [0], gate="never")
    wait_for(lambda: cluster.dead() == 1, "the letter")
    assert (len(cluster.batches("start")), worker.logs().count("] Connected to")) == (1, 1)
    cluster.assert_nothing_left()


@on("hasty_rabbitmq")
def test_a_bad_request_is_not_kept_for_ever_by_being_replaced_with_copies(cluster):
    options = {"flush_every": 1, "isolate_failures": True}
    cluster.worker(conf={"batches_consumer_timeout": 2}, batch=options)
    cluster.send("batch", [0], do="raise")
    wait_for(cluster.dead, "the letter")
    cluster.assert_nothing_left()


@across("*redis/prefork", "redis/gevent")
@pytest.mark.long
def test_a_worker_whose_connections_go_silent_takes_up_its_work_again(cluster, proxy, pool):
    worker = cluster.worker(pool=pool, conf=cluster.behind(proxy), batch={"flush_every": 8})
    cluster.send("batch", range(7))
    worker.holds(7)
    proxy.silence()
    cluster.send("batch", [7])
    assert cluster.wait(8, timeout=60) == list(range(8))
    cluster.assert_nothing_left()


def test_a_consumer_that_is_stuck_is_not_renewed_for(cluster):
    first = cluster.worker(module=MEDDLING, batch={"flush_interval": NEVER, "lease": 1})
    cluster.send("batch", range(7))
    first.holds(7)
    cluster.app.control.broadcast("hang", destination=[first.hostname()])
    cluster.worker(batch={"flush_every": 7})
    assert cluster.wait(7, worker="w2") == list(range(7))


def test_a_new_worker_returns_expired_leases_without_first_waiting_for_one(cluster):
    first = cluster.worker(batch={"flush_interval": NEVER, "lease": 3})
    cluster.send("batch", [0])
    first.holds(1)
    first.kill("SIGKILL")
    client, key = cluster.broker.client, "celery-batches:v1:leases:unacked"
    ((_, deadline),) = client.zrange(key, 0, -1, withscores=True)
    wait_for(lambda: time.time() > deadline / 1000 + 1, "the lease to run out")
    cluster.worker(module="t.integration.apps.one_sweep", batch={"flush_every": 1})
    assert cluster.wait(1) == [0]


@across("*redis/prefork", "*redis/gevent", "valkey/threads")
def test_a_message_on_any_queue_is_taken_on_notice_and_not_by_the_next_poll(cluster, pool):
    cluster.conf.pop("batches_fast_path", None)
    cluster.configure(transport={"global_keyprefix": "mine:"})
    second = cluster.add_queue("second")
    worker = cluster.worker(module=MEDDLING, pool=pool, batch={"flush_every": 1})
    worker.ask("stop_polling")
    sends = [("batch", cluster.queue, 0), ("plain", second, 0), ("plain", second, 9)]
    for n, (task, queue, priority) in enumerate(sends * 2):
        cluster.send(task, [n], {"queue": queue, "priority": priority})
        cluster.wait(n + 1)
    cluster.assert_nothing_left()


@on("redis", "rabbitmq")
def test_letters_that_cannot_be_written_run_nothing_again_and_take_no_room(cluster, broker):
    if broker == "redis":
        cluster.broker.client.set("batch.dead", "no list")
    else:
        declare(cluster, "batch.dead", **FULL)
    cluster.send("batch", range(100), do="fail")
    cluster.send("plain", range(100, 200))
    first = cluster.worker(batch={"flush_every": 5})
    assert cluster.wait(200) == list(range(200))
    first.wait_for_log("Could not publish")
    first.kill("SIGTERM")
    assert first.wait() == 0
    cluster.worker(batch={"flush_every": 5}).wait_for_log("Could not publish")
    cluster.broker.client.delete("batch.dead") if broker == "redis" else declare(
        cluster, "batch.dead"
    )
    wait_for(lambda: cluster.dead() == 100, "the letters")
    cluster.assert_nothing_left()
    assert cluster.numbers("start") == list(range(200))


@on("rabbitmq")
def test_an_operators_queue_is_accepted_and_ours_is_declared_as_celery_would(cluster):
    cluster.configure(task_queue_max_priority=10)
    declare(cluster, "batch.dead", **{"x-message-ttl": 600_000})
    cluster.worker(conf={"batches_flush_every": 1})
    for task in "batch", "other":
        cluster.send(task, [0], do="raise")
        wait_for(lambda task=task: cluster.dead(task) == 1, "the letter")
    with cluster.app.connection_for_write() as connection:
        cluster.app.amqp.queues["other.dead"](connection.default_channel).declare()


def refuses_to_start(cluster, conf):
    worker = cluster.worker(conf=conf, wait=False)
    assert worker.wait() != 0 or CELERY < (5, 3)  # which ends with 0 after any error
    assert "cannot use its dead-letter queue 'batch.dead'" in worker.logs()
    assert "dead_letter_queue=None" in worker.logs()
    cluster.worker(conf={**conf, "batches_dead_letter_queue": None}, batch={"flush_every": 1})
    cluster.send("batch", [0])
    assert cluster.wait(1) == [0]


@on("sqs")
def test_a_worker_stops_if_predefined_queues_lack_the_dead_letter_queue(cluster):
    url = cluster.broker.client.create_queue(QueueName=cluster.queue)["QueueUrl"]
    queues = {"predefined_queues": {cluster.queue: {"url": url}}}
    refuses_to_start(cluster, {"broker_transport_options": {**cluster.broker.options, **queues}})


@on("rabbitmq")
def test_a_worker_stops_if_it_may_not_make_the_dead_letter_queue_and_consumes_the_task(cluster):
    user, allowed = cluster.queue, r"^(?!.*\.dead$)"
    cluster.broker.ctl("add_user", user, "secret")
    cluster.broker.ctl("set_permissions", "-p", cluster.broker.vhost, user, allowed, ".*", allowed)
    conf = {"broker_url": cluster.broker.url.replace("guest:guest", f"{user}:secret")}
    refuses_to_start(cluster, conf)
    cluster.worker("-Q", cluster.add_queue("idle"), conf=conf)


@on("sqs")
def test_a_letter_that_is_too_large_holds_up_no_other(cluster):
    limit = {"MaximumMessageSize": "4096"}
    cluster.broker.client.create_queue(QueueName="batch-dead", Attributes=limit)
    cluster.send("batch", [0], do="fail", padding="x" * 5000)
    cluster.send("batch", range(1, 25), do="fail")
    cluster.worker(batch={"flush_every": 25})
    wait_for(lambda: cluster.dead() == 24, "the other letters")
    wait_for(lambda: cluster.broker.held(cluster.queue) == 1, "only that one to be held")
