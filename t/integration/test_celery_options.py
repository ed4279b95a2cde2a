"""Celery's rarer options act on a batch as the manual says."""

from t.harness.marks import since
from t.harness.process import wait_for

QUICK = {"worker_lost_wait": 0.1}


def test_a_redelivered_request_that_has_succeeded_is_skipped(cluster, backend):
    options = {"flush_every": 2, "acks_late": True}
    first = cluster.worker(batch={"flush_every": 3})
    done, _ = cluster.send("batch", range(2))
    first.holds(2)
    first.kill("SIGTERM")
    first.wait()
    cluster.app.backend.mark_as_done(done.id, 0)
    cluster.worker(conf={"worker_deduplicate_successful_tasks": True}, batch=options)
    assert cluster.wait(1) == [1]
    cluster.assert_nothing_left()


def test_max_tasks_per_child_counts_batches(cluster):
    cluster.send("batch", range(40))
    cluster.worker(conf={"worker_max_tasks_per_child": 2})
    cluster.wait(40)
    first, second, third, fourth = (run["pid"] for run in cluster.ledger.read("start"))
    assert first == second != third == fourth


@since(5, 7, reason="retry_on_worker_lost")
def test_a_lost_process_can_use_up_a_retry(cluster, backend):
    options = {"flush_every": 1, "retry_on_worker_lost": True, "default_retry_delay": 0}
    cluster.worker(conf=QUICK, batch=options)
    (result,) = cluster.send("batch", [1], do="kill-once", show=True)
    assert result.get(timeout=30) == 2
    assert [run["seen"][0]["retries"] for run in cluster.ledger.read("start")] == [0, 1]


@since(5, 7, reason="acks_on_timeout")
def test_a_request_that_timed_out_can_be_requeued(cluster):
    options = {"flush_every": 1, "acks_late": True, "acks_on_timeout": False, "time_limit": 1}
    worker = cluster.worker(conf=QUICK, batch=options)
    cluster.send("batch", [0], gate="gate")
    wait_for(lambda: "Hard time limit" in worker.logs(), "the limit")
    cluster.ledger.open_gate()
    assert cluster.wait(1) == [0]
    cluster.assert_nothing_left()
