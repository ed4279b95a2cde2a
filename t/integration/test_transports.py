"""Transports, queue types and permissions under which the usual ways would do harm."""

import pytest
import redis

from t.harness.brokers import Redis
from t.harness.marks import CELERY, across, holds_etas, on, since
from t.harness.options import NEVER
from t.harness.process import free_port, wait_for

LATE = {"flush_interval": NEVER, "acks_late": True}


@pytest.mark.parametrize("signal", ["SIGTERM", "SIGKILL"])
@on("kafka")
def test_kafka_loses_nothing_that_a_worker_held(cluster, signal):
    options = {"flush_every": 50, "flush_interval": 1, "acks_late": True}
    cluster.send("batch", range(200), sleep=0.5)
    first = cluster.worker(batch={**options, "flush_interval": NEVER})
    cluster.wait(51, "start")
    first.kill(signal)
    first.wait()
    assert first.logs().count("On Kafka") == 1
    cluster.worker(batch=options)
    wait_for(lambda: set(cluster.numbers()) == set(range(200)), "every request")
    assert signal == "SIGKILL" or cluster.numbers("start") == list(range(200))
    assert len(cluster.batches()[0]) == 50


def test_on_an_unknown_transport_a_shutdown_is_celerys_own(cluster):
    cluster.use_filesystem()
    cluster.send("batch", range(30), gate="gate")
    conf = {"broker_transport": "t.integration.apps.cloud:Transport"}
    options = {"flush_every": 20, "reschedule_on_shutdown": True, **LATE}
    worker = cluster.worker(module="t.integration.apps.cloud", conf=conf, batch=options)
    cluster.wait(20, "start")
    wait_for(lambda: not list((cluster.folder / "data").glob(f"*{cluster.queue}.msg")), "the rest")
    worker.kill("SIGTERM")
    worker.wait_for_log("Warm shutdown")
    cluster.ledger.open_gate()
    assert worker.wait() == 0
    assert list(map(len, cluster.batches())) == [20]
    assert len(list((cluster.folder / "data").glob(f"*{cluster.queue}.msg"))) == 10
    assert worker.logs().count("Hand-back is off") == 1


@on("rabbitmq", "quorum")
def test_batches_fill_on_a_single_active_consumer_and_the_standby_gets_none(cluster):
    cluster.queues[cluster.queue]["x-single-active-consumer"] = True
    options = {"flush_every": 20, "flush_key": True, **LATE}
    for _ in range(2):
        cluster.worker(batch=options).await_control()
    for number in range(160):
        cluster.send("batch", [number], key=number % 4)
    assert cluster.wait(160) == cluster.numbers(worker="w1") == list(range(160))
    cluster.assert_nothing_left()


@since(5, 5, reason="a prefetch that a stream takes")
@on("rabbitmq")
def test_a_stream_skips_nothing_and_outlasts_a_reject(cluster):
    cluster.queues[cluster.queue]["x-queue-type"] = "stream"
    worker = cluster.worker(batch=LATE)
    worker.await_control()
    cluster.send("batch", range(20), do="reject")
    cluster.send("batch", range(20, 60))
    assert cluster.wait(60) == list(range(60))
    assert (worker.logs().count("Connected to"), worker.logs().count("A stream")) == (1, 1)


@on("rabbitmq")
def test_waiting_messages_stay_within_a_queues_own_consumer_timeout(cluster):
    cluster.queues[cluster.queue]["x-consumer-timeout"] = 4000
    worker = cluster.worker(batch=LATE)
    cluster.send("batch", [0])
    cluster.send("batch", [1], {"countdown": 5}, show=True)
    assert cluster.wait(2) == [0, 1]
    _, replaced = cluster.ledger.read("start")
    assert replaced["seen"][0]["delivery_info"]["exchange"] == ""
    assert "Could not" not in worker.logs()


@on("quorum")
def test_a_batch_fills_past_a_quorum_queues_cap_on_an_unlimited_prefetch(cluster):
    cluster.configure(transport={"confirm_publish": False})
    cluster.worker(conf={"worker_prefetch_multiplier": 0}, batch={"flush_every": 2100, **LATE})
    cluster.send("batch", range(2100))
    assert cluster.wait(2100) == list(range(2100))


@pytest.mark.parametrize(("size", "concurrency"), [(10, 1), (10, 4), (100, 1)])
@across("sqs/prefork", "sqs/gevent")
def test_a_fifo_group_runs_in_tens_at_once_and_in_order(cluster, pool, size, concurrency):
    cluster.queue += ".fifo"
    cluster.queues = {cluster.queue: {}}
    cluster.configure(task_default_queue=cluster.queue)
    cluster.send("batch", range(40), {"MessageGroupId": "one"})
    cluster.worker(pool=pool, concurrency=concurrency, batch={"flush_every": size, **LATE})
    cluster.wait(40)
    assert cluster.batches() == [list(range(n, n + 10)) for n in range(0, 40, 10)]


@pytest.mark.core
def test_a_redis_user_who_may_not_run_our_scripts_loses_nothing(cluster):
    denied = "-time" if CELERY < (5, 7) else "-zrangebyscore"  # kombu 5.7 needs TIME itself
    user = cluster.queue
    cluster.broker.client.execute_command(
        "ACL SETUSER", user, "on", ">pw", "~*", "&*", "+@all", denied
    )
    conf = {"broker_url": cluster.broker.url.replace("//", f"//{user}:pw@")}
    cluster.send("batch", range(25))
    worker = cluster.worker(conf=conf, batch={"lease": 5, **LATE})
    assert cluster.wait(20) == list(range(20))
    worker.holds(5)
    worker.kill("SIGTERM")
    assert worker.wait() == 0
    assert (cluster.broker.depth(cluster.queue), cluster.broker.held()) == (5, 0)
    assert worker.logs().count("lacks the use of our Lua scripts") == 1


@pytest.fixture
def one_node_cluster(tmp_path_factory):
    arguments = "--cluster-enabled", "yes", "--cluster-port", free_port()
    server = Redis(tmp_path_factory.mktemp("cluster"), durable=False, arguments=arguments)
    with redis.Redis.from_url(server.start().url) as client:
        client.execute_command("CLUSTER ADDSLOTSRANGE", 0, 16383)
        wait_for(lambda: client.execute_command("CLUSTER INFO")["cluster_state"] == "ok")
    yield server
    server.teardown()


@pytest.mark.parametrize("lease", [None, 5])
@on("one_node_cluster")
def test_in_cluster_mode_our_keys_share_the_hash_tag_of_unacked(cluster, lease):
    cluster.queue = f"{{t}}{cluster.queue}"
    cluster.queues = {cluster.queue: {}}
    names = {
        f"{name}_key": f"{{t}}{name}" for name in ("unacked", "unacked_index", "unacked_mutex")
    }
    cluster.configure(names, task_default_queue=cluster.queue, worker_enable_remote_control=False)
    # Stock Celery's own queues for these have no tag.
    worker = cluster.worker("--without-mingle", "--without-gossip", batch={"lease": lease, **LATE})
    cluster.send("batch", range(35))
    assert cluster.wait(30) == list(range(30))
    worker.kill("SIGTERM")
    assert worker.wait() == 0
    assert cluster.broker.client.llen(cluster.queue) == 5
    assert "lacks" not in worker.logs()


def test_a_worker_polls_more_lists_than_lua_can_unpack(cluster):
    cluster.configure(transport={"priority_steps": list(range(10))})
    last = [cluster.add_queue(f"n{n}") for n in range(820)][-1]
    cluster.send("batch", range(20), {"queue": last, "priority": 9})
    cluster.worker(batch={"lease": 30, **LATE})
    assert cluster.wait(20) == list(range(20))


@on("rabbitmq")
@holds_etas
def test_a_single_active_consumer_is_not_stopped_by_etas_and_takes_no_more_at_a_shutdown(cluster):
    cluster.queues[cluster.queue]["x-single-active-consumer"] = True
    cluster.configure(transport={"confirm_publish": False})
    worker = cluster.worker(batch={"flush_on_shutdown": True, **LATE})
    cluster.send("batch", range(100, 300), {"countdown": NEVER})
    cluster.send("batch", range(10), gate="gate")
    cluster.wait(10, "start")
    worker.kill("SIGTERM")
    worker.wait_for_log("Handing back")
    cluster.send("batch", range(10, 40))
    cluster.ledger.open_gate()
    assert (worker.wait(), cluster.numbers()) == (0, list(range(10)))
    wait_for(lambda: cluster.broker.depth(cluster.queue) == 230, "the others to return")
