"""Revoking, limits, scaling and inspection."""

import subprocess
import sys

import pytest

from t.harness.marks import across, holds_etas, since
from t.harness.options import NEVER
from t.harness.process import wait_for
from t.harness.programs import ROOT


@pytest.mark.core
def test_revoked_and_expired_requests_are_dropped_up_to_dispatch(cluster, backend):
    worker = cluster.worker(batch={"flush_every": 4, "acks_late": True})
    cluster.send("plain", [100], gate="gate")
    cluster.wait(1, "start")
    _, revoked, _ = cluster.send("batch", range(3))
    (expired,) = cluster.send("batch", [3], {"expires": 1})
    (clock,) = cluster.send("other", [101], {"countdown": 1})
    wait_for(lambda: worker.ask("query_task", ids=[clock.id]), "the last message to arrive")
    worker.ask("revoke", task_id=revoked.id)
    wait_for(lambda: not worker.ask("scheduled"), "a second")
    cluster.ledger.open_gate()
    cluster.wait(3)
    assert cluster.batches(task="batch") == [[0, 2]]
    wait_for(lambda: revoked.state == expired.state == "REVOKED", "both to be recorded")


@across("*redis/prefork", "redis/threads", "rabbitmq/gevent")
def test_terminating_one_request_costs_its_neighbours_nothing(cluster, backend, pool):
    worker = cluster.worker(pool=pool, batch={"flush_every": 3, "acks_late": True})
    results = cluster.send("batch", range(3), do="succeed", gate="gate")
    cluster.wait(3, "start")
    worker.runs(3)
    worker.ask("revoke", task_id=results[1].id, terminate=True)
    worker.holds(2)
    cluster.ledger.open_gate()
    assert [results[n].get(timeout=30) for n in (0, 2)] == [0, 4]
    wait_for(results[1].ready)
    assert results[1].state == "REVOKED"
    assert cluster.batches("start") == [[0, 1, 2]]
    cluster.assert_nothing_left()


@across("redis/prefork", "redis/gevent")
def test_terminating_every_request_ends_the_batch(cluster, backend, pool):
    worker = cluster.worker(pool=pool, batch={"flush_every": 2})
    results = cluster.send("batch", range(2), gate="never")
    worker.runs(2)
    worker.ask("revoke", task_id=[result.id for result in results], terminate=True)
    cluster.send("batch", [2, 3])
    assert cluster.wait(2) == [2, 3]
    wait_for(lambda: all(result.ready() for result in results))
    assert [result.state for result in results] == ["REVOKED"] * 2
    cluster.assert_nothing_left()


def test_the_rate_limit_counts_batches_and_blocks_no_other_queue(cluster):
    own = cluster.add_queue("own")
    cluster.send("batch", range(100), {"queue": own})
    worker = cluster.worker(batch={"flush_every": 5, "rate_limit": "1/h"})
    cluster.wait(5)
    cluster.send("plain", range(10))
    cluster.wait(10, task="plain")
    assert cluster.batches(task="batch") == [[0, 1, 2, 3, 4]]
    worker.ask("rate_limit", task_name="batch", rate_limit="100/s")
    assert cluster.wait(100, task="batch") == list(range(100))


@pytest.mark.core
def test_autoscale_grows_the_pool_for_batches(cluster):
    worker = cluster.worker("--autoscale=3,0", batch={"flush_every": 2})
    cluster.send("batch", range(8), gate="gate")
    cluster.wait(6, "start")
    worker.runs(6)
    worker.holds(8)
    assert [request["args"] for request in worker.ask("reserved")] == [[6], [7]]
    cluster.ledger.open_gate()
    assert cluster.wait(8) == list(range(8))


def test_disabling_prefetch_does_not_cap_a_batch(cluster):
    cluster.worker(conf={"worker_disable_prefetch": True}, batch={"flush_every": 50})
    cluster.send("batch", range(50))
    cluster.wait(50)
    assert cluster.batches() == [list(range(50))]


@pytest.mark.core
@holds_etas
def test_inspection_shows_batch_work(cluster):
    worker = cluster.worker(batch={"flush_every": 2, "flush_interval": NEVER, "acks_late": True})
    running = cluster.send("batch", range(2), gate="gate")
    worker.runs(2)  # the messages of one fetch have the same age
    (waiting,) = cluster.send("batch", [2])
    (later,) = cluster.send("batch", [3], {"countdown": NEVER})
    worker.holds(4)
    active = wait_for(lambda: worker.ask("active"), "the batch to start")
    assert [(request["id"], request["args"]) for request in active] == [
        (running[n].id, [n]) for n in range(2)
    ]
    assert active[0]["worker_pid"] == worker.container.children()[0].pid
    assert [request["id"] for request in worker.ask("reserved")] == [waiting.id]
    assert [entry["request"]["id"] for entry in worker.ask("scheduled")] == [later.id]
    found = worker.ask("query_task", ids=[running[0].id, waiting.id, later.id, "unknown"])
    assert [state for state, _ in found.values()] == ["active", "reserved", "scheduled"]
    assert worker.ask("stats")["total"] == {"batch": 2}
    rows = worker.ask("inflight")
    assert [row["state"] for row in rows] == ["running", "running", "ready", "scheduled"]
    assert (rows[2]["task"], rows[2]["id"]) == ("batch", waiting.id)
    assert rows[0]["age"] > rows[3]["age"] > 0

    cluster.ledger.open_gate()
    worker.holds(2)
    summary = worker.ask("batches")["batch"]
    assert (summary["options"]["flush_every"], summary["states"]["ready"]) == (2, 1)
    assert (summary["fill_rate"], summary["flush_reasons"]) == (1, {"size": 1})
    assert summary["oldest_wait"] > 0


@since(5, 4, reason="custom commands on its command line")
def test_the_command_line_knows_our_commands(cluster):
    worker = cluster.worker()
    (result,) = cluster.send("batch", [0])
    worker.holds(1)
    command = [sys.executable, "-m", "celery", "-A", "t.harness.tasks", "inspect", "-t", "30"]
    command += ["-d", worker.hostname(), "inflight"]
    assert result.id in subprocess.check_output(
        command, env=worker.container.env, cwd=ROOT, text=True
    )


def test_the_package_can_be_imported_into_a_running_worker(cluster):
    worker = cluster.worker(pool="threads", module="t.integration.apps.late")
    worker.ask("register")
    cluster.send("batch", range(25))
    assert cluster.wait(20) == list(range(20))
    worker.holds(5)
    worker.kill("SIGTERM")
    assert worker.wait() == 0
    assert (cluster.broker.depth(cluster.queue), cluster.broker.held()) == (5, 0)
