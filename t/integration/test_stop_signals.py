"""Signals that reach the pool's processes too, as from systemd, and brokers that do not answer."""

import os
import signal
from functools import partial

import pytest

from t.harness.marks import across, on, since
from t.harness.options import NEVER, both
from t.harness.process import wait_for

SAFE = {"acks_late": True, "reschedule_on_shutdown": True}
PATIENT = "t.integration.apps.patient"
HEART = "t.integration.apps.heart"


def start_runs(cluster, worker):
    """Run a batch and a mixin task up to the gate, with one request left waiting."""
    results = cluster.send("batch", range(2), do="succeed", gate="gate")
    results += cluster.send("single", [2], gate="gate")
    cluster.send("batch", [3])
    cluster.wait(3, "start")
    worker.runs(3)
    worker.holds(4)
    return results


def signal_all(worker, order, number=signal.SIGTERM):
    if order == "together":
        os.killpg(worker.container.pid, number)
        return
    for child in worker.container.children():
        child.send_signal(number)
    assert worker.ask("ping")  # so that the main process has had a turn in between
    os.kill(worker.container.pid, number)


def queued(cluster, count):
    wait_for(lambda: cluster.broker.depth(cluster.queue) == count, f"{count} queued messages")


@pytest.mark.parametrize("order", ["together", "pool first"])
@across("*redis/prefork", "rabbitmq/prefork")
@pytest.mark.unforked
def test_sigterm_to_every_process_leaves_running_work_its_grace(cluster, backend, pool, order):
    worker = cluster.worker(module=PATIENT, concurrency=2, **both(**SAFE, shutdown_grace=NEVER))
    results = start_runs(cluster, worker)
    signal_all(worker, order)
    queued(cluster, 1)
    cluster.ledger.open_gate()
    assert worker.wait() == 0
    assert [result.result for result in results] == [0, 2, 4]
    assert (cluster.numbers("rescheduled"), cluster.broker.depth(cluster.queue)) == ([3], 1)


@pytest.mark.parametrize(
    ("order", "number", "acks_late"),
    [
        ("together", signal.SIGTERM, True),
        pytest.param("pool first", signal.SIGTERM, False, marks=pytest.mark.core),
        ("pool first", signal.SIGQUIT, True),
        ("together", signal.SIGQUIT, False),
    ],
)
def test_with_no_grace_it_hands_running_work_back(cluster, backend, order, number, acks_late):
    options = both(acks_late=acks_late, reschedule_on_shutdown=True)
    worker = cluster.worker(module=PATIENT, concurrency=2, **options)
    results = start_runs(cluster, worker)
    signal_all(worker, order, number)
    worker.wait()
    assert (cluster.broker.depth(cluster.queue), cluster.broker.held()) == (4, 0)
    assert cluster.numbers("rescheduled", started=True) == [0, 1, 2]
    assert {result.state for result in results} == {"PENDING"}


def test_work_that_may_not_run_again_outlives_sigterm_to_every_process(cluster, backend):
    worker = cluster.worker(concurrency=2, **both())
    results = start_runs(cluster, worker)
    signal_all(worker, "together")
    queued(cluster, 1)
    cluster.ledger.open_gate()
    assert worker.wait() == 0
    assert [result.result for result in results] == [0, 2, 4]


@pytest.mark.parametrize(
    "options", [{"acks_late": True}, {"reschedule_on_shutdown": True, "shutdown_grace": NEVER}]
)
@across("*redis/prefork", "rabbitmq/prefork")
def test_a_run_that_loses_its_process_in_a_shutdown_is_handed_back(cluster, backend, pool, options):
    worker = cluster.worker(concurrency=2, **both(**options))
    results = start_runs(cluster, worker)
    worker.kill("SIGTERM")
    queued(cluster, 1)
    for child in worker.container.children():
        child.kill()
    assert worker.wait() == 0
    queued(cluster, 4)
    assert cluster.numbers("rescheduled", started=True) == [0, 1, 2]
    assert {result.state for result in results} == {"PENDING"}


def test_sigterm_to_a_pool_process_alone_fails_its_run(cluster, backend):
    cluster.configure(batches_max_crashes=None)
    worker = cluster.worker(concurrency=2, **both(**SAFE))
    results = start_runs(cluster, worker)
    for child in worker.container.children():
        child.terminate()
    errors = [result.get(timeout=30, propagate=False) for result in results]
    assert {type(error).__name__ for error in errors} == {"WorkerLostError"}


def test_a_mixin_task_can_be_terminated_during_a_shutdown(cluster, backend):
    worker = cluster.worker(**both(**SAFE, shutdown_grace=NEVER))
    (result,) = cluster.send("single", [0], gate="never")
    cluster.send("batch", [1])
    cluster.wait(1, "start")
    worker.runs(1)
    worker.holds(2)
    worker.kill("SIGTERM")
    queued(cluster, 1)
    worker.ask("revoke", task_id=result.id, terminate=True)
    assert worker.wait() == 0
    assert (result.state, cluster.broker.depth(cluster.queue)) == ("REVOKED", 1)


@since(5, 5, reason="soft shutdown")
def test_sigquit_to_every_process_leaves_running_work_its_soft_shutdown(cluster, backend):
    conf = {"worker_soft_shutdown_timeout": NEVER}
    worker = cluster.worker(concurrency=2, conf=conf, **both(acks_late=True))
    results = start_runs(cluster, worker)
    signal_all(worker, "together", signal.SIGQUIT)
    queued(cluster, 1)
    cluster.ledger.open_gate()
    worker.wait()
    assert [result.result for result in results] == [0, 2, 4]


def fail_before_heartbeat(cluster, fault):
    """Let the worker send its next heartbeat only once the broker has stopped answering."""
    cluster.ledger.open_gate("hold")
    wait_for(lambda: cluster.ledger.read("held heartbeat"), "a heartbeat")
    fault()
    cluster.ledger.open_gate("heartbeat")


@pytest.mark.parametrize(
    ("stuck_in", "timeout"),
    [
        pytest.param("heartbeat", 5, marks=pytest.mark.core),
        ("heartbeat", None),
        ("reconnect", None),
        ("nothing yet", 5),
    ],
)
@across("redis/prefork", "redis/gevent")
@pytest.mark.long
def test_a_frozen_redis_does_not_keep_the_worker(cluster, pool, timeout, stuck_in):
    conf = {"broker_transport_options": {"socket_timeout": timeout}}
    tasks = both(**SAFE, lease=None if stuck_in == "heartbeat" else 30)
    worker = cluster.worker(module=HEART, pool=pool, conf=conf, **tasks)
    results = cluster.send("batch", range(3), gate="never")
    cluster.wait(2, "start")
    worker.holds(3)
    if stuck_in == "heartbeat":
        fail_before_heartbeat(cluster, lambda: cluster.broker.kill("SIGSTOP"))
    elif stuck_in == "reconnect":
        worker.ask("hold_reconnect")
        cluster.broker.client.client_kill_filter(_type="pubsub", skipme=True)
        wait_for(lambda: cluster.ledger.read("reconnecting"), "the consumer to stop")
        cluster.broker.kill("SIGSTOP")
        cluster.ledger.open_gate("reconnect")
    else:
        cluster.broker.kill("SIGSTOP")
    worker.kill("SIGTERM")
    worker.wait()
    (line,) = [line for line in worker.logs().splitlines() if "cannot be reached" in line]
    assert all(result.id in line for result in results)


@on("rabbitmq")
@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_a_silent_rabbitmq_does_not_keep_the_worker(cluster, proxy, pool):
    conf = cluster.behind(proxy)
    worker = cluster.worker(module=HEART, pool=pool, conf=conf, **both(**SAFE))
    cluster.send("batch", range(3), gate="never")
    cluster.wait(2, "start")
    worker.holds(3)
    fail_before_heartbeat(cluster, proxy.black_hole)
    worker.kill("SIGTERM")
    worker.wait()
    proxy.heal()
    queued(cluster, 3)


@across("rabbitmq/gevent", "rabbitmq/prefork")
def test_connections_that_alone_are_silent_do_not_keep_the_worker(cluster, proxy, pool):
    worker = cluster.worker(pool=pool, conf=cluster.behind(proxy), batch={"flush_interval": NEVER})
    cluster.send("batch", [0])
    worker.holds(1)
    proxy.silence()
    worker.kill("SIGTERM")
    worker.wait()
    proxy.heal()
    queued(cluster, 1)


@on("own_rabbitmq")
def test_a_rabbitmq_alarm_does_not_keep_the_worker(cluster):
    worker = cluster.worker(module=HEART, **both(**SAFE))
    cluster.send("batch", range(3), gate="never")
    cluster.wait(2, "start")
    worker.holds(3)
    try:
        alarm = partial(cluster.broker.ctl, "set_vm_memory_high_watermark", "0")
        fail_before_heartbeat(cluster, alarm)
        wait_for(lambda: "blocked" in cluster.broker.ctl("list_connections", "state"), "a block")
        worker.kill("SIGTERM")
        worker.wait()
    finally:
        cluster.broker.ctl("set_vm_memory_high_watermark", "0.6")
    queued(cluster, 3)


@on("redis", "rabbitmq")
def test_a_reply_to_a_broker_that_has_gone_does_not_keep_the_worker(cluster, proxy):
    worker = cluster.worker(module="t.integration.apps.slow_reply", conf=cluster.behind(proxy))
    worker.await_control()
    cluster.app.control.broadcast("slow", reply=True, timeout=0.1)
    cluster.wait(1, "asked")
    proxy.close()
    cluster.ledger.open_gate()
    cluster.wait(1, "replying")
    worker.kill("SIGTERM")
    assert worker.wait(timeout=30) == 0
