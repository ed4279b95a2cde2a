"""``async def`` bodies and lifespans on real workers."""

import pytest
from celery.exceptions import SoftTimeLimitExceeded, TimeLimitExceeded

from t.harness.process import wait_for

MODULE = "t.integration.apps.async_app"


@pytest.mark.parametrize(
    ("pool", "slots", "processes"),
    [("prefork", 2, 2), ("threads", 2, 1), ("gevent", 2, 1), ("eventlet", 2, 1), ("solo", 1, 1)],
)
def test_a_process_has_one_loop_and_one_lifespan(cluster, backend, pool, slots, processes):
    worker = cluster.worker(module=MODULE, pool=pool, concurrency=slots, batch={"flush_every": 1})
    results = cluster.send("batch", range(2), gate="gate")
    cluster.wait(slots, "start")  # so they overlap
    if pool != "solo":
        worker.ask("ping")  # a body that awaits does not hold up the worker
    cluster.ledger.open_gate()
    [failed] = cluster.send("batch", [9], do="raise")
    with pytest.raises(ValueError, match="bad"):
        failed.get(timeout=60)
    assert cluster.numbers("orphan") == [9]
    results += cluster.send("batch", range(2, 7))
    results += cluster.send("batch", [7], do="send")
    [retried] = cluster.send("batch", [8], do="retry")

    assert [result.get(timeout=60) for result in results] == [[n, 0, False] for n in range(8)]
    assert retried.get(timeout=60) == [8, 2, False]
    assert sorted(cluster.wait(2)) == [1, 2]
    runs = cluster.ledger.read("start")
    assert len({run["id"] for run in runs}) == len(runs) == 12
    assert len({(run["pid"], run["thread"], run["loop"]) for run in runs}) == processes
    cluster.assert_nothing_left()

    worker.kill("SIGTERM")
    worker.wait()
    assert len(cluster.ledger.read("entering")) == processes
    assert len(cluster.ledger.read("left", alive=True)) == processes


@pytest.mark.parametrize(
    ("pool", "limit", "error"),
    [
        ("prefork", "soft_time_limit", SoftTimeLimitExceeded),
        ("gevent", "time_limit", TimeLimitExceeded),
    ],
)
def test_a_time_limit_cancels_the_body_and_keeps_the_loop(cluster, backend, pool, limit, error):
    cluster.worker(module=MODULE, pool=pool, batch={"flush_every": 1})
    [hung] = cluster.send("batch", [1], {limit: 1}, do="hang")
    with pytest.raises(error):
        hung.get(timeout=60)
    assert cluster.numbers("interrupted") == cluster.numbers("orphan") == [1]

    [later] = cluster.send("batch", [2])
    assert later.get(timeout=60) == [2, 0, False]
    assert len({(run["pid"], run["loop"]) for run in cluster.ledger.read("start")}) == 1
    cluster.assert_nothing_left()


@pytest.mark.parametrize("pool", ["gevent", "eventlet"])
def test_a_body_that_is_handed_back_is_cancelled(cluster, pool):
    options = {"flush_every": 1, "reschedule_on_shutdown": True}
    worker = cluster.worker(module=MODULE, pool=pool, batch=options)
    cluster.send("batch", [1], do="hang")
    cluster.wait(1, "start")
    worker.kill("SIGTERM")
    worker.wait()
    assert cluster.numbers("interrupted") == cluster.numbers("orphan") == [1]
    assert cluster.broker.depth(cluster.queue) == 1


def test_a_failed_lifespan_loses_no_acked_request_and_a_recycled_process_leaves_its_own(cluster):
    cluster.ledger.open_gate("broken")
    worker = cluster.worker("--max-tasks-per-child", 1, module=MODULE, plain={"acks_late": False})
    cluster.send("plain", [1])
    worker.wait_for_log("OSError: no model")
    (cluster.ledger.folder / "broken.open").unlink()
    assert cluster.wait(1, retries=0) == [1]
    [left] = wait_for(lambda: cluster.ledger.read("left"), "the end of the lifespan")
    assert left["pid"] == cluster.ledger.read("end")[0]["pid"]
    cluster.assert_nothing_left()
