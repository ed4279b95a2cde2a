"""One bad message harms neither its neighbours nor the worker."""

import json

import pytest

from t.harness.marks import on
from t.harness.process import wait_for

GOOD = json.dumps([[0], {}, {}])
BAD = {
    "args": ('[5, {"secret": "hunter2"}, {}]', {}),
    "kwargs": ('[["hunter2"], [], {}]', {}),
    "canvas": ('[[0], {}, ["hunter2"]]', {"redelivered": True}),
    "shape": ('"hunter2"', {}),
    "undecodable": ('[["hunter2"', {}),
    "eta": (GOOD, {"eta": "tomorrow"}),
    "limits": (GOOD, {"timelimit": ["soon", None]}),
    "inflate": (GOOD, {"compression": "application/x-gzip"}),
    "pickle": (GOOD, {"content_type": "application/x-python-serialize"}),
}


def publish(cluster, id, body, headers, task="batch"):
    headers = {"lang": "py", "task": task, "id": id, "eta": None, "expires": None, **headers}
    with cluster.app.producer_or_acquire() as producer:
        producer.publish(
            body,
            routing_key=cluster.queue,
            content_type=headers.pop("content_type", "application/json"),
            content_encoding="utf-8",
            headers=headers,
        )


@pytest.mark.parametrize("acks_late", [True, False])
@on("redis", "rabbitmq")
def test_with_no_dead_letter_queue_a_malformed_message_is_logged_and_rejected_alone(
    cluster, broker, acks_late
):
    dead = cluster.add_queue("dead")
    cluster.queues[cluster.queue] |= {
        "x-dead-letter-exchange": dead,
        "x-dead-letter-routing-key": dead,
    }
    with cluster.app.connection_for_write() as connection:
        cluster.app.amqp.queues[dead](connection.default_channel).declare()
    for n, (id, (body, headers)) in enumerate(BAD.items()):
        cluster.send("batch", [n])
        publish(cluster, id, body, headers)
    options = {"flush_interval": 0.2, "acks_late": acks_late, "dead_letter_queue": None}
    worker = cluster.worker("-Q", cluster.queue, batch=options)
    assert cluster.wait(len(BAD)) == list(range(len(BAD)))
    for id in BAD:
        worker.wait_for_log(f"Rejecting malformed message batch[{id}]")
    assert "hunter2" not in worker.logs()
    if broker == "rabbitmq":
        wait_for(lambda: cluster.broker.depth(dead) == len(BAD), "the dead letters")
    del cluster.queues[dead]
    cluster.assert_nothing_left()


def test_nesting_too_deep_to_pickle_is_rejected_alone(cluster):
    cluster.send("batch", [0])
    publish(cluster, "deep", f'[[1], {{"a": {"[" * 800}{"]" * 800}}}, {{}}]', {})
    cluster.send("batch", [2])
    worker = cluster.worker(batch={"flush_every": 3})
    cluster.wait(2)
    # From Python 3.12 pickle may go as deep as JSON does.
    rejected = "Rejecting malformed message batch[deep]" in worker.logs()
    assert cluster.batches() == [[0, 2] if rejected else [0, 1, 2]]
    cluster.assert_nothing_left()


def test_a_malformed_message_for_a_mixin_task_does_not_stop_the_worker(cluster):
    for id, (body, headers) in BAD.items():
        publish(cluster, id, body, headers, task="single")
    cluster.send("single", [7])
    cluster.worker(single={"acks_late": True})
    wait_for(lambda: 7 in cluster.numbers(), "the good message")
    cluster.assert_nothing_left()


@pytest.mark.parametrize("fast_path", [True, False])
def test_junk_and_odd_messages_in_a_redis_list(cluster, fast_path):
    lookalike = b'{"headers": {"lang": "py", "task": "batch", "id": '
    for n, junk in enumerate([b"\xff\xfe", b"[]", b"{}", b"5", lookalike, lookalike + b"1}}"]):
        cluster.send("batch", [2 * n], {"headers": {"odd": "\ud800 \" ]] ' \n"}})
        cluster.send("batch", [2 * n + 1])
        cluster.broker.client.lpush(cluster.queue, junk)
    cluster.send("plain", [12])
    cluster.worker(conf={"batches_fast_path": fast_path}, batch={"flush_interval": 0.1})
    assert cluster.wait(13) == list(range(13))
    cluster.assert_nothing_left()


@pytest.mark.parametrize("task", ["batch", "single"])
@on("redis", "rabbitmq")
def test_what_clients_in_other_languages_send_runs_as_in_stock_celery(cluster, task):
    options = {"acks_late": True}
    worker = cluster.worker(batch={"flush_every": 6, **options}, single=options)
    odd = [{"retries": "0"}, {"retries": 1.0}, {"timelimit": ["30", "20.5"]}, {"id": 7}]
    for n, headers in enumerate(odd):
        publish(cluster, f"odd{n}", json.dumps([[n], {}, {}]), headers, task)
    publish(cluster, "embed", "[[4], {}, []]", {}, task)
    with cluster.app.producer_or_acquire() as producer:
        producer.publish({"task": task, "args": [5], "kwargs": {}}, routing_key=cluster.queue)
    assert cluster.wait(6) == list(range(6))
    cluster.assert_nothing_left()
    assert "ERROR" not in worker.logs()
