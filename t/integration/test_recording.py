"""Outcomes are recorded in one way, however the run ended and whatever the backend is."""

import itertools
import re
from datetime import datetime

import pytest

from t.harness.marks import across, since
from t.harness.process import wait_for

from .test_unrecorded import IMPATIENT, down

BACKENDS = "t.integration.apps.backends"


def states(backend, results):
    keys = [f"celery-task-meta-{result.id}" for result in results]
    return {
        stored and re.search(b'"status": "(.*?)"', stored)[1]
        for stored in backend.client.mget(keys)
    }


@pytest.mark.parametrize("end", ["kill", "time limit"])
def test_other_tasks_go_on_while_a_dead_batch_is_recorded(cluster, backend, end):
    options = {"flush_every": 600, "max_crashes": None, "time_limit": None if end == "kill" else 2}
    results = cluster.send("batch", range(600), do="kill", gate="gate")
    conf = {"worker_lost_wait": 1}
    tasks = {"batch": options, "plain": {"ignore_result": True}}
    client = backend.client
    client.client_pause(600_000, all=False)  # reads go on
    try:
        worker = cluster.worker(concurrency=2, conf=conf, **tasks)
        if end == "kill":
            cluster.ledger.open_gate()
        wait_for(lambda: client.info()["blocked_clients"], "the first write")
        cluster.send("plain", [1000], {"ignore_result": True})
        assert cluster.wait(1) == [1000]
        assert cluster.broker.held() >= 600
    finally:
        client.client_unpause()
    worker.wait_for_log("600 failed")
    assert states(backend, results) == {b"FAILURE"}
    assert max(map(len, worker.logs().splitlines())) < 2000
    cluster.assert_nothing_left()


def test_a_bad_key_backs_off_while_the_backend_is_down(cluster, backend):
    worker = cluster.worker(conf=IMPATIENT, batch={"flush_key": True, "acks_late": True})
    worker.kill("SIGSTOP")
    (result,) = cluster.send("batch", [0])
    with down(backend):
        worker.kill("SIGCONT")
        worker.wait_for_log("Could not record", 3)
    stamps = re.findall(r"\[(\S+ \S+): ERROR/\w+\] Could not record", worker.logs())
    times = [datetime.strptime(stamp, "%Y-%m-%d %H:%M:%S,%f").timestamp() for stamp in stamps]
    first, second = [later - earlier for earlier, later in itertools.pairwise(times[:3])]
    assert (first > 0.9, second > 1.9) == (True, True)
    wait_for(result.failed, "the failure")
    assert isinstance(result.result, KeyError)
    cluster.assert_nothing_left()


@pytest.mark.parametrize("task", ["batch", "single"])
def test_a_refusal_is_known_by_what_the_call_raised(cluster, backend, task):
    conf = {"result_backend": f"{BACKENDS}:Aliased+{backend.url}"}
    tasks = {"batch": {"flush_every": 1, "acks_late": True}, "single": {"acks_late": True}}
    worker = cluster.worker(module=BACKENDS, conf=conf, **tasks)
    (result,) = cluster.send(task, [4], do="succeed")
    worker.wait_for_log("Could not record the outcome")
    cluster.ledger.open_gate("backend")
    assert result.get(timeout=30) == 8
    cluster.assert_nothing_left()


@across("redis/prefork", "redis/threads", "redis/gevent")
def test_a_result_that_a_helper_thread_stored_stands(cluster, backend, pool):
    worker = cluster.worker(module=BACKENDS, pool=pool)
    first, second = cluster.send("threaded", range(2))
    worker.wait_for_log("1 succeeded, 1 failed")
    assert (first.result, second.state) == (7, "FAILURE")
    cluster.assert_nothing_left()


def test_a_backends_own_way_to_store_is_not_bypassed(cluster, backend):
    conf = {"result_backend": f"{BACKENDS}:Audited+{backend.url}"}
    cluster.worker(module=BACKENDS, conf=conf, batch={"flush_every": 3})
    results = cluster.send("batch", range(3), do="succeed")
    assert [result.get(timeout=30) for result in results] == [0, 2, 4]
    assert len(cluster.ledger.read("audit", state="SUCCESS")) == 3


def test_starts_failures_and_linked_results_are_stored_in_bulk(cluster, backend):
    cluster.conf.pop("batches_fast_path", None)
    link = cluster.app.signature("plain", queue=cluster.add_queue("linked"))
    results = cluster.send("batch", range(50), {"link": link}, do="succeed")
    failures = cluster.send("batch", range(50), do="fail")
    backend.client.config_resetstat()
    worker = cluster.worker("-Q", cluster.queue, batch={"flush_every": 100, "track_started": True})
    worker.wait_for_log("50 succeeded, 50 failed")
    # Celery has a transaction for each state that it stores. One tests the backend for the links.
    assert backend.client.info("commandstats")["cmdstat_multi"]["calls"] == 1
    assert [(r.get(timeout=30), len(r.children)) for r in results] == [
        (2 * n, 1) for n in range(50)
    ]
    assert states(backend, failures) == {b"FAILURE"}


def test_a_link_that_cannot_be_sent_costs_no_other_request_its_result(cluster, backend, proxy):
    conf = {"broker_write_url": proxy.reroute(cluster.broker.url), "task_publish_retry": False}
    conf["broker_transport_options"] = {"max_retries": 0}
    worker = cluster.worker(conf=conf, batch={"flush_every": 3})
    proxy.refuse()
    results = cluster.send("batch", [0], do="succeed")
    cluster.send("batch", [1], {"link": cluster.app.signature("plain")}, do="succeed")
    results += cluster.send("batch", [2], do="succeed")
    worker.wait_for_log("2 succeeded, 1 unrecorded")
    assert [result.get(timeout=30) for result in results] == [0, 4]


@since(5, 7, reason="result_failure_expires")
@pytest.mark.parametrize("failure_expires", [7 * 24 * 3600, 0])
def test_a_failure_is_kept_for_its_own_time(cluster, backend, failure_expires):
    conf = {"result_expires": 600, "result_failure_expires": failure_expires}
    results = cluster.send("batch", [0], do="succeed") + cluster.send("batch", [1], do="fail")
    worker = cluster.worker(conf=conf, batch={"flush_every": 2, "track_started": True})
    worker.wait_for_log("1 succeeded, 1 failed")
    success, failure = (backend.client.ttl(f"celery-task-meta-{r.id}") for r in results)
    assert 0 < success <= 600
    assert 600 < failure <= failure_expires if failure_expires else failure == -1
