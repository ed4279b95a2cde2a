"""Flushing and changing options on a running worker, and what it says as it starts."""

import subprocess
import sys

import pytest

from t.harness.marks import across, holds_etas, on, since
from t.harness.options import NEVER
from t.harness.process import ROOT, wait_for

WAITING = {"flush_interval": NEVER, "acks_late": True}


@across("*redis/prefork", "rabbitmq/gevent", "redis/threads", "rabbitmq/solo")
def test_flush_and_set_act_on_what_is_held_and_move_the_prefetch(cluster, pool):
    worker = cluster.worker(pool=pool, batch={"flush_key": True, **WAITING})
    for number in range(9):
        cluster.send("batch", [number], key=number % 3)
    worker.holds(9)
    assert worker.ask("batches_flush", task="batch", key="1") == {
        "ok": "flushing 3 requests of batch"
    }
    assert cluster.wait(3) == [1, 4, 7]
    assert "ok" in worker.ask("batches_set", task="batch", options=["flush_every=2"])
    assert cluster.wait(7) == [0, 1, 2, 3, 4, 5, 7]
    worker.ask("batches_flush", task="batch")
    assert cluster.wait(9) == list(range(9))
    worker.ask("batches_set", task="batch", options=["flush_every=400"])
    cluster.send("batch", range(400), key=0)
    cluster.wait(409)
    worker.holds(0)
    summary = worker.ask("batches")["batch"]
    assert (summary["flush_reasons"], summary["outcomes"]) == (
        {"control": 3, "size": 3},
        {"acked": 409},
    )
    cluster.assert_nothing_left()


def test_a_bad_command_is_refused_and_changes_nothing(cluster):
    worker = cluster.worker()

    def error(command, **arguments):
        return worker.ask(command, **arguments)["error"]

    assert "not a batch task" in error("batches_flush", task="plain")
    assert "cannot set lease" in error("batches_set", task="batch", options=["lease=3"])
    bad = ["flush_interval=1", "flush_every=0"]
    assert "flush_every must be a whole number" in error("batches_set", task="batch", options=bad)
    assert worker.ask("batches")["batch"]["options"]["flush_interval"] == 30


@since(5, 4, reason="commands of other packages on the command line")
def test_the_command_line_has_both(cluster):
    worker = cluster.worker(batch=WAITING)
    cluster.send("batch", range(3))
    worker.holds(3)
    for words in ["batches_set", "batch", "flush_every=2"], ["batches_flush", "batch"]:
        command = [sys.executable, "-m", "celery", "-A", "t.harness.tasks", "control", "-t", "20"]
        command += ["-d", worker.hostname(), *words]
        subprocess.run(command, env=worker.container.env, cwd=ROOT, check=True)
    cluster.wait(3)
    assert cluster.batches() == [[0, 1], [2]]


@across("*redis/prefork", "rabbitmq/threads", "redis/gevent", "rabbitmq/solo")
@holds_etas
def test_a_warm_shutdown_can_run_what_is_ready(cluster, pool):
    worker = cluster.worker(
        pool=pool, batch={"flush_on_shutdown": True, "flush_key": True, **WAITING}, other=WAITING
    )
    for number in range(6):
        cluster.send("batch", [number], key=number % 2)
    cluster.send("batch", [6], {"countdown": NEVER}, key=0)
    cluster.send("other", [7])
    worker.holds(8)
    worker.kill("SIGTERM")
    assert worker.wait() == 0
    assert cluster.batches() == [[0, 2, 4], [1, 3, 5]]
    wait_for(lambda: cluster.broker.depth(cluster.queue) == 2, "the other two to return")


def test_the_last_flush_keeps_to_the_grace(cluster):
    options = {"flush_on_shutdown": True, "reschedule_on_shutdown": True, "shutdown_grace": 2}
    worker = cluster.worker(batch={"flush_key": True, **options, **WAITING})
    for number in range(4):
        cluster.send("batch", [number], key=number % 2, gate="never")
    worker.holds(4)
    worker.kill("SIGTERM")
    assert worker.wait() == 0
    assert (cluster.batches("start"), cluster.broker.depth(cluster.queue)) == ([[0, 2]], 4)


def warnings_of(worker):
    return [
        line.partition("] ")[2] for line in worker.logs().splitlines() if "WARNING/Main" in line
    ]


@holds_etas
def test_the_worker_says_what_it_will_do_and_what_looks_like_a_mistake(cluster):
    cluster.configure({"visibility_timeout": 100}, batches_lease=None)
    worker = cluster.worker(
        module="t.integration.apps.on_call",
        concurrency=2,
        batch={"flush_every": 50, "acks_late": True, "lease": 5, "weigh": True},
        other={"flush_interval": 200, "lease_max": 9, "shutdown_grace": 9},
        plain={"lease": 30, "debounce": "mine"},
    )
    cluster.send("counting", [0], {"countdown": 101})
    worker.wait_for_log("an ETA is beyond")
    assert (
        "Batching batch: size 50, interval 30s, prefetch 150, acks late, lease 5s" in worker.logs()
    )
    ours = [line for line in warnings_of(worker) if "celery" not in line.lower() and line.strip()]
    assert sorted(line.split(".")[0].split(" (")[0] for line in ours) == [
        "batch: weigh does nothing by itself",
        "counting: an ETA is beyond the visibility timeout",
        "other: flush_interval is beyond the visibility timeout",
        "other: lease_max does nothing by itself",
        "other: shutdown_grace does nothing by itself",
        "plain: lease does nothing without the base class LeaseMixin",
    ]


@pytest.mark.parametrize("pool", ["solo", "prefork"])
@on("rabbitmq")
def test_the_worker_warns_of_rabbitmqs_timeouts(cluster, pool):
    worker = cluster.worker(pool=pool, batch={"flush_interval": 3600})
    assert "flush_interval is near or beyond RabbitMQ's consumer_timeout" in worker.logs()
    assert ("no heartbeats while a task runs" in worker.logs()) == (pool == "solo")
    assert "this broker has no leases" in worker.logs()


@on("sqs")
def test_the_visibility_timeout_is_that_of_a_queue_which_exists_already(cluster):
    cluster.configure({"visibility_timeout": 20}, batches_lease=None)
    cluster.send("batch", [0])
    options = {**cluster.conf["broker_transport_options"], "visibility_timeout": 1800}
    worker = cluster.worker(conf={"broker_transport_options": options})
    assert "flush_interval is beyond the visibility timeout (20s)" in worker.logs()
