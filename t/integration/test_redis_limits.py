"""A Redis that is far away, is full, evicts keys or loses its data."""

import time

import pytest

from t.harness import baseline
from t.harness.brokers import Redis
from t.harness.marks import across, holds_etas, on
from t.harness.options import NEVER, both
from t.harness.process import wait_for

LEASES = "celery-batches:v1:leases:unacked"


def own_server(tmp_path_factory, program):
    server = Redis(tmp_path_factory.mktemp("own"), program, durable=False)
    yield server.start()
    server.teardown()


@pytest.fixture
def own_redis(tmp_path_factory):
    """It keeps nothing through a restart, and its settings may be changed."""
    yield from own_server(tmp_path_factory, "redis-server")


@pytest.fixture
def own_valkey(tmp_path_factory):
    yield from own_server(tmp_path_factory, "valkey-server")


def fill(broker):
    """Put it over its limit, however much is drained."""
    broker.client.config_set("maxmemory", 1)


@pytest.mark.parametrize("lease", [None, 2])
@across("*own_redis/prefork", "own_redis/gevent", "own_valkey/prefork")
@holds_etas
def test_a_worker_drains_a_full_redis(cluster, pool, lease):
    options = {"flush_every": 10, "flush_interval": 0.1, "acks_late": True, "lease": lease}
    worker = cluster.worker(pool=pool, batch=options, single={"acks_late": True, "lease": lease})
    cluster.send("batch", range(10), gate="gate")
    cluster.wait(1, "start")
    cluster.send("batch", range(10, 60), sleep=0.6)  # so that some wait for longer than the lease
    cluster.send("single", [60])
    cluster.send("plain", [61])
    cluster.send("batch", [62], {"countdown": NEVER})
    cluster.send("unknown", [63])
    fill(cluster.broker)
    cluster.ledger.open_gate()
    assert cluster.wait(62) == list(range(62))
    worker.wait_for_log("unregistered task")
    wait_for(lambda: (cluster.broker.held(), cluster.broker.depth(cluster.queue)) == (1, 0))
    worker.kill("SIGTERM")
    assert worker.wait() == 0
    assert (cluster.broker.held(), cluster.broker.depth(cluster.queue)) == (0, 1)
    assert cluster.numbers("start") == list(range(62))


@across("*own_redis/prefork", "own_redis/gevent", "own_valkey/prefork")
def test_a_worker_starts_on_a_full_redis(cluster, pool):
    cluster.send("plain", [0])
    cluster.send("batch", range(1, 21))
    fill(cluster.broker)
    worker = cluster.worker(pool=pool, wait=False, batch={"acks_late": True})
    assert cluster.wait(21) == list(range(21))
    cluster.assert_nothing_left()
    cluster.broker.client.config_set("maxmemory", 0)
    worker.await_control()
    worker.kill("SIGTERM")
    assert worker.wait() == 0


@on("own_redis")
def test_a_killed_workers_leases_outlast_eviction(cluster):
    options = both(acks_late=True, lease=2)
    first = cluster.worker(**options)
    cluster.send("batch", range(2), gate="gate")
    cluster.wait(2, "start")
    first.kill()
    first.wait()
    client = cluster.broker.client
    client.set("evicted", 1, ex=NEVER)
    client.config_set("maxmemory-policy", "volatile-lru")
    fill(cluster.broker)
    wait_for(lambda: not client.info("keyspace")["db0"]["expires"], "every volatile key to go")
    client.config_set("maxmemory", 0)
    cluster.ledger.open_gate()
    cluster.worker(**options)
    assert cluster.wait(2) == [0, 1]
    cluster.assert_nothing_left()


@pytest.mark.parametrize("lease", [None, 2])
@pytest.mark.parametrize("loss", ["flush", "restart", "older snapshot", "flush, then shutdown"])
@on("own_redis")
def test_what_a_worker_holds_runs_after_redis_loses_its_data(cluster, loss, lease):
    options = both(acks_late=True, lease=lease)
    worker = cluster.worker(**options)
    cluster.send("single", [1000], gate="gate")
    cluster.wait(1, "start")
    if loss == "older snapshot":
        cluster.broker.client.save()
    cluster.send("batch", range(100), {"countdown": 5})
    cluster.send("single", [100], {"countdown": 5})
    worker.holds(102)
    if "flush" not in loss:
        cluster.broker.stop()
        cluster.broker.start()
    else:
        cluster.broker.client.flushall()
    cluster.ledger.open_gate()
    if "shutdown" in loss:
        worker.kill("SIGTERM")
        assert worker.wait() == 0
        cluster.worker(**options)
    assert cluster.wait(102) == [*range(101), 1000]
    cluster.assert_nothing_left()
    assert (cluster.numbers("start"), cluster.numbers("lost")) == ([*range(101), 1000], [])


@holds_etas
def test_a_distant_worker_that_holds_many_returns_a_killed_ones_work(cluster, proxy):
    options = {"flush_every": 250, "flush_interval": 0, "acks_late": True, "lease": 10}
    other = cluster.add_queue("other")
    cluster.send("batch", [0], {"countdown": NEVER})
    cluster.broker.multiply(cluster.queue, 10_000)
    survivor = cluster.worker("-Q", cluster.queue, conf=cluster.behind(proxy), batch=options)
    wait_for(lambda: cluster.broker.held() == 10_000, "the worker to take them")
    proxy.delay = 0.1
    victim = cluster.worker("-Q", other, batch=options)
    cluster.send("batch", range(10), {"queue": other, "countdown": NEVER})
    victim.holds(10)
    victim.kill()
    wait_for(lambda: cluster.broker.depth(other) == 10, "its requests to return")
    assert (cluster.broker.held(), cluster.numbers("lost")) == (10_000, [])
    assert "Lost the lease" not in survivor.logs()


@holds_etas
def test_a_worker_never_returns_what_it_holds_itself(cluster):
    """As when renewals fall behind: a lease runs out long before its round."""
    worker = cluster.worker(batch={"acks_late": True, "lease": 3})
    cluster.send("batch", [0], {"countdown": NEVER})
    worker.holds(1)
    client = cluster.broker.client
    (tag,) = client.zrange(LEASES, 0, -1)
    until = time.monotonic() + 5  # it sweeps only once it has watched for a lease
    while time.monotonic() < until:
        client.zadd(LEASES, {tag: 1}, xx=True)
        wait_for(lambda: client.zscore(LEASES, tag) != 1, "a renewal")
    assert (client.hkeys("unacked"), cluster.numbers("lost")) == ([tag], [])


@pytest.mark.parametrize("killed", ["released", "current"])
def test_workers_of_the_released_version_share_leases_with_ours(cluster, killed):
    envs = {"released": baseline.released(baseline.V1_0), "current": None}
    options = both(acks_late=True, lease=6)
    first = cluster.worker(concurrency=2, env=envs.pop(killed), **options)
    cluster.send("batch", range(2), gate="gate")
    cluster.send("single", [2], gate="gate")
    cluster.wait(3, "start")
    cluster.worker(env=envs.popitem()[1], **options)
    _, now = cluster.broker.client.zrange(LEASES, 0, 0, withscores=True)[0]
    wait_for(lambda: cluster.broker.client.zcount(LEASES, now + 6000, "+inf") == 3, "a lease")
    assert cluster.numbers("start") == [0, 1, 2]
    first.kill()
    cluster.ledger.open_gate()
    assert cluster.wait(3) == cluster.numbers(worker="w2") == [0, 1, 2]
    cluster.assert_nothing_left()


@on("own_redis")
def test_an_ordinary_tasks_requeue_waits_for_room(cluster):
    worker = cluster.worker(plain={"acks_late": True}, batch={"flush_every": 1})
    cluster.send("plain", [0], do="requeue", gate="gate")
    cluster.send("batch", [1])
    cluster.wait(1, "start")
    worker.holds(1)
    fill(cluster.broker)
    cluster.ledger.open_gate()
    assert cluster.wait(1) == [1]
    wait_for(lambda: cluster.broker.client.info("errorstats").get("errorstat_EXECABORT"))
    cluster.broker.client.config_set("maxmemory", 0)
    assert cluster.wait(2) == [0, 1]
    cluster.assert_nothing_left()


def test_a_lease_runs_from_when_redis_gave_the_message_and_not_from_a_late_reply(cluster, proxy):
    options = {"flush_every": 1, "acks_late": True, "lease": 1}
    slow = cluster.worker(conf=cluster.behind(proxy), batch=options)
    sweeper = cluster.worker("-Q", cluster.add_queue("idle"), batch=options)
    frozen = []

    def freeze_before_the_reply():
        if cluster.broker.held() and not frozen:
            slow.kill("SIGSTOP")
            frozen.append(slow)
        return 0

    proxy.delay = freeze_before_the_reply
    cluster.send("batch", [0])
    wait_for(lambda: frozen, "a poll, whose reply is then on its way")
    proxy.delay = 0
    wait_for(lambda: cluster.broker.depth(cluster.queue), "the sweep")
    sweeper.kill()
    sweeper.wait()
    slow.kill("SIGCONT")
    cluster.assert_nothing_left()
    assert cluster.numbers("start") == [0]
