"""``delay_many`` and ``apply_many`` send what ``apply_async`` would, and say what they did not."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from celery import Task, group, signals
from celery.result import AsyncResult
from kombu import Exchange
from kombu.exceptions import OperationalError

from celery_batches import Batches, PublishError
from celery_batches.client import publishing
from t.harness.marks import on
from t.harness.options import never_run
from t.harness.process import PATIENCE, wait_for

CALLS = [((n, "é" * n), {"k": [n]} if n % 2 else {}) for n in range(4)] + [(("x" * 150_000,), {})]


def define(cluster, base=Batches, **options):
    return cluster.app.task(name="batch", base=base, lazy=False, shared=False, **options)(never_run)


def read(cluster, queue, count):
    """Return each message's fields, with its own id replaced by a word."""
    found = []
    with cluster.broker.connect() as connection:
        channel = connection.default_channel
        for _ in range(count):
            message = channel.message_to_python(
                wait_for(lambda: channel.basic_get(queue, no_ack=True))
            )
            id, properties = message.headers["id"], dict(message.properties)
            for name in "delivery_tag", "application_headers", "delivery_info":
                properties.pop(name, None)
            fields = {**message.headers, **properties, "body": message.body}
            fields["route"] = [message.delivery_info.get(k) for k in ("exchange", "routing_key")]
            fields["content"] = message.content_type, message.content_encoding
            found.append({key: "own id" if value == id else value for key, value in fields.items()})
    return found


@pytest.fixture
def copies(monkeypatch):
    """Count the messages that are built as copies."""
    made, add_copy = [], publishing._Publisher.add_copy
    monkeypatch.setattr(
        publishing._Publisher, "add_copy", lambda *args: made.append(add_copy(*args))
    )
    return made


@pytest.mark.core
@pytest.mark.parametrize("with_options", [False, True])
@on("redis", "rabbitmq")
def test_the_messages_are_those_of_apply_async_field_by_field(
    cluster, backend, copies, with_options
):
    queue = cluster.add_queue("routed")
    cluster.configure(task_routes={"batch": {"queue": queue}})
    options = {
        "headers": {"tenant": "é"},
        "eta": cluster.app.now(),
        "priority": 3,
        "compression": "zlib",
    }
    options = (
        {**options, "link": cluster.app.signature("plain", task_id="next")} if with_options else {}
    )
    task = define(cluster, time_limit=5)
    for args, kwargs in CALLS:
        task.apply_async(args, kwargs, **options)
    expected = read(cluster, queue, len(CALLS))
    results = task.apply_many(CALLS, **options)
    assert read(cluster, queue, len(CALLS)) == expected
    assert (len({result.id for result in results}), len(copies)) == (len(CALLS), 3 + 1)


@on("redis", "quorum", "sqs")
def test_many_calls_run_in_order_and_give_their_results(cluster, backend, broker, copies):
    count = 25 if broker == "sqs" else 600
    results = define(cluster).apply_many(((n,), {"do": "succeed"}) for n in range(count))
    cluster.worker(batch={"flush_every": count})
    assert [result.get(timeout=30) for result in results[::7]] == list(range(0, 2 * count, 14))
    assert broker == "sqs" or cluster.batches() == [list(range(count))]
    assert len(copies) > 0.9 * count
    cluster.assert_nothing_left()


@on("redis", "rabbitmq")
def test_signals_routers_and_overrides_see_every_call(cluster, copies):
    class Tagging(Batches):
        def apply_async(self, args=None, kwargs=None, **options):
            return super().apply_async(args, kwargs, headers={"n": args[0]}, **options)

    def stamp(headers, body, **_):
        headers["trace"] = body[0][0]

    odd = cluster.add_queue("odd")
    task = define(cluster)
    signals.before_task_publish.connect(stamp)
    try:
        task.delay_many((n,) for n in range(3))
    finally:
        signals.before_task_publish.disconnect(stamp)
    assert [fields["trace"] for fields in read(cluster, cluster.queue, 3)] == [0, 1, 2]
    cluster.app.task(name="tagging", base=Tagging, shared=False)(never_run).delay_many(
        (n,) for n in range(3)
    )
    assert [fields["n"] for fields in read(cluster, cluster.queue, 3)] == [0, 1, 2]
    cluster.app.amqp.router.routes = [
        lambda name, args, *_, **__: {"queue": odd} if args[0] % 2 else None
    ]
    task.delay_many((n,) for n in range(5))
    assert (cluster.broker.depth(odd), cluster.broker.depth(cluster.queue), copies) == (2, 3, [])


@on("redis", "rabbitmq")
def test_the_error_says_which_calls_were_sent_when_the_broker_goes(cluster, proxy):
    cluster.configure({"max_retries": 0}, task_publish_retry=False, **cluster.behind(proxy))

    def calls():
        for number in range(1000):
            if number == 600:
                proxy.close()
            yield (number,)

    with pytest.raises(PublishError, match="500 calls of batch were sent") as caught:
        define(cluster).delay_many(calls())
    assert list(caught.value.sent) == list(range(500))
    assert set(caught.value.uncertain) <= set(range(500, 750))
    assert cluster.broker.depth(cluster.queue) == 500
    assert pickle.loads(pickle.dumps(PublishError("text"))).args == ("text",)


@on("redis", "rabbitmq")
def test_a_pooled_connection_that_has_died_is_replaced(cluster, proxy):
    cluster.configure(**cluster.behind(proxy))
    task = define(cluster)
    task.delay_many([(0,)])
    proxy.cut()
    task.delay_many([(1,), (2,)])
    assert cluster.broker.depth(cluster.queue) == 3


class Overriding(Batches):
    def apply_async(self, *args, **options):
        return super().apply_async(*args, **options)


@pytest.fixture
def published():
    """The ids that a receiver of ``after_task_publish`` has seen."""
    ids = []

    def note(headers, **_):
        ids.append(headers["id"])

    signals.after_task_publish.connect(note)
    yield ids
    signals.after_task_publish.disconnect(note)


@pytest.mark.core
@pytest.mark.parametrize("way", ["plain", "receiver", "mandatory", "override", "connection"])
@on("rabbitmq")
def test_calls_that_the_broker_refuses_are_not_among_the_sent(cluster, request, way):
    cluster.configure({"confirm_publish": False})  # Celery's default
    cluster.queues[cluster.queue] |= {"x-max-length": 10, "x-overflow": "reject-publish"}
    task = define(cluster, Overriding if way == "override" else Batches)
    seen = request.getfixturevalue("published") if way == "receiver" else None
    with cluster.app.connection_for_write() as connection, pytest.raises(PublishError) as caught:
        options = {"mandatory": {"mandatory": True}, "connection": {"connection": connection}}
        task.apply_many(
            [(n,) for n in range(100)], retry_policy={"max_retries": 1}, **options.get(way, {})
        )
    assert (list(caught.value.sent), caught.value.uncertain) == (list(range(10)), {})
    ids = [result.id for result in caught.value.sent.values()]
    assert seen is None or seen == ids
    assert cluster.broker.depth(cluster.queue) == 10


@pytest.mark.core
@on("rabbitmq")
def test_a_mandatory_call_that_reaches_no_queue_is_not_among_the_sent(cluster):
    task = define(cluster)
    task.delay(0)
    nowhere = {"queue": f"missing-{cluster.queue}", "declare": []}
    cluster.app.amqp.router.routes = [
        lambda name, args, *_, **__: dict(nowhere) if args[0] % 2 else None
    ]
    with pytest.raises(PublishError, match="NO_ROUTE") as caught:
        task.apply_many([(n,) for n in range(5)], mandatory=True)
    assert (list(caught.value.sent), caught.value.uncertain) == ([0, 2, 4], {})
    assert cluster.broker.depth(cluster.queue) == 1 + 3


@on("own_rabbitmq")
def test_confirm_timeout_ends_every_wait_during_an_alarm(cluster):
    cluster.configure({"confirm_publish": False})
    task = define(cluster)
    overriding = cluster.app.task(name="other", base=Overriding, shared=False)(never_run)
    undeclared = cluster.add_queue("new")

    def outcome(task, count, **options):
        calls = [(n,) for n in range(count)]
        sending = threads.submit(task.apply_many, calls, confirm_timeout=1, **options)
        error = sending.exception(PATIENCE)
        assert isinstance(error, PublishError)
        return list(error.sent), list(error.uncertain)

    def block(producer):
        producer.publish("junk", routing_key="nowhere")
        return producer

    task.delay(0)
    with ThreadPoolExecutor(1) as threads:
        cluster.broker.ctl("set_vm_memory_high_watermark", "0")
        try:
            wait_for(
                lambda: "block" in cluster.broker.ctl("list_connections", "state"), "the alarm"
            )
            seen = [outcome(task, 3), outcome(task, 1), outcome(overriding, 3)]
            seen.append(outcome(task, 3, retry=False))
            for found, unsure in zip(seen, ([0, 1, 2], [0], [0], [0, 1, 2]), strict=True):
                assert found in (([], unsure), ([], []))  # a slow declaration ends it sooner
            assert ([], [0, 1, 2]) in seen
            # On a connection that is blocked already, it does not come to the sending.
            for options in {}, {"queue": undeclared}:
                producer = cluster.app.amqp.Producer(cluster.app.connection_for_write())
                assert outcome(task, 3, producer=block(producer), **options) == ([], [])
        finally:
            cluster.broker.ctl("set_vm_memory_high_watermark", "0.6")
    assert len(task.apply_many([(1,), (2,)], queue=undeclared, confirm_timeout=PATIENCE)) == 2
    assert cluster.broker.depth(undeclared) == 2


def leave_confirms_unset(cluster):
    del cluster.conf["broker_transport_options"]["confirm_publish"]


@pytest.mark.core
@on("rabbitmq")
def test_by_default_a_call_that_rabbitmq_refuses_raises_however_it_is_sent(cluster):
    leave_confirms_unset(cluster)
    cluster.configure(task_send_sent_event=True, result_backend="rpc://")
    cluster.queues[cluster.queue] |= {"x-max-length": 7, "x-overflow": "reject-publish"}
    task = define(cluster)
    plain = cluster.app.task(name="plain", shared=False)(never_run)
    with cluster.app.connection_for_write() as connection:
        ways = [
            lambda: task.delay(1),
            lambda: task.s(1).delay(),
            lambda: group(task.s(1)).delay(),
            lambda: (task.s(1) | plain.s()).delay(),
            lambda: task.apply_async((1,), connection=connection),
            lambda: task.apply_async((1,), {}, "id", cluster.app.amqp.Producer(connection)),
            lambda: task.apply_async((1,), retry=False),
        ]
        for count, way in enumerate(ways, 1):
            way()
            assert cluster.broker.depth(cluster.queue) == count
        for way in ways:
            with pytest.raises(OperationalError, match="refused"):
                way()
            plain.delay(1)  # as under stock Celery, it does not learn of the refusal
    room = cluster.add_queue("room")
    assert len(task.apply_many([(1,), (2,)], queue=room)) == cluster.broker.depth(room) == 2


@on("rabbitmq")
def test_a_call_that_one_queue_refuses_reaches_the_others_once(cluster):
    leave_confirms_unset(cluster)
    good = cluster.add_queue("good")
    full = cluster.add_queue("full", **{"x-max-length": 0, "x-overflow": "reject-publish"})
    task = define(cluster)
    exchange = Exchange(cluster.queue + "x", "topic", auto_delete=True)
    with cluster.broker.connect() as connection:
        exchange(connection).declare()
        for name in good, full:
            queue = cluster.app.amqp.queues[name](connection)
            queue.declare()
            queue.bind_to(exchange, "key")
    with pytest.raises(OperationalError, match="refused"):
        task.apply_async((1,), exchange=exchange.name, routing_key="key")
    wait_for(lambda: cluster.broker.depth(good))
    assert cluster.broker.depth(good) == 1


FORKING = """
import os, sys
from celery import Celery
from celery_batches import Batches

app = Celery(broker=sys.argv[1])

@app.task(base=Batches, queue=sys.argv[2])
def task(requests): ...

task.delay(0)
for number in 1, 2:
    if not (child := os.fork()):
        task.delay(number)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
task.delay(3)
"""


@on("rabbitmq")
def test_the_children_of_a_bare_fork_have_confirms_of_their_own(cluster):
    command = [sys.executable, "-c", FORKING, cluster.broker.url, cluster.queue]
    subprocess.run(command, check=True, timeout=PATIENCE)
    assert cluster.broker.depth(cluster.queue) == 4


@on("rabbitmq")
def test_a_later_base_class_can_put_off_the_sending(cluster):
    leave_confirms_unset(cluster)
    later = []

    class OnCommit(Task):
        def apply_async(self, *args, **options):
            later.append(partial(super().apply_async, *args, **options))

    define(cluster, base=type("Both", (Batches, OnCommit), {})).delay(1)
    later[0]()
    wait_for(lambda: cluster.broker.depth(cluster.queue) == 1)


@on("rabbitmq")
def test_a_producer_can_opt_out_of_confirms(cluster):
    cluster.configure({"confirm_publish": False})
    cluster.queues[cluster.queue] |= {"x-max-length": 1, "x-overflow": "reject-publish"}
    task = define(cluster)
    assert len({task.delay(n).id for n in range(5)}) == 5


@pytest.mark.core
@on("rabbitmq")
def test_a_confirmed_call_is_celerys_message_and_outlasts_a_dead_connection(cluster, proxy):
    leave_confirms_unset(cluster)
    cluster.configure(**cluster.behind(proxy))
    task = define(cluster)
    for args, kwargs in CALLS:
        Task.apply_async(task, args, kwargs, priority=3)
    expected = read(cluster, cluster.queue, len(CALLS))
    for args, kwargs in CALLS:
        task.apply_async(args, kwargs, priority=3)
        proxy.cut()
    assert read(cluster, cluster.queue, len(CALLS)) == expected


@on("own_rabbitmq")
def test_during_an_alarm_a_call_gives_up_and_leaves_other_tasks_messages(cluster, monkeypatch):
    leave_confirms_unset(cluster)
    task = define(cluster)
    others = cluster.add_queue("others")
    plain = cluster.app.task(name="plain", shared=False)(never_run).s().set(queue=others)
    task.delay(0)
    plain.delay(0)
    with cluster.app.producer_or_acquire() as producer:
        theirs = producer.connection.connection
    with ThreadPoolExecutor(1) as threads, monkeypatch.context() as patch:
        patch.setattr("celery_batches.compat.confirms.TIMEOUT", 1)
        cluster.broker.ctl("set_vm_memory_high_watermark", "0")
        try:
            wait_for(
                lambda: "block" in cluster.broker.ctl("list_connections", "state"), "the alarm"
            )
            for number in 1, 2:
                threads.submit(plain.delay, number).result(PATIENCE)
                error = threads.submit(task.delay, number).exception(PATIENCE)
                assert isinstance(error, OperationalError)
        finally:
            cluster.broker.ctl("set_vm_memory_high_watermark", "0.6")
    task.apply_async((3,), confirm_timeout=PATIENCE)
    assert theirs.connected
    wait_for(lambda: cluster.broker.depth(others) == 3)


def test_a_list_that_redis_refuses_does_not_hide_what_went_to_the_others(cluster):
    odd = cluster.add_queue("odd")
    task = define(cluster)
    task.apply_async(queue=odd)
    cluster.broker.client.set(odd, "not a list")
    cluster.app.amqp.router.routes = [lambda name, args, *_, **__: odd if args[0] % 2 else None]
    with pytest.raises(PublishError, match="WRONGTYPE") as caught:
        task.apply_many([(n,) for n in range(5)], retry=False)
    assert (list(caught.value.sent), caught.value.uncertain) == ([0, 2, 4], {})
    assert cluster.broker.depth(cluster.queue) == 3


@pytest.mark.core
def test_then_fires_once_for_each_result_whenever_that_was_stored(cluster, backend):
    results = define(cluster).delay_many((n,) for n in range(10))
    store = cluster.app.backend
    fired = []
    for number, result in enumerate(results):
        if number < 5:
            store.mark_as_done(result.id, number)
        result.then(lambda done: fired.append(done.result))
    for number in range(5, 10):
        store.mark_as_done(results[number].id, number)
    wait_for(lambda: store.result_consumer.drain_events(timeout=0.01) or len(fired) >= 10, "all")
    assert sorted(fired) == list(range(10))
    copy = pickle.loads(pickle.dumps(results[-1]))
    assert isinstance(copy, AsyncResult) and copy.id == results[-1].id


@on("rabbitmq")
def test_a_queue_that_went_with_the_connection_is_declared_again(cluster, proxy):
    cluster.configure(**cluster.behind(proxy))
    task = define(cluster)
    task.delay(0)
    proxy.cut()
    with cluster.broker.connect() as connection:
        connection.default_channel.queue_delete(cluster.queue)
    task.delay_many([(1,), (2,)])
    assert cluster.broker.depth(cluster.queue) == 2


def test_an_override_sees_that_its_call_was_not_sent(cluster, proxy):
    cluster.configure({"max_retries": 0}, task_publish_retry=False, **cluster.behind(proxy))
    sent = []
    unsent = []

    class Outbox(Batches):
        def apply_async(self, args=None, kwargs=None, **options):
            if args == (2,):
                proxy.close()
            try:
                result = super().apply_async(args, kwargs, **options)
            except OperationalError:
                unsent.append(args[0])
                raise
            sent.append(args[0])
            return result

    with pytest.raises(PublishError) as caught:
        define(cluster, Outbox).delay_many((n,) for n in range(5))
    assert (sent, unsent) == ([0, 1], [2])
    assert (list(caught.value.sent), caught.value.uncertain) == ([0, 1], {})


def test_a_header_that_hides_the_arguments_does_so_in_every_message(cluster):
    define(cluster).apply_many([(1,), (2,)], headers={"argsrepr": "***"})
    assert [fields["argsrepr"] for fields in read(cluster, cluster.queue, 2)] == ["***"] * 2
