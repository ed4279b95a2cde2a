"""Outcomes that the result backend or the broker will not take."""

from functools import partial

import pytest
from celery import chain

from t.harness.marks import QUORUM, across, on
from t.harness.process import free_port, wait_for

IMPATIENT = {"result_backend_transport_options": {"retry_policy": {"max_retries": 0}}}


def await_outcomes(results):
    """If the backend returns just after it refused a success, Celery stores that as a failure."""
    wait_for(lambda: all(result.ready() for result in results), "the outcomes")


def test_nothing_is_acked_while_the_backend_is_down(cluster, backend):
    worker = cluster.worker(conf=IMPATIENT, batch={"flush_every": 3, "acks_late": True})
    results = cluster.send("batch", range(3), do="succeed", gate="gate")
    backend.stop()
    cluster.ledger.open_gate()
    worker.wait_for_log("3 unrecorded")
    backend.start()
    wait_for(lambda: all(result.state == "SUCCESS" for result in results), "the results")
    cluster.assert_nothing_left()


@across("redis/prefork", "rabbitmq/threads", "redis/gevent", "redis/solo")
def test_a_mixin_task_is_not_acked_while_the_backend_is_down(cluster, backend, pool):
    worker = cluster.worker(pool=pool, conf=IMPATIENT, single={"acks_late": True, "lease": 30})
    (result,) = cluster.send("single", [1], gate="gate")
    backend.stop()
    cluster.ledger.open_gate()
    worker.wait_for_log("Could not record the outcome of single")
    backend.start()
    await_outcomes([result])
    cluster.assert_nothing_left()


@QUORUM
@on("rabbitmq")
def test_a_backend_outage_does_not_use_up_a_quorum_queues_deliveries(cluster, backend):
    cluster.queues[cluster.queue] = {"x-queue-type": "quorum", "x-delivery-limit": 1}
    tasks = {"batch": {"flush_every": 1, "acks_late": True}, "single": {"acks_late": True}}
    cluster.worker(conf=IMPATIENT, concurrency=2, **tasks)
    results = [cluster.send(task, [1], do="succeed", gate="gate")[0] for task in tasks]
    backend.stop()
    cluster.ledger.open_gate()
    for task in tasks:
        cluster.wait(3, task=task)
    backend.start()
    await_outcomes(results)
    cluster.assert_nothing_left()


def test_the_retries_of_acked_requests_go_out_while_the_backend_is_down(cluster, backend):
    cluster.worker(conf=IMPATIENT, batch={"flush_every": 2, "max_retries": 1})
    cluster.send("batch", range(2), do="retry", gate="gate")
    backend.stop()
    cluster.ledger.open_gate()
    assert cluster.wait(4) == [0, 0, 1, 1]


def test_a_request_whose_retry_cannot_be_published_is_requeued(cluster, proxy):
    conf = {"broker_write_url": proxy.reroute(cluster.broker.url), "task_publish_retry": False}
    options = {"acks_late": True}
    proxy.close()
    cluster.worker(conf=conf, single=options, batch={"flush_every": 1, **options})
    for task in ("single", "batch"):
        cluster.send(task, [0], do="retry", sleep=0.2)
        cluster.wait(2, "start", task=task)


@pytest.mark.parametrize("acks_failures", [True, False])
def test_a_read_only_backend_loses_no_mixin_task_even_if_killed(cluster, backend, acks_failures):
    options = {"acks_late": True, "acks_on_failure_or_timeout": acks_failures}
    worker = cluster.worker(conf={**IMPATIENT, "worker_lost_wait": 1}, single=options)
    backend.client.replicaof("127.0.0.1", free_port())  # as after a failover
    results = cluster.send("single", [1], do="kill-once") + cluster.send("single", [2])
    try:
        for result in results:
            worker.wait_for_log(f"Could not record the outcome of single[{result.id}]")
    finally:
        backend.client.replicaof("NO", "ONE")
    await_outcomes(results)
    cluster.assert_nothing_left()


def test_a_mixin_tasks_retries_do_not_multiply_while_the_backend_is_down(cluster, backend):
    worker = cluster.worker(conf=IMPATIENT, single={"acks_late": True, "max_retries": 3})
    (result,) = cluster.send("single", [1], do="retry", gate="gate", show=True)
    backend.stop()
    cluster.ledger.open_gate()
    worker.wait_for_log("Could not record the outcome of single")
    backend.start()
    wait_for(lambda: result.state == "FAILURE", "the last retry to fail")
    cluster.assert_nothing_left()
    retries = [run["seen"][0]["retries"] for run in cluster.ledger.read("start")]
    assert (retries[:3], set(retries[3:])) == ([0, 1, 2], {3})


def test_a_chain_of_mixin_tasks_does_not_multiply_while_the_backend_is_down(cluster, backend):
    worker = cluster.worker(conf=IMPATIENT, single={"acks_late": True})
    step = partial(cluster.app.signature, "single")
    result = chain(step((1,), {"gate": "gate"}), step(), step())()
    backend.stop()
    cluster.ledger.open_gate()
    worker.wait_for_log("Could not record the outcome of single", 2)
    backend.start()
    await_outcomes([result])
    cluster.assert_nothing_left()
    assert cluster.numbers()[:3] == [1, 2, 4]


def test_an_error_that_is_not_the_backends_ends_a_mixin_task(cluster, backend):
    cluster.worker(module="t.integration.apps.broken_hook", single={"acks_late": True})
    results = cluster.send("broken", [0], do="raise") + cluster.send(
        "single", [1], do="MemoryError"
    )
    wait_for(lambda: all(result.state == "FAILURE" for result in results), "the failures")
    cluster.assert_nothing_left()
    assert cluster.numbers("start") == [0, 1]
