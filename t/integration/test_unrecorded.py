"""Outcomes that the result backend or the broker will not take."""

import itertools
import sqlite3
from contextlib import closing, contextmanager

import pytest
from celery import chain, chord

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


def steps(cluster, task, count, **options):
    """Send a chain of this task that doubles 1, and begins at the gate."""
    first = cluster.app.signature(task, (1,), {"do": "succeed", "gate": "gate"}, **options)
    rest = [cluster.app.signature(task, (), {"do": "succeed"}) for _ in range(count - 1)]
    return chain(first, *rest)()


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
    worker = cluster.worker(conf=IMPATIENT, concurrency=2, **tasks)
    results = [cluster.send(task, [1], do="succeed", gate="gate")[0] for task in tasks]
    with down(backend):
        cluster.ledger.open_gate()
        for task in tasks:
            worker.wait_for_log(f"Could not record the outcome of {task}", 3)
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
    cluster.worker(conf=conf, single=options, batch={"flush_every": 1, **options})
    proxy.refuse()  # heartbeats keep the connection that they have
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
def test_a_batchs_chain_waits_for_the_backend(cluster, backend, outage):
    worker = cluster.worker(conf=IMPATIENT, batch={"flush_every": 1, "acks_late": True})
    result = steps(cluster, "batch", 2)
    with outage(backend):
        cluster.ledger.open_gate()
        worker.wait_for_log("1 unrecorded", 2)
    await_outcomes([result])
    cluster.assert_nothing_left()
    assert (result.parent.result, result.result, cluster.numbers().count(2)) == (2, 4, 1)
    assert backend.client.dbsize() == 2  # the tests of it have left nothing


def test_an_id_that_a_database_refuses_fails_alone_and_once(cluster):
    path = cluster.folder / "results.db"
    cluster.configure(result_backend=f"db+sqlite:///{path}")
    worker = cluster.worker(batch={"flush_every": 1, "acks_late": True})
    (first,) = cluster.send("plain", [0])
    worker.wait_for_log("succeeded")  # it makes the tables, which this process does only once
    assert first.get(timeout=30, interval=0.05) == 0
    steps(cluster, "batch", 2, task_id="long" * 20)
    cluster.wait(1, "start", task="batch")
    with closing(sqlite3.connect(path, isolation_level=None, timeout=30)) as database:
        refusal = "WHEN length(NEW.task_id) > 50 BEGIN SELECT RAISE(ABORT, 'too long'); END"
        database.execute(f"CREATE TRIGGER refusal BEFORE INSERT ON celery_taskmeta {refusal}")
        cluster.ledger.open_gate()
        worker.wait_for_log("1 failed")
    cluster.assert_nothing_left()
    assert cluster.numbers("start") == [0, 1]


def test_an_id_that_is_no_file_name_fails_alone_and_once(cluster):
    (cluster.folder / "results").mkdir()
    cluster.configure(result_backend=(cluster.folder / "results").as_uri())
    worker = cluster.worker("-Q", cluster.queue, batch={"flush_every": 4, "acks_late": True})
    link = cluster.app.signature("plain", queue=f"linked-{cluster.queue}")
    results = cluster.send("batch", [0], do="succeed")
    cluster.send("batch", [1], {"task_id": "order/1"}, do="succeed")
    cluster.send("batch", [2], {"task_id": "order/2", "link": link}, do="succeed")
    results += cluster.send("batch", [3], do="succeed")
    worker.wait_for_log("2 succeeded, 2 failed")
    assert [result.get(timeout=30, interval=0.05) for result in results] == [0, 6]
    cluster.assert_nothing_left()  # nor was the link sent
    assert cluster.batches("start") == [[0, 1, 2, 3]]


def test_a_mixin_task_with_its_own_backend_tests_that_one(cluster):
    worker = cluster.worker(module="t.integration.apps.overrides")
    parked = cluster.add_queue("parked")
    (cluster.folder / "results").rmdir()
    cluster.send("own_backend", [1], {"link": cluster.app.signature("plain", queue=parked)})
    worker.wait_for_log("Could not record the outcome of own_backend", 2)
    assert (cluster.numbers("start"), cluster.broker.depth(parked)) == ([1], 1)


@pytest.mark.parametrize("ignore", [True, False], ids=["result ignored", "result stored"])
def test_a_chord_member_with_nothing_to_store_waits_to_be_counted(cluster, backend, ignore):
    options = {"acks_late": True, "ignore_result": ignore}
    tasks = {"batch": {"flush_every": 1, **options}, "single": options}
    worker = cluster.worker(conf=IMPATIENT, concurrency=2, **tasks)
    kwargs = {"do": "succeed", "gate": "gate"}
    header = [cluster.app.signature(task, (1,), kwargs, ignore_result=ignore) for task in tasks]
    result = chord(header)(cluster.app.signature("plain"))
    if not ignore:
        cluster.wait(2, "start")
        for member in result.parent:  # as if the outage began between a member's two writes
            cluster.app.backend.store_result(member.id, 2, "SUCCESS")
    with read_only(backend):
        cluster.ledger.open_gate()
        for task in tasks:
            worker.wait_for_log(f"Could not record the outcome of {task}", 2)
    await_outcomes([result])
    cluster.assert_nothing_left()


@pytest.mark.core
def test_a_chord_that_cannot_fail_its_body_is_not_taken_for_an_outage(cluster, backend):
    """On Celery 5.2 a body that is a chain has no id, and storing its failure raises."""
    worker = cluster.worker(batch={"flush_every": 1, "acks_late": True}, single={"acks_late": True})
    members = itertools.product(["batch", "single"], [False, True])
    for number, (task, ignore) in enumerate(members):
        member = cluster.app.signature(task, (number,), {"do": "fail"}, ignore_result=ignore)
        chord([member])(cluster.app.signature("plain") | cluster.app.signature("plain"))
    cluster.wait(4, "start")
    worker.wait_for_log("1 failed", 2)
    cluster.assert_nothing_left()
    assert cluster.numbers("start") == [0, 1, 2, 3]


@pytest.mark.parametrize(("task", "outage"), [("own_call", down), ("own_start", read_only)])
def test_a_mixin_tasks_chain_stops_in_an_outage_and_loses_no_result(cluster, backend, task, outage):
    worker = cluster.worker(conf=IMPATIENT, module="t.integration.apps.overrides")
    last = steps(cluster, task, 3)
    results = [last.parent.parent, last.parent, last]
    with outage(backend):
        cluster.ledger.open_gate()
        for result in results[:2]:
            worker.wait_for_log(f"Could not record the outcome of {task}[{result.id}]", 2)
        assert cluster.numbers("start") == [1]
    assert cluster.wait(6) == [1, 1, 2, 2, 4, 4]
    cluster.assert_nothing_left()
    assert [result.result for result in results] == [2, 4, 8]


def test_another_worker_does_not_send_a_mixin_tasks_chain_again_in_an_outage(cluster, backend):
    first = cluster.worker(conf=IMPATIENT, single={"acks_late": True})
    parked = cluster.add_queue("parked")
    link = {"link": cluster.app.signature("plain", queue=parked)}
    (result,) = cluster.send("single", [1], link, gate="gate")
    with down(backend):
        cluster.ledger.open_gate()
        first.wait_for_log("Could not record the outcome of single")
        first.kill("SIGTERM")
        assert first.wait() == 0
        second = cluster.worker("-Q", cluster.queue, conf=IMPATIENT, single={"acks_late": True})
        second.wait_for_log("Could not record the outcome of single")
        assert (cluster.numbers("start"), cluster.broker.depth(parked)) == ([1], 1)
    await_outcomes([result])


def test_a_retry_after_which_the_body_returns_does_not_multiply_in_an_outage(cluster, backend):
    worker = cluster.worker(conf=IMPATIENT, single={"acks_late": True})
    cluster.send("single", [1], do="quiet-retry", gate="gate", show=True)
    with down(backend):
        cluster.ledger.open_gate()
        worker.wait_for_log("Could not record the outcome of single", 4)
        assert retries_of(cluster) == [0]
    cluster.wait(4)
    cluster.assert_nothing_left()
    assert sorted(retries_of(cluster)) == [0, 0, 1, 1]


def test_an_error_that_is_not_the_backends_ends_a_mixin_task(cluster, backend):
    cluster.worker(module="t.integration.apps.overrides", single={"acks_late": True})
    results = cluster.send("broken", [0], do="raise") + cluster.send(
        "single", [1], do="MemoryError"
    )
    cluster.send("single", [2], do="garble")
    wait_for(lambda: all(result.state == "FAILURE" for result in results), "the failures")
    cluster.assert_nothing_left()
    assert cluster.numbers("start") == [0, 1, 2]


def test_a_state_that_does_not_decode_fails_one_request_of_a_batch(cluster, backend):
    options = {"flush_every": 2, "acks_late": True}
    worker = cluster.worker(conf={"batches_fast_path": False}, batch=options)
    cluster.send("batch", [0], do="garble")
    cluster.send("batch", [1], do="succeed")
    worker.wait_for_log("1 failed, 1 succeeded")
    cluster.assert_nothing_left()
    assert cluster.numbers("start") == [0, 1]


@pytest.mark.core
def test_a_broken_errback_or_link_is_not_taken_for_an_outage(cluster, backend, proxy):
    tasks = {"batch": {"flush_every": 3, "acks_late": True}, "single": {"acks_late": True}}
    worker = cluster.worker(module="t.integration.apps.overrides", **tasks)
    errback = {"link_error": cluster.app.signature("broken_errback")}
    proxy.close()
    results = cluster.send("batch", [proxy.port], errback, do="fail")
    results += cluster.send("batch", [1], {"link": {"options": {}}}, do="succeed")
    results += cluster.send("batch", [2], do="succeed")
    results += cluster.send("single", [proxy.port], errback, do="fail")
    worker.wait_for_log("2 failed, 1 succeeded")
    await_outcomes(results)
    cluster.assert_nothing_left()
    assert [result.state for result in results] == ["FAILURE", "FAILURE", "SUCCESS", "FAILURE"]
    assert cluster.numbers("start") == [1, 2, proxy.port, proxy.port]
