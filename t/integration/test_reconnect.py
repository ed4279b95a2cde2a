"""Broker restarts, cut connections and ``pool_restart``."""

import os
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from t.harness import baseline
from t.harness.marks import CELERY, across, on
from t.harness.options import NEVER
from t.harness.process import PATIENCE, wait_for
from t.harness.proxy import Proxy

MEDDLING = "t.integration.apps.meddling"
ALARMS = {
    "memory": ("set_vm_memory_high_watermark", "0"),
    "disk": ("set_disk_free_limit", "999999GB"),
}


def pollers(process):
    """Count a process's epoll descriptors, where the system shows them."""
    count = 0
    for link in Path(f"/proc/{process.pid}/fd").glob("*"):
        with suppress(OSError):  # it has just been closed
            count += "eventpoll" in os.readlink(link)
    return count


@pytest.mark.parametrize(
    "case", [pytest.param("plain", marks=pytest.mark.core), "memory", "disk", "timer only"]
)
@on("own_rabbitmq")
def test_a_part_filled_buffer_survives_a_rabbitmq_restart(cluster, case):
    """With ``BASELINE=1`` the worker runs 0.11, to show how that fails."""
    cluster.configure(worker_prefetch_multiplier=1, batches_auto_prefetch=case != "timer only")
    cluster.send("batch", range(2))
    by_size = {"flush_every": 4, "flush_interval": 3600}  # for to raise an alarm takes seconds
    worker = cluster.worker(
        concurrency=2,
        batch=by_size if case in ALARMS else {"flush_every": 100, "flush_interval": 5},
        env=baseline.environment() if "BASELINE" in os.environ else None,
    )
    wait_for(lambda: cluster.broker.depth(cluster.queue) == 0, "the worker to take them")
    if case in ALARMS:  # not before, for Celery publishes as it starts
        cluster.broker.ctl(*ALARMS[case])
    cluster.broker.restart()
    assert cluster.numbers() == []
    cluster.send("batch", range(2, 4))
    assert cluster.wait(4, timeout=40) == [0, 1, 2, 3]
    assert worker.ask("ping")
    cluster.assert_nothing_left()
    assert cluster.numbers("start") == [0, 1, 2, 3]


@across("*redis/prefork", "redis/threads", "*redis/gevent", "redis/solo")
def test_a_redis_outage_strands_nothing_and_does_not_end_the_worker(cluster, pool):
    worker = cluster.worker(pool=pool, batch={"flush_every": 20, "flush_interval": NEVER})
    cluster.send("plain", [100], {"countdown": 5})
    cluster.send("batch", range(10))
    wait_for(lambda: cluster.broker.held() == 11, "the worker to take them")
    cluster.broker.stop()
    worker.wait_for_log("Cannot connect")
    cluster.broker.start()
    cluster.send("batch", range(10, 20))
    assert cluster.wait(21) == [*range(20), 100]
    cluster.assert_nothing_left()


@across("*rabbitmq/prefork", "rabbitmq/threads", "rabbitmq/gevent", "rabbitmq/solo",
        "quorum/prefork", "*rabbitmq/eventlet", "redis/prefork")  # fmt: skip
def test_repeated_reconnects_leak_nothing_and_keep_the_prefetch(cluster, proxy, pool):
    options = {"flush_every": 50, "flush_interval": NEVER, "acks_late": True}
    worker = cluster.worker(pool=pool, conf=cluster.behind(proxy), batch=options)
    process, used = psutil.Process(worker.container.pid), []
    for round in range(4):
        cluster.send("batch", range(round * 50, round * 50 + 30))
        worker.holds(30)
        used.append((process.num_threads(), process.num_fds(), pollers(process)))
        worker.reconnect(proxy.cut)
        cluster.send("batch", range(round * 50 + 30, round * 50 + 50))
        cluster.wait(round * 50 + 50)
        worker.holds(0)
    assert cluster.numbers("start") == list(range(200))
    assert used[3][0] <= used[1][0]
    assert used[3][1] <= used[1][1] + 3
    assert used[3][2] <= used[1][2]
    cluster.assert_nothing_left()


@pytest.mark.parametrize("task", ["batch", "single"])
@across("*redis/prefork", "redis/gevent", "*rabbitmq/prefork", "rabbitmq/threads")
def test_work_that_runs_across_a_reconnect_frees_its_slot(cluster, proxy, broker, pool, task):
    options = {"batch": {"flush_every": 1, "acks_late": True}, "single": {"acks_late": True}}
    worker = cluster.worker(pool=pool, conf=cluster.behind(proxy), **options)
    cluster.send(task, [0], gate="gate")
    cluster.wait(1, "start")
    worker.reconnect(proxy.cut)
    cluster.send(task, [1])
    worker.holds(2)
    cluster.ledger.open_gate()
    # On Redis the message stays this worker's. RabbitMQ takes it back with the connection,
    # and only a batch's run takes it up again.
    expected = [0, 1] if broker == "redis" or task == "batch" else [0, 0, 1]
    assert cluster.wait(len(expected)) == cluster.numbers("start") == expected
    worker.holds(0)
    cluster.assert_nothing_left()


@pytest.mark.core
def test_the_pool_knows_its_busy_processes_and_their_time_limits_after_a_reconnect(cluster, proxy):
    options = {"acks_late": True, "lease": 30, "time_limit": 6}
    tasks = {
        "batch": {"flush_every": 1, **options},
        "single": options,
        "other": {"flush_every": 1, "acks_late": False},
    }
    worker = cluster.worker(module=MEDDLING, concurrency=4, conf=cluster.behind(proxy), **tasks)
    worker.ask("stumble")
    for task in tasks:
        cluster.send(task, [0], gate="never")
    worker.runs(3)
    worker.reconnect(proxy.cut)
    cluster.send("batch", range(1, 11))
    assert cluster.wait(10) == list(range(1, 11))
    worker.wait_for_log("Hard time limit (6s) exceeded", 2)
    assert len(cluster.batches("start")) == 13
    cluster.assert_nothing_left()


def test_work_that_ended_during_an_outage_is_not_timed_out_after_it(cluster):
    worker = cluster.worker(batch={"flush_every": 1, "acks_late": True, "time_limit": 8})
    cluster.send("batch", [0], gate="gate")
    worker.runs(1)  # so the time limit is set
    cluster.broker.stop()
    worker.wait_for_log("Cannot connect")
    cluster.ledger.open_gate()
    time.sleep(8)  # the outage
    cluster.broker.start()
    cluster.assert_nothing_left()
    assert "time limit" not in worker.logs()
    assert cluster.numbers("start") == cluster.numbers() == [0]


@across("redis/prefork", "rabbitmq/prefork", "redis/gevent")
def test_long_batches_can_be_cancelled_on_connection_loss(cluster, proxy, pool):
    conf = cluster.behind(proxy, worker_cancel_long_running_tasks_on_connection_loss=True)
    worker = cluster.worker(pool=pool, conf=conf, batch={"flush_every": 2, "acks_late": True})
    cluster.send("batch", range(2), gate="gate")
    cluster.wait(2, "start")
    worker.reconnect(proxy.cut)
    cluster.wait(4, "start")
    cluster.ledger.open_gate()
    worker.holds(0)
    assert cluster.numbers() == [0, 1]
    cluster.assert_nothing_left()


@across("rabbitmq/prefork")
def test_a_reconnect_waits_for_the_broker_to_drop_the_old_connection(cluster, proxy, pool):
    worker = cluster.worker(conf=cluster.behind(proxy), batch={"flush_every": 2})
    cluster.send("batch", [0])
    worker.holds(1)
    proxy.abandon()
    worker.wait_for_log("] Connected to", 2)
    cluster.send("batch", [1])
    proxy.heal()
    assert cluster.wait(2) == [0, 1]
    cluster.assert_nothing_left()


@across("*redis/prefork", "rabbitmq/prefork", "rabbitmq/gevent")
def test_pool_restart_neither_strands_nor_doubles(cluster, pool):
    cluster.configure(worker_pool_restarts=True)
    worker = cluster.worker(pool=pool, batch={"flush_every": 10, "flush_interval": NEVER})
    cluster.send("batch", range(5))
    cluster.send("batch", [5], {"countdown": 2})
    worker.holds(6)
    assert "ok" in worker.ask("pool_restart")
    cluster.send("batch", range(6, 10))
    assert cluster.wait(10) == list(range(10))
    cluster.assert_nothing_left()


@pytest.mark.core
def test_a_pool_process_that_is_dying_during_a_reconnect_does_not_end_the_worker(cluster, proxy):
    options = {"conf": cluster.behind(proxy), "batch": {"flush_every": 1}}
    worker = cluster.worker(module=MEDDLING, **options)
    worker.ask("miss_a_death")
    worker.reconnect(proxy.cut)
    cluster.send("batch", [0])
    assert cluster.wait(1) == [0]


@pytest.mark.core
@pytest.mark.parametrize("first", ["plain", "batch"])
def test_a_socket_that_redis_py_replaces_loses_nothing_and_is_listened_to(cluster, first):
    worker = cluster.worker(module=MEDDLING, batch={"flush_every": 1})
    worker.ask("replace_socket", task=first)
    assert cluster.wait(1) == [0]
    for n, task in enumerate(["plain", "plain", "batch"], 1):
        cluster.send(task, [n])
        cluster.wait(n + 1)
    cluster.assert_nothing_left()
    assert cluster.numbers("start") == [0, 1, 2, 3]


@pytest.mark.skipif(not (5, 3) <= CELERY < (5, 7), reason="this Celery cuts no prefetch on Redis")
@pytest.mark.core
def test_only_the_consumers_thread_restores_the_prefetch(cluster, proxy):
    """On RabbitMQ that reads the connection, and two readers can take one delivery twice."""
    conf = {**cluster.behind(proxy), "worker_log_format": "[%(threadName)s] %(message)s"}
    options = {"batch": {"flush_every": 1}, "single": {"acks_late": True}}
    worker = cluster.worker(pool="threads", concurrency=2, conf=conf, **options)
    cluster.send("plain", [0], gate="gate")
    cluster.wait(1, "start")
    worker.runs(1)
    worker.reconnect(proxy.cut)
    worker.wait_for_log("Temporarily reducing the prefetch")
    cluster.send("single", [1])
    worker.wait_for_log("Resuming normal operations")
    assert "[MainThread] Resuming normal operations" in worker.logs()
    cluster.ledger.open_gate()
    cluster.wait(2)


def test_a_job_that_the_pool_drops_is_handed_back(cluster):
    options = {"flush_every": 2, "acks_late": True, "lease": 30}
    worker = cluster.worker(module=MEDDLING, batch=options)
    cluster.send("batch", range(2), gate="gate")
    cluster.wait(2, "start")
    worker.runs(2)
    worker.ask("drop_jobs")
    cluster.wait(4, "start")
    cluster.ledger.open_gate()
    assert cluster.wait(2) == [0, 1]
    cluster.assert_nothing_left()


@pytest.mark.core
def test_a_batch_does_not_wait_behind_an_ordinary_task_after_reconnects(cluster, proxy):
    worker = cluster.worker(concurrency=2, conf=cluster.behind(proxy), batch={"flush_every": 1})
    cluster.send("plain", [100], gate="gate")
    worker.runs(1)
    for n in range(0, 12, 4):
        worker.reconnect(proxy.cut)
        cluster.send("batch", range(n, n + 4))
        assert cluster.wait(n + 4) == list(range(n + 4))
        worker.holds(0)


@pytest.mark.core
def test_a_mixin_task_is_cancelled_though_the_backend_went_with_the_broker(cluster):
    conf = {
        "result_backend": cluster.broker.url,
        "result_backend_transport_options": {"retry_policy": {"max_retries": 0}},
        "worker_cancel_long_running_tasks_on_connection_loss": True,
    }
    worker = cluster.worker(conf=conf, single={"acks_late": True})
    cluster.send("single", [0], gate="gate")
    cluster.wait(1, "start")
    worker.runs(1)
    cluster.broker.stop()
    worker.wait_for_log("Cannot connect")
    cluster.broker.start()
    cluster.wait(2, "start")
    cluster.ledger.open_gate()
    assert cluster.wait(1) == [0]
    cluster.assert_nothing_left()


@pytest.mark.core
@across("rabbitmq/gevent", "rabbitmq/eventlet")
def test_a_heartbeat_that_is_reading_its_connection_does_not_end_a_reconnect(cluster, proxy, pool):
    with Proxy(cluster.broker.port) as events:
        conf = cluster.behind(proxy, broker_write_url=events.reroute(cluster.broker.url))
        module = "t.integration.apps.heart"
        worker = cluster.worker(pool=pool, module=module, conf=conf, batch={"flush_every": 1})
        # Celery's cancel misses a green timer that has fired before.
        wait_for(lambda: len(cluster.ledger.read("heartbeat")) >= 3, "two heartbeats")
        worker.ask("hold_reconnect")
        proxy.cut()
        wait_for(lambda: cluster.ledger.read("reconnecting"), "the consumer to stop")
        events.black_hole()
        beats = len(cluster.ledger.read("heartbeat"))
        with suppress(AssertionError):  # unless this Celery has cancelled it
            wait_for(lambda: len(cluster.ledger.read("heartbeat")) > beats, timeout=5)
        cluster.ledger.open_gate("reconnect")
        worker.wait_for_log("] Connected to", 2)
        events.heal()
        cluster.send("batch", [0])
        assert cluster.wait(1) == [0]
        cluster.assert_nothing_left()


@across("rabbitmq/gevent", "rabbitmq/eventlet")
def test_a_heartbeat_gets_its_confirm_while_the_worker_holds_requests(cluster, proxy, pool):
    conf = {"broker_write_url": proxy.reroute(cluster.broker.url)}
    arguments = "--heartbeat-interval=1", "-E"
    worker = cluster.worker(*arguments, pool=pool, module="t.integration.apps.heart", conf=conf)
    proxy.delay = 0.05
    cluster.send("batch", [0])
    worker.holds(1)
    beats = len(cluster.ledger.read("heartbeat"))
    wait_for(lambda: len(cluster.ledger.read("heartbeat")) > beats + 4, "more heartbeats")
    worker.kill("SIGTERM")
    assert worker.wait() == 0


@pytest.mark.core
def test_a_worker_takes_messages_and_stops_whatever_celerys_races_do(cluster):
    worker = cluster.worker(module="t.integration.apps.races", batch={"flush_every": 1})
    cluster.send("batch", [0])
    assert cluster.wait(1) == [0]
    worker.kill("SIGTERM")
    assert worker.wait(timeout=25) == 0


@on("rabbitmq")
@pytest.mark.long
def test_a_call_on_a_connection_that_has_gone_silent_ends_in_a_reconnect(cluster, proxy):
    worker = cluster.worker(module=MEDDLING, conf=cluster.behind(proxy), batch={"flush_every": 1})
    worker.ask("subscribe_at_gate")
    wait_for(lambda: cluster.ledger.read("at gate"))
    proxy.silence()
    cluster.ledger.open_gate("call")
    worker.wait_for_log("RabbitMQ does not answer")
    proxy.heal()
    cluster.send("batch", [0])
    assert cluster.wait(1) == [0]


def send_to_a_frozen_process(cluster, worker, **kwargs):
    cluster.send("batch", [9])  # so that the pool has heard from its process
    cluster.wait(1)
    worker.holds(0)
    (child,) = worker.container.children()
    child.suspend()
    cluster.send("batch", [0], **kwargs)
    wait_for(lambda: worker.ask("batches")["batch"]["running_batches"])
    return child


def start_with_a_batch_that_waits_for_a_process(cluster, proxy):
    conf = cluster.behind(proxy, worker_proc_alive_timeout=300)
    worker = cluster.worker(module=MEDDLING, conf=conf, batch={"flush_every": 1})
    child = send_to_a_frozen_process(cluster, worker)
    cluster.ledger.open_gate("slow start")
    child.kill()
    wait_for(lambda: cluster.ledger.read("starting"))
    return worker


@pytest.mark.core
@on("rabbitmq")
def test_a_reconnect_while_a_batch_waits_for_a_new_process_frees_its_slot(cluster, proxy):
    worker = start_with_a_batch_that_waits_for_a_process(cluster, proxy)
    worker.reconnect(proxy.cut)
    cluster.ledger.open_gate("start")
    assert cluster.wait(2) == [0, 9]


@on("rabbitmq")
def test_a_batch_that_no_process_began_before_a_reconnect_is_not_run_later(cluster, proxy):
    worker = cluster.worker(conf=cluster.behind(proxy), batch={"flush_every": 1})
    child = send_to_a_frozen_process(cluster, worker)
    other = cluster.worker(batch={"flush_every": 1})
    worker.reconnect(proxy.cut)
    cluster.wait(2)
    other.kill("SIGTERM")
    other.wait()
    child.kill()
    cluster.send("batch", [1])
    wait_for(lambda: 1 in cluster.numbers())
    worker.holds(0)
    assert sorted(cluster.numbers("start")) == [0, 1, 9]


@on("rabbitmq")
def test_a_shutdown_with_no_broker_does_not_wait_for_a_batch_that_no_process_has(cluster, proxy):
    worker = start_with_a_batch_that_waits_for_a_process(cluster, proxy)
    worker.ask("subscribe_at_gate")
    wait_for(lambda: cluster.ledger.read("at gate"))
    proxy.cut()
    worker.kill("SIGTERM")
    worker.wait_for_log("Warm shutdown")
    cluster.ledger.open_gate("call")
    cluster.ledger.open_gate("start")
    worker.wait(PATIENCE)
    wait_for(lambda: cluster.broker.depth(cluster.queue) == 1)


def start_with_a_batch_half_way_to_its_process(cluster, proxy):
    worker = cluster.worker(module=MEDDLING, conf=cluster.behind(proxy), batch={"flush_every": 1})
    return worker, send_to_a_frozen_process(cluster, worker, more_than_a_pipe="x" * 2_000_000)


@pytest.mark.core
@pytest.mark.parametrize("end", ["at once", "once it is given up"])
@on("rabbitmq")
def test_a_process_that_dies_with_half_a_batch_at_a_reconnect_is_replaced(cluster, proxy, end):
    worker, child = start_with_a_batch_half_way_to_its_process(cluster, proxy)
    proxy.cut()
    worker.wait_for_log("Connection to broker lost" if end == "at once" else "inqueue damaged")
    child.kill()
    assert cluster.wait(2) == [0, 9]


@pytest.mark.core
@on("rabbitmq")
def test_a_batch_that_is_terminated_half_way_to_its_process_leaves_nothing_behind(cluster, proxy):
    worker, _ = start_with_a_batch_half_way_to_its_process(cluster, proxy)
    (held,) = worker.ask("inflight")
    worker.ask("revoke", task_id=held["id"], terminate=True)
    cluster.send("batch", [1])
    assert cluster.wait(2) == [1, 9]


@pytest.mark.core
@pytest.mark.parametrize("then", ["reconnect", "shutdown"])
@on("rabbitmq")
def test_a_batch_that_is_half_way_to_its_process_gets_there(cluster, proxy, then):
    worker, child = start_with_a_batch_half_way_to_its_process(cluster, proxy)
    worker.ask("subscribe_at_gate")
    wait_for(lambda: cluster.ledger.read("at gate"))
    proxy.cut()
    child.resume()
    if then == "shutdown":
        worker.kill("SIGTERM")
        worker.wait_for_log("Warm shutdown")
    cluster.ledger.open_gate("call")
    assert set(cluster.wait(2)) == {0, 9}
    if then == "reconnect":
        worker.await_control()
        worker.kill("SIGTERM")
    worker.wait(PATIENCE)


@on("rabbitmq")
def test_a_batch_whose_process_died_just_before_a_reconnect_runs_once(cluster, proxy):
    worker = cluster.worker(module=MEDDLING, conf=cluster.behind(proxy), batch={"flush_every": 1})
    child = send_to_a_frozen_process(cluster, worker)
    worker.ask("subscribe_at_gate")
    wait_for(lambda: cluster.ledger.read("at gate"))
    proxy.cut()
    child.kill()
    wait_for(lambda: child.status() == "zombie")
    worker.reconnect(lambda: cluster.ledger.open_gate("call"))
    cluster.send("batch", [1])
    wait_for(lambda: 1 in cluster.numbers())
    worker.holds(0)
    assert cluster.numbers("start") == [0, 1, 9]
