"""What 0.11's users rely on from a worker. tox runs this on 0.11 too."""

import time

import pytest

from t.harness.marks import across, on
from t.harness.process import wait_for


def start(cluster, **options):
    cluster.configure(worker_prefetch_multiplier=10)
    return cluster.worker(module="t.compat.app", **options)


@across("*redis/prefork", "*rabbitmq/prefork", "redis/threads", "redis/solo", "*redis/gevent",
        "*redis/eventlet")  # fmt: skip
@pytest.mark.unforked
def test_the_body_gets_a_list_of_requests_in_order(cluster, pool):
    start(cluster, pool=pool)
    results = cluster.send("inspect", range(4), {"headers": {"tenant": "é"}}, colour="red")
    cluster.wait(4)
    runs = cluster.ledger.read("end")
    assert [n for run in runs for n in run["numbers"]] == [0, 1, 2, 3]
    assert {(run["types"], run["current"]) for run in runs} == {(True, "inspect")}
    assert runs[0]["requests"][0] == {
        "id": results[0].id,
        "name": "inspect",
        "kwargs": {"colour": "red"},
        "hostname": "w1@test",
        "tenant": "é",
        "retries": 0,
        "queue": cluster.queue,
    }
    cluster.assert_nothing_left()


def test_the_body_stores_results_itself_or_none_is_stored(cluster, backend):
    start(cluster)
    (nothing,) = cluster.send("double", [0], how="nothing")
    results = [cluster.send("double", [2], how=how)[0] for how in (None, "positional", "bare")]
    assert [result.get(timeout=30) for result in results] == [4, 4, 4]
    assert nothing.state == "PENDING"
    cluster.assert_nothing_left()


@on("rabbitmq")
def test_results_reach_an_rpc_backend(cluster):
    cluster.configure(result_backend="rpc://")
    start(cluster)
    assert [result.get(timeout=30) for result in cluster.send("double", [1, 2])] == [2, 4]
    cluster.assert_nothing_left()


def test_subclasses_override_init_call_and_flush(cluster):
    start(cluster)
    cluster.send("unique", [1, 2, 1, 3])
    assert cluster.wait(3) == [1, 2, 3]
    assert [entry["size"] for entry in cluster.ledger.read("called")] == [3]
    cluster.assert_nothing_left()


def test_flush_may_ack_what_it_then_runs(cluster):
    start(cluster)
    cluster.send("hasty", range(2))
    assert cluster.wait(2) == [0, 1]
    cluster.assert_nothing_left()


@pytest.mark.parametrize("task", ["early", "late"])
def test_acks_go_through_the_request_class_when_they_are_due(cluster, task):
    start(cluster)
    cluster.send(task, [0])
    cluster.wait(1, "built")
    assert cluster.numbers("acked") == []
    cluster.send(task, [1])
    cluster.wait(2, "start")
    if task == "early":
        wait_for(lambda: cluster.broker.held() == 0, "the early acks")
    else:
        assert (cluster.numbers("acked"), cluster.broker.held()) == ([], 2)
    cluster.ledger.open_gate()
    cluster.wait(2)
    cluster.assert_nothing_left()
    assert cluster.numbers("acked") == cluster.numbers("built") == [0, 1]


def test_an_early_ack_is_asked_for_once_even_if_it_is_not_passed_on(cluster):
    start(cluster)
    cluster.send("unacked", range(4))
    cluster.wait(4)
    cluster.send("inspect", [100])  # one process: the earlier batches are over when it has run
    cluster.wait(5)
    assert cluster.numbers("acked") == [0, 1, 2, 3]


def test_signals_come_once_a_message_and_once_a_batch(cluster):
    start(cluster, signals={})
    cluster.send("unique", range(4))
    wait_for(lambda: len(cluster.ledger.read("signal")) == 3, "three signals")
    assert cluster.numbers("received") == [0, 1, 2, 3]
    assert [entry["said"] for entry in cluster.ledger.read("signal")] == [
        ["prerun", "unique", 4],
        ["success", "unique", None],
        ["postrun", "unique", "SUCCESS"],
    ]


def test_a_task_registered_on_a_live_worker(cluster):
    start(cluster, pool="threads").ask("register")
    cluster.send("newcomer", range(2))
    assert cluster.wait(2) == [0, 1]
    cluster.assert_nothing_left()


@pytest.mark.core
@on("redis", "rabbitmq")
def test_protocols_serializers_compression_and_countdown(cluster):
    cluster.configure(accept_content=["json", "pickle"])
    start(cluster)
    cluster.send("inspect", [0], {"serializer": "pickle"})
    cluster.send("inspect", [1], {"compression": "gzip"})
    with cluster.app.producer_or_acquire() as producer:
        body = {"task": "inspect", "id": "old", "args": [2], "kwargs": {}}
        producer.publish(body, exchange="", routing_key=cluster.queue)
        hybrid = {"task": "inspect", "id": "hybrid"}
        producer.publish({**body, "args": [3]}, headers=hybrid, routing_key=cluster.queue)
    due = time.time() + 1
    cluster.send("inspect", [4], {"countdown": 1})
    assert cluster.wait(5) == [0, 1, 2, 3, 4]
    assert all(run["at"] >= due for run in cluster.ledger.read("end") if 4 in run["numbers"])
    cluster.assert_nothing_left()
