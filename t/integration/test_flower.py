"""What a real Flower shows for the requests of a batch."""

import json
import sys
from http.client import HTTPConnection

import pytest

from t.harness.process import LocalProcess, free_port, listening, wait_for


@pytest.fixture
def flower(cluster):
    """Start Flower, and return a function that gets its tasks by id."""
    port = free_port()
    setup = {"conf": cluster.conf, "queues": cluster.queues, "folder": str(cluster.folder)}
    env = {"T_SETUP": json.dumps({**setup, "tasks": {}}), "FLOWER_UNAUTHENTICATED_API": "true"}
    command = [sys.executable, "-m", "celery", "-A", "t.harness.tasks", "flower"]
    command += ["--address=127.0.0.1", f"--port={port}"]
    process = LocalProcess("flower", command, cluster.folder, env=env)
    process.is_ready = lambda: listening(port)

    def tasks():
        connection = HTTPConnection("127.0.0.1", port, timeout=60)
        try:
            connection.request("GET", "/api/tasks")
            return json.load(connection.getresponse())
        finally:
            connection.close()

    def hears_events():
        with cluster.app.events.default_dispatcher("probe@test") as dispatcher:
            dispatcher.send("task-received", uuid="probe", name="probe")
        return "probe" in tasks()

    try:
        process.start().ready()
        wait_for(hears_events, "Flower to subscribe")
        yield tasks
    finally:
        process.teardown()
        print(f"--- flower\n{process.logs()}")


def test_flower_shows_the_state_of_each_request(cluster, flower):
    def shows(result, /, *present, **fields):
        def matches():
            task = flower().get(result.id, {})
            return all(map(task.get, present)) and fields.items() <= task.items() and task

        return wait_for(matches, f"Flower to show {present} and {fields}")

    worker = cluster.worker(
        "-E",
        batch={"flush_every": 4, "acks_late": True},
        other={"flush_every": 2, "flush_interval": 300},
        plain={"acks_late": True},
    )
    [ordinary] = cluster.send("plain", [0], do="reject")
    [revoked] = cluster.send("other", [1])
    shows(revoked, state="RECEIVED", name="other")
    worker.ask("revoke", task_id=revoked.id)
    cluster.send("other", [2])
    shows(revoked, state="REVOKED", started=None)

    succeeded, failed, retried, rejected = results = [
        cluster.send("batch", [n], do=do, gate="gate")[0]
        for n, do in enumerate(["succeed", "fail", "retry", "reject"], 3)
    ]
    for result in results:
        shows(result, state="STARTED", name="batch", worker="w1@test")
    # A worker that is stopping does not take the retry, which would at once be RECEIVED again.
    [waiting] = cluster.send("batch", [7])
    shows(waiting, state="RECEIVED")
    worker.kill("SIGTERM")
    worker.wait_for_log("Handing back")
    cluster.ledger.open_gate()

    task = shows(succeeded, "runtime", state="SUCCESS", args="(3,)", result="6")
    assert task["received"] <= task["started"] <= task["succeeded"]
    task = shows(failed, state="FAILURE", exception="ValueError('bad 4')")
    assert "ValueError: bad 4" in task["traceback"]
    shows(retried, state="RETRY", exception="ValueError('bad 5')")
    # Celery ranks REJECTED below STARTED, so it shows only as a time, for any task.
    shows(rejected, "rejected", state=shows(ordinary, "rejected")["state"])
    assert len(flower()) == 9  # the requests and the probe: a batch is not a task
    assert worker.wait() == 0
    assert cluster.broker.held() == 0
