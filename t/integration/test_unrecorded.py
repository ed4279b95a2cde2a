"""Outcomes that the result backend or the broker will not take."""

from contextlib import contextmanager

import pytest
from celery import chain

from t.harness.marks import QUORUM, across, on
from t.harness.process import free_port, wait_for

IMPATIENT = {"result_backend_transport_options": {"retry_policy": {"max_retries": 0}}}


@contextmanager
def down(backend):
    backend.stop()
    try:
        yield
    finally:
        backend.start()


@contextmanager
def read_only(backend):
    """As after a failover."""
    backend.client.replicaof("127.0.0.1", free_port())
    try:
        yield
    finally:
        backend.client.replicaof("NO", "ONE")


def two_steps(cluster, task, **options):
    """Send a chain from this task, which waits at the gate, to "plain" with these options."""
    first = cluster.app.signature(task, (1,), {"do": "succeed", "gate": "gate"})
    return chain(first, cluster.app.signature("plain", **options))()


def retries_of(cluster):
    return [run["seen"][0]["retries"] for run in cluster.ledger.read("start")]


def await_outcomes(results):
    """If the backend returns just after it refused a success, Celery stores that as a failure."""
    wait_for(lambda: all(result.ready() for result in results), "the outcomes")


def test_nothing_is_acked_while_the_backend_is_down(cluster, backend):
    worker = cluster.worker(conf=IMPATIENT, batch={"flush_every": 3, "acks_late": True})
    results = cluster.send("batch", range(3), do="succeed", gate="gate")
    with down(backend):
        cluster.ledger.open_gate()
        worker.wait_for_log("3 unrecorded")
    wait_for(lambda: all(result.state == "SUCCESS" for result in results), "the results")
    cluster.assert_nothing_left()


@across("redis/prefork", "rabbitmq/threads", "redis/gevent", "redis/solo")
def test_a_mixin_task_is_not_acked_while_the_backend_is_down(cluster, backend, pool):
    worker = cluster.worker(pool=pool, conf=IMPATIENT, single={"acks_late": True, "lease": 30})
    (result,) = cluster.send("single", [1], gate="gate")
    with down(backend):
        cluster.ledger.open_gate()
        worker.wait_for_log("Could not record the outcome of single")
    await_outcomes([result])
    cluster.assert_nothing_left()


@QUORUM
@on("rabbitmq")
def test_a_backend_outage_does_not_use_up_a_quorum_queues_deliveries(cluster, backend):
    cluster.queues[cluster.queue] = {"x-queue-type": "quorum", "x-delivery-limit": 1}
    tasks = {"batch": {"flush_every": 1, "acks_late": True}, "single": {"acks_late": True}}
    cluster.worker(conf=IMPATIENT, concurrency=2, **tasks)
    results = [cluster.send(task, [1], do="succeed", gate="gate")[0] for task in tasks]
    with down(backend):
        cluster.ledger.open_gate()
        for task in tasks:
            cluster.wait(3, task=task)
    await_outcomes(results)
    cluster.assert_nothing_left()


def test_the_retries_of_acked_requests_go_out_while_the_backend_is_down(cluster, backend):
    cluster.worker(conf=IMPATIENT, batch={"flush_every": 2, "max_retries": 1})
    cluster.send("batch", range(2), do="retry", gate="gate")
    with down(backend):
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
    with read_only(backend):
        results = cluster.send("single", [1], do="kill-once") + cluster.send("single", [2])
        for result in results:
            worker.wait_for_log(f"Could not record the outcome of single[{result.id}]")
    await_outcomes(results)
    cluster.assert_nothing_left()


def test_a_mixin_tasks_retries_do_not_multiply_while_the_backend_is_down(cluster, backend):
    worker = cluster.worker(conf=IMPATIENT, single={"acks_late": True, "max_retries": 3})
    (result,) = cluster.send("single", [1], do="retry", gate="gate", show=True)
    with down(backend):
        cluster.ledger.open_gate()
        worker.wait_for_log("Could not record the outcome of single")
    wait_for(lambda: result.state == "FAILURE", "the last retry to fail")
    cluster.assert_nothing_left()
    retries = retries_of(cluster)
    assert (retries[:3], set(retries[3:])) == ([0, 1, 2], {3})


@pytest.mark.parametrize("outage", [down, read_only])
def test_chains_wait_for_the_backend_and_go_on_once(cluster, backend, outage):
    tasks = {"batch": {"flush_every": 1, "acks_late": True}, "single": {"acks_late": True}}
    worker = cluster.worker(conf=IMPATIENT, **tasks)
    results = [two_steps(cluster, task) for task in tasks]
    with outage(backend):
        cluster.ledger.open_gate()
        for task in tasks:
            worker.wait_for_log(f"Could not record the outcome of {task}", 2)
        assert cluster.numbers("start", task="plain") == []
    wait_for(lambda: all(result.ready() for result in results), "the second steps")
    cluster.assert_nothing_left()
    assert [(result.parent.result, result.result) for result in results] == [(2, 4), (2, 4)]
    assert cluster.numbers(task="plain") == [2, 2]


def test_a_chain_does_not_multiply_when_a_subclass_calls_the_body_itself(cluster, backend):
    worker = cluster.worker(conf=IMPATIENT, module="t.integration.apps.overrides")
    result = two_steps(cluster, "own_call", ignore_result=True)
    with down(backend):
        cluster.ledger.open_gate()
        worker.wait_for_log("Could not record the outcome of own_call", 3)
    await_outcomes([result.parent])
    cluster.wait(2, task="plain")
    cluster.assert_nothing_left()
    assert cluster.numbers() == [1, 1, 2, 2]


def test_a_retry_after_which_the_body_returns_waits_for_the_backend(cluster, backend):
    worker = cluster.worker(conf=IMPATIENT, single={"acks_late": True})
    (result,) = cluster.send("single", [1], do="quiet-retry", gate="gate", show=True)
    with down(backend):
        cluster.ledger.open_gate()
        worker.wait_for_log("Could not record the outcome of single", 2)
    wait_for(lambda: any(retries_of(cluster)), "the retry")
    await_outcomes([result])
    cluster.assert_nothing_left()
    assert retries_of(cluster).count(1) == 1


def test_an_error_that_is_not_the_backends_ends_a_mixin_task(cluster, backend):
    cluster.worker(module="t.integration.apps.overrides", single={"acks_late": True})
    results = cluster.send("broken", [0], do="raise") + cluster.send(
        "single", [1], do="MemoryError"
    )
    wait_for(lambda: all(result.state == "FAILURE" for result in results), "the failures")
    cluster.assert_nothing_left()
    assert cluster.numbers("start") == [0, 1]
