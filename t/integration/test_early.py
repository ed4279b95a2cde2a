"""``succeed`` and ``fail`` with ``now=True``."""

import pytest
from celery import signature

from t.harness.marks import across, on
from t.harness.process import PATIENCE, wait_for

MODULE = "t.integration.apps.early"


def send_three(cluster, task="batch", **last):
    next_queue = cluster.add_queue("next")
    link = {"link": signature("next", queue=next_queue)}
    good = cluster.send(task, [1], link, now="succeed")
    bad = cluster.send(task, [2], {"link_error": signature("errback")}, now="fail")
    return *good, *bad, *cluster.send(task, [3], **last), next_queue


@pytest.mark.parametrize("task", ["batch", "other"], ids=["sync", "async"])
@across("*redis/prefork", "rabbitmq/threads", "redis/solo", "redis/gevent", "redis/eventlet")
def test_the_caller_and_the_canvas_go_on_while_the_batch_runs(cluster, backend, pool, task):
    good, bad, slow, next_queue = send_three(cluster, task)
    cluster.worker("-Q", cluster.queue, module=MODULE, pool=pool, batch={"flush_every": 3})
    wait_for(lambda: (good.state, bad.state) == ("SUCCESS", "FAILURE"))
    wait_for(lambda: cluster.dead(task) == 1 and cluster.numbers("errback"))
    assert (good.result, slow.state, cluster.broker.depth(next_queue)) == (2, "PENDING", 1)
    cluster.ledger.open_gate()
    assert slow.get(PATIENCE) == 6
    cluster.workers[0].wait_for_log("2 succeeded, 1 failed")
    assert (cluster.numbers("errback"), cluster.broker.depth(next_queue)) == ([2], 1)
    assert cluster.dead(task) == 1


@pytest.mark.parametrize("then", ["raise", "die"])
def test_an_early_outcome_stands_whatever_becomes_of_its_batch(cluster, backend, then):
    good, bad, last, next_queue = send_three(cluster, then=then)
    cluster.ledger.open_gate()
    options = {"flush_every": 3, "isolate_failures": True, "max_outage": None}
    cluster.worker("-Q", cluster.queue, module=MODULE, batch=options).holds(0)
    wait_for(last.ready)
    assert cluster.batches("start") == [[1, 2, 3], [3]]
    assert (good.result, repr(bad.result)) == (2, "ValueError('bad')")
    assert (cluster.numbers("errback"), cluster.broker.depth(next_queue)) == ([2], 1)


@on("redis", "rabbitmq")
def test_with_no_backend_an_early_outcome_outlasts_its_worker(cluster):
    send_three(cluster)
    options = {"flush_every": 3, "lease": 1}
    first = cluster.worker("-Q", cluster.queue, module=MODULE, batch=options)
    cluster.wait(3, "start")
    first.holds(1)
    first.ask("inflight")  # the acks go in the tick that ends their deliveries
    first.kill("SIGKILL")
    cluster.worker("-Q", cluster.queue, module=MODULE, batch={**options, "flush_interval": 0.1})
    cluster.wait(4, "start")
    assert cluster.batches("start") == [[1, 2, 3], [3]]


def test_an_early_outcome_that_meets_an_outage_is_recorded_at_the_end(cluster, backend):
    backend.container.kill("SIGKILL")
    backend.container.wait()
    conf = {"result_backend_transport_options": {"retry_policy": {"max_retries": 0}}}
    worker = cluster.worker(module=MODULE, conf=conf, batch={"flush_every": 1})
    with cluster.app.producer_or_acquire() as producer:
        message = cluster.app.amqp.as_task_v2("early", "batch", (1,), {"now": "succeed"})
        cluster.app.amqp.send_task_message(producer, "batch", message, queue=cluster.queue)
    worker.wait_for_log("Could not record the outcome")
    backend.start()
    cluster.ledger.open_gate()
    wait_for(lambda: cluster.app.AsyncResult("early").result == 2)
    assert cluster.batches("start") == [[1]]
