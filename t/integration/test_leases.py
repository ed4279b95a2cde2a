"""Long work runs once, and a dead worker's work comes back."""

import time
from functools import partial

import pytest

from t.harness.brokers import Redis, rabbitmq_with_timeout
from t.harness.cluster import Cluster
from t.harness.marks import QUORUM, SQS, across, on
from t.harness.options import both
from t.harness.process import LocalProcess, free_port, listening, wait_for

#: A stock worker that looks for overdue messages several times a second.
SWEEPING = {"visibility_timeout": 3, "unacked_restore_interval": 0.2, "unacked_restore_throttle": 1}
LEASES = "celery-batches:v1:leases:unacked"

leased = partial(both, acks_late=True, lease=2)


def bystander(cluster, **options):
    """Start a worker that sweeps but takes nothing from the test's queue."""
    return cluster.worker("-Q", cluster.add_queue("idle"), **options)


def await_renewals(cluster, seconds):
    """Wait until the lease on the one held message has moved on by this much."""

    def expiry():
        leases = cluster.broker.client.zrange(LEASES, 0, 0, withscores=True)
        return leases[0][1] if leases else 0

    first = wait_for(expiry, "a lease")
    wait_for(lambda: expiry() >= first + 1000 * seconds, "renewals")


@pytest.mark.parametrize(
    ("broker", "pool", "work"),
    [
        ("redis", "prefork", {"sleep": 15}),
        ("redis", "threads", {"sleep": 7}),
        ("redis", "solo", {"sleep": 7}),
        pytest.param("redis", "gevent", {"spin": 7}, marks=pytest.mark.core),
        ("redis", "eventlet", {"spin": 7}),
        pytest.param("sqs", "prefork", {"sleep": 7}, marks=SQS),
    ],
)
def test_work_that_outlasts_the_visibility_timeout_runs_once(cluster, broker, pool, work):
    cluster.configure(transport=SWEEPING)
    cluster.add_queue("idle")
    cluster.worker("-Q", cluster.queue, pool=pool, concurrency=2, **leased(lease=3))
    bystander(cluster)
    bystander(cluster, module="t.integration.apps.late")
    seconds = sum(work.values())
    cluster.send("single", [0], {"countdown": seconds})
    cluster.send("batch", [1, 2], {"countdown": seconds})
    cluster.send("batch", [3, 4], **work)
    assert cluster.wait(5) == [0, 1, 2, 3, 4]
    cluster.assert_nothing_left()
    assert (cluster.numbers("start"), cluster.numbers("lost")) == ([0, 1, 2, 3, 4], [])


@across("redis/eventlet")
def test_the_lease_thread_shares_no_green_lock_with_the_consumer(cluster, pool):
    worker = cluster.worker(pool=pool, module="t.integration.apps.busy_lock", **leased(lease=4))
    cluster.send("batch", range(2), sleep=6)
    assert cluster.wait(2) == [0, 1]
    cluster.assert_nothing_left()
    assert "Traceback" not in worker.logs()
    assert cluster.numbers("start") == [0, 1]


@pytest.mark.parametrize("hand_back", [0, 1])
def test_renewal_goes_on_during_the_drain(cluster, hand_back):
    first = cluster.worker(env={"CELERY_BATCHES_RESCHEDULE": hand_back}, **leased(lease=3))
    cluster.send("single", [0], gate="gate")
    cluster.wait(1, "start")
    first.kill("SIGTERM")
    cluster.worker(**leased(lease=3))
    await_renewals(cluster, 5)
    cluster.ledger.open_gate()
    assert first.wait() == 0
    cluster.assert_nothing_left()
    assert cluster.numbers("start") == [0]


@across("*redis/prefork", "valkey/threads", "sqs/prefork")
def test_a_killed_workers_work_returns_and_other_tasks_keep_their_timeout(cluster, broker, pool):
    cluster.configure(transport={"visibility_timeout": 3600, "global_keyprefix": "app:"})
    first = cluster.worker(pool=pool, concurrency=3, plain={"acks_late": True}, **leased())
    cluster.send("batch", range(3), gate="gate")
    cluster.send("single", [3], gate="gate")
    cluster.send("plain", [100], gate="gate")
    cluster.wait(4, "start")
    cluster.worker(**leased())
    first.kill("SIGKILL")
    cluster.ledger.open_gate()
    cluster.wait(3)
    cluster.send("batch", [4])
    assert cluster.wait(5) == [0, 1, 2, 3, 4]
    wait_for(lambda: cluster.broker.held(cluster.queue) == 1, "only the plain task to be held")
    if broker != "sqs":
        assert all(key.startswith(b"app:") for key in cluster.broker.client.keys("*"))
        assert cluster.broker.client.keys("*leases*") == []


def test_a_worker_with_a_fast_clock_and_a_short_timeout_steals_nothing(cluster):
    cluster.add_queue("idle")
    cluster.worker("-Q", cluster.queue, **leased(lease=3))
    cluster.send("single", [0], gate="gate")
    cluster.wait(1, "start")
    # To kombu's sweep, a negative timeout is a clock that runs a day ahead.
    bystander(
        cluster, conf={"broker_transport_options": {**SWEEPING, "visibility_timeout": -86400}}
    )
    await_renewals(cluster, 3)
    cluster.ledger.open_gate()
    cluster.wait(1)
    cluster.assert_nothing_left()
    assert (cluster.numbers("start"), cluster.numbers("lost")) == ([0], [])


@pytest.mark.parametrize("outage", ["restart", "freeze"])
def test_an_outage_longer_than_the_lease_causes_no_stampede(cluster, outage):
    cluster.configure(transport={"visibility_timeout": 1})
    owner = cluster.worker(concurrency=2, **leased(lease=6))
    cluster.send("batch", range(2), gate="gate")
    cluster.wait(2, "start")
    cluster.worker(**leased(lease=6))
    owner.kill("SIGSTOP")
    cluster.broker.stop() if outage == "restart" else cluster.broker.kill("SIGSTOP")
    time.sleep(7)  # the outage
    cluster.broker.start() if outage == "restart" else cluster.broker.kill("SIGCONT")
    time.sleep(1)  # the other worker is back first
    owner.kill("SIGCONT")
    cluster.send("single", [2], sleep=7)  # a lease more
    cluster.wait(1)
    cluster.ledger.open_gate()
    cluster.wait(3)
    cluster.assert_nothing_left()
    assert cluster.numbers("start") == [0, 1, 2]


@on("redis", "sqs")
def test_a_paused_worker_gives_up_what_another_has_taken(cluster, broker):
    first = cluster.worker(**leased(lease=3))
    cluster.send("batch", range(2), gate="first")
    cluster.wait(2, "start")
    cluster.send("single", [4], gate="second")
    cluster.send("batch", range(2, 4), gate="second")
    wait_for(lambda: cluster.broker.held(cluster.queue) == 5, "the worker to take them")
    cluster.worker(concurrency=3, **leased(lease=3))
    first.kill("SIGSTOP")
    cluster.wait(5, "start", worker="w2")
    first.kill("SIGCONT")
    assert cluster.wait(5, "lost") == [0, 1, 2, 3, 4]
    assert "Lost the lease" in first.logs()
    cluster.ledger.open_gate("first-w1")
    cluster.ledger.open_gate("second-w1")
    first.wait_for_log("2 acked")
    if broker == "redis":
        first.holds(0)
    first.kill("SIGTERM")
    assert first.wait() == 0
    assert cluster.numbers("start", worker="w1") == [0, 1]
    assert (cluster.broker.held(cluster.queue), cluster.broker.depth(cluster.queue)) == (5, 0)
    assert cluster.numbers("lost", worker="w2") == []


def test_past_lease_max_the_work_goes_to_another(cluster):
    first = cluster.worker(**leased(lease_max=1))
    cluster.send("plain", [100], gate="cancelled")
    cluster.wait(1, "start")
    cluster.send("batch", range(2), gate="gate")
    first.holds(2)
    first.ask("cancel_consumer", queue=cluster.queue)  # or it would take them again itself
    wait_for(lambda: not first.ask("active_queues"), "the cancel")
    cluster.ledger.open_gate("cancelled")
    cluster.worker(**leased())
    cluster.wait(2, "start", worker="w2")
    assert "longer than lease_max" in first.logs()
    cluster.ledger.open_gate()
    cluster.assert_nothing_left()


def test_a_lease_without_acks_late_is_warned_about(cluster):
    worker = cluster.worker(single={"lease": 5})
    assert worker.logs().count("single has a lease but not acks_late") == 1


def test_another_transport_says_that_leases_do_nothing(cluster):
    worker = cluster.worker(pool="solo", conf={"broker_url": "memory://"}, **leased())
    assert worker.logs().count("Leases do nothing on this transport") == 1


@pytest.fixture
def impatient_rabbitmq(tmp_path_factory):
    server = rabbitmq_with_timeout(tmp_path_factory.mktemp("rabbitmq"), 6000)
    yield server.start()
    server.teardown()


@QUORUM
@on("impatient_rabbitmq")
@pytest.mark.long
def test_waiting_messages_outlast_rabbitmqs_consumer_timeout(cluster):
    # A requeue would use up this limit, and the messages would be dropped.
    quorum = cluster.add_queue("quorum", **{"x-queue-type": "quorum", "x-delivery-limit": 1})
    worker = cluster.worker(conf={"batches_consumer_timeout": 4}, concurrency=2, **leased())
    for n, queue in enumerate([cluster.queue, quorum]):
        cluster.send("batch", [n], {"countdown": 10, "queue": queue})
        cluster.send("single", [n + 2], {"countdown": 10, "queue": queue})
    cluster.send("batch", [4])
    cluster.send("single", [5], gate="gate")
    worker.wait_for_log("Still running near RabbitMQ's consumer timeout")
    cluster.ledger.open_gate()
    assert cluster.wait(6) == list(range(6))
    assert "PRECONDITION_FAILED" not in worker.logs()
    cluster.assert_nothing_left()


@pytest.fixture
def sentinel(tmp_path_factory):
    """A master, its replica and a Sentinel."""
    fast = ["--repl-diskless-sync-delay", 0]
    master = Redis(tmp_path_factory.mktemp("master"), arguments=fast)
    following = ["--replicaof", "127.0.0.1", master.port]
    replica = Redis(tmp_path_factory.mktemp("replica"), arguments=following)
    folder, port = tmp_path_factory.mktemp("sentinel"), free_port()
    (folder / "conf").write_text(
        f"bind 127.0.0.1\nport {port}\nsentinel monitor main 127.0.0.1 {master.port} 1\n"
        "sentinel down-after-milliseconds main 1000\n"
    )
    command = [master.container.command[0], folder / "conf", "--sentinel"]
    watcher = LocalProcess("sentinel", command, folder, ready=lambda: listening(port))
    try:
        master.start()
        replica.start()
        wait_for(lambda: replica.client.info()["master_link_status"] == "up", "replication")
        watcher.start().ready()
        wait_for(lambda: "+slave" in watcher.logs(), "Sentinel to find the replica")
        yield master, replica, watcher, f"sentinel://127.0.0.1:{port}"
    finally:
        for node in (watcher, replica, master):
            node.teardown()


def test_leases_survive_a_sentinel_failover(sentinel, tmp_path):
    master, replica, watcher, url = sentinel
    cluster = Cluster(replica, tmp_path)
    cluster.configure(broker_url=url, transport={"master_name": "main"})
    try:
        first = cluster.worker(concurrency=2, **leased(lease=6))
        cluster.send("batch", range(2), gate="gate")
        cluster.wait(2, "start")
        cluster.worker(**leased(lease=6))
        wait_for(lambda: replica.held() == 2, "the replica to catch up")
        master.kill()
        wait_for(lambda: "+switch-master" in watcher.logs(), "the failover")
        cluster.send("single", [2])
        cluster.wait(1)
        await_renewals(cluster, 7)  # more than a lease
        assert cluster.numbers("start") == [0, 1, 2]
        wait_for(lambda: replica.held() == 2, "the single task's ack")
        first.kill()
        cluster.ledger.open_gate()
        assert cluster.wait(3) == [0, 1, 2]
        cluster.assert_nothing_left()
    finally:
        cluster.close()


def test_lease_max_does_not_count_the_wait_for_isolation(cluster):
    options = {"flush_every": 4, "isolate_failures": True, "acks_late": True}
    worker = cluster.worker(batch={**options, "lease": 1, "lease_max": 3, "rate_limit": "1/h"})
    cluster.send("batch", [0], do="raise")
    cluster.send("batch", [1, 2, 3])
    worker.wait_for_log("and is split")  # the halves wait for the rate limit
    await_renewals(cluster, 4)
    worker.ask("rate_limit", task_name="batch", rate_limit="100/s")
    assert cluster.wait(3) == [1, 2, 3]
    assert "lease_max" not in worker.logs()
    cluster.assert_nothing_left()
