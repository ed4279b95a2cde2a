"""What the package keeps in the worker, what it patches, and what it does on a later Celery."""

from contextlib import closing

import pytest

from celery_batches.brokers.redis.store import RedisStore
from t.harness.marks import across, on, since
from t.harness.process import wait_for

CENSUS = "t.integration.apps.census"


@pytest.mark.parametrize("do", [None, "raise"])
@across("*redis/prefork", "rabbitmq/prefork", "redis/threads", "redis/gevent")
def test_a_finished_batch_is_freed_while_the_collector_is_off(cluster, pool, do):
    options = {"flush_every": 10, "max_outage": None, "time_limit": 300}
    worker = cluster.worker(module=CENSUS, pool=pool, batch=options, single={"acks_late": True})
    cluster.send("batch", range(100), do=do)
    cluster.send("single", range(20))
    cluster.wait(120, "start")
    worker.holds(0)
    # The latest of each kind may linger in a variable.
    wait_for(lambda: max(worker.ask("kept").values()) <= 11, "the batches to be freed")


def test_no_script_is_loaded_by_way_of_an_error_whose_traceback_would_keep_a_batch(cluster):
    client = cluster.broker.client
    client.script_flush()
    client.config_resetstat()
    with cluster.broker.connect() as connection, closing(RedisStore(connection)) as store:
        store.remove(["tag.0"])
    assert "errorstat_NOSCRIPT" not in client.info("errorstats")


@on("redis", "rabbitmq")
def test_a_worker_with_none_of_our_tasks_is_barely_patched(cluster, broker):
    worker = cluster.worker(module=CENSUS, **{"no tasks": {}})
    cluster.send("plain", [1])
    cluster.wait(1)
    transport = ["create_transport"] * (broker == "redis")
    assert worker.ask("patched") == [*transport, "ensure_connected", "start"]
    assert (worker.ask("inflight"), worker.ask("batches")) == ([], {})


@since(5, 7, reason="what any later Celery would have")
def test_a_later_celery_works_and_is_warned_of_once(cluster):
    cluster.send("batch", range(50))
    options = {"flush_every": 50, "acks_late": True}
    worker = cluster.worker(module="t.integration.apps.future", batch=options)
    cluster.wait(50)
    assert cluster.batches() == [list(range(50))]
    cluster.assert_nothing_left()
    worker.reconnect(lambda: cluster.broker.client.client_kill_filter(_type="pubsub", skipme=True))
    assert worker.logs().count("has not been tested with Celery") == 1
