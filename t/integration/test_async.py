"""``async def`` bodies on real workers."""

import pytest
from celery.exceptions import SoftTimeLimitExceeded

MODULE = "t.integration.apps.async_app"


@pytest.mark.parametrize(("pool", "places"), [("prefork", 2), ("threads", 2), ("gevent", 1)])
def test_async_bodies_keep_one_loop_and_their_own_request(cluster, backend, pool, places):
    worker = cluster.worker(module=MODULE, pool=pool, concurrency=2, batch={"flush_every": 1})
    # Fill both slots. Greenlets share a thread and so a loop, at which they take turns.
    results = cluster.send("batch", range(2), gate="gate")
    cluster.wait(places, "start")
    worker.ask("ping")  # a body that awaits does not hold up the worker
    cluster.ledger.open_gate()
    results += cluster.send("batch", range(2, 8))
    [retried] = cluster.send("batch", [8], do="retry")
    [failed] = cluster.send("batch", [9], do="raise")

    assert [result.get(timeout=60) for result in results] == [[n, 0, 1] for n in range(8)]
    assert retried.get(timeout=60) == [8, 2, 1]
    with pytest.raises(ValueError, match="bad"):
        failed.get(timeout=60)
    runs = cluster.ledger.read("start")
    assert len({run["id"] for run in runs}) == len(runs) == 12
    assert len({run["thread"] for run in runs}) == places
    assert len({(run["thread"], run["loop"]) for run in runs}) == places

    [nested] = cluster.send("batch", [10], do="nest")
    refused = "RuntimeError('An async batch body cannot run another in the same thread')"
    assert nested.get(timeout=60) == (refused if pool == "gevent" else "[0, 0, 1]")
    cluster.assert_nothing_left()


def test_a_soft_time_limit_cancels_the_body_and_keeps_the_loop(cluster, backend):
    cluster.worker(module=MODULE, batch={"flush_every": 1})
    [hung] = cluster.send("batch", [1], {"soft_time_limit": 1}, do="hang")
    with pytest.raises(SoftTimeLimitExceeded):
        hung.get(timeout=60)
    assert cluster.numbers("interrupted", error="CancelledError") == [1]

    [later] = cluster.send("batch", [2])
    assert later.get(timeout=60) == [2, 0, 1]  # and nothing of the first is left on the loop
    assert len({(run["pid"], run["loop"]) for run in cluster.ledger.read("start")}) == 1
    cluster.assert_nothing_left()
