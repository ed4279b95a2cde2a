"""Each request gets what an ordinary task gets. Most tests run both and compare."""

import re
import time
from datetime import datetime

import celery
import pytest
from celery import chain, chord, group

from t.harness.events import Events
from t.harness.marks import across, holds_etas, on
from t.harness.process import wait_for

NOW = {"flush_interval": 0}


@pytest.fixture
def events(cluster, backend):
    events = Events(cluster)
    yield events
    events.close()


def settled(cluster, worker):
    """Wait until all that was sent has ended, and every event about it has gone out."""
    wait_for(
        lambda: (
            not cluster.broker.depth(cluster.queue)
            and not any(
                worker.ask(what) for what in ("active", "reserved", "scheduled", "inflight")
            )
        ),
        "the worker to be idle",
    )


CASES = {
    "succeed": "SUCCESS",
    "fail": "FAILURE",
    "raise": "FAILURE",
    "unserializable": "FAILURE",
    "retry": "FAILURE",
    "self-retry": "FAILURE",
    "flaky": "SUCCESS",
    "requeue": "SUCCESS",
    "Ignore": "PENDING",
    "reject": None,
    "Reject": None,
    "kill": "FAILURE",
}
if celery.version_info >= (5, 7):  # before that, an ordinary task that exits stays PENDING
    CASES["exit"] = "FAILURE"


@pytest.mark.core
@on("redis", "rabbitmq")
def test_states_errbacks_and_events_match_an_ordinary_task(cluster, events):
    options = {
        "acks_late": True,
        "max_retries": 2,
        "autoretry_for": True,
        "default_retry_delay": 0,
    }
    as_celery = {"flush_every": 1, "max_crashes": None, "max_outage": None}
    worker = cluster.worker(batch={**options, **as_celery}, plain=options)
    link_error = {"link_error": cluster.app.signature("errback")}
    seen = {"batch": {}, "plain": {}}
    for task, found in seen.items():
        results = {do: cluster.send(task, [do], link_error, do=do)[0] for do in CASES}
        for do, state in CASES.items():
            wait_for(lambda r=results[do], s=state: s in (None, r.state), f"{task} to {do}")
        settled(cluster, worker)
        (marker,) = cluster.send("plain", [0])
        wait_for(lambda m=marker: "succeeded" in events.of(m.id), "the last event")
        for do, result in results.items():
            found[do] = {
                "state": result.state,
                "error": type(result.result).__name__,
                "runs": len(cluster.batches("start", task=task, numbers=[do])),
                "errbacks": len(cluster.batches("errback", numbers=[do])),
                "events": sorted(events.of(result.id)),
            }
    for do, batch in seen["batch"].items():
        seen["plain"][do]["errbacks"] -= batch["errbacks"]
    assert seen["batch"] == seen["plain"]
    cluster.assert_nothing_left()


@pytest.mark.parametrize("store", ["redis", "slow redis", "sql", "rpc"])
@on("rabbitmq")
def test_outcomes_in_one_batch_are_stored_apart_and_stand_when_it_raises(cluster, backend, store):
    urls = {"sql": f"db+sqlite:///{cluster.folder}/results.db", "rpc": "rpc://"}
    cluster.configure(
        result_backend=urls.get(store, backend.url), batches_fast_path=store != "slow redis"
    )
    worker = cluster.worker(batch={"flush_every": 6, "acks_late": True})
    does = ["succeed", "fail", "unserializable", "store", None, "raise"]
    results = [cluster.send("batch", [n], do=do)[0] for n, do in enumerate(does, 1)]
    worker.wait_for_log(f"{results[4].id}, {results[5].id}")  # by now the SQL tables exist
    values = [result.get(timeout=30, propagate=False, interval=0.05) for result in results]
    assert [r.state for r in results] == ["SUCCESS", *["FAILURE"] * 2, "SUCCESS", *["FAILURE"] * 2]
    assert (values[0], values[3]) == (2, 8)
    assert [str(values[n]) for n in (1, 4, 5)] == ["bad 2", "bad 6", "bad 6"]
    assert 'raise ValueError(f"bad {number}")' in results[4].traceback
    cluster.assert_nothing_left()


def test_ignore_result_extended_results_and_track_started(cluster, backend):
    cluster.configure(result_extended=True, task_track_started=True)
    cluster.worker(batch={"flush_every": 2})
    (ignored,) = cluster.send("batch", [1], {"ignore_result": True}, do="succeed")
    (kept,) = cluster.send("batch", [2], do="succeed", gate="gate")
    wait_for(lambda: kept.state == "STARTED", "STARTED")
    cluster.ledger.open_gate()
    assert kept.get(timeout=30) == 4
    assert (kept.name, kept.args, kept.worker, kept.retries) == ("batch", [2], "w1@test", 0)
    assert ignored.state == "PENDING"


@across("*redis/prefork", "rabbitmq/prefork", "redis/threads", "redis/gevent", "redis/solo")
def test_the_worker_goes_on_however_batches_end(cluster, backend, pool):
    cluster.configure(worker_prefetch_multiplier=1)
    cluster.worker(pool=pool, batch={"flush_every": 2, "max_crashes": None, "max_outage": None})
    ends = [({"do": "raise"}, "ValueError"), ({"do": "exit"}, "WorkerLostError")]
    if pool == "prefork":
        ends += [({"do": "kill"}, "WorkerLostError")] * 2
    if pool in ("prefork", "gevent"):
        ends += [({"gate": "never"}, "TimeLimitExceeded")]
    for kwargs, error in ends:
        limit = {"time_limit": 1} if "gate" in kwargs else {}
        for result in cluster.send("batch", range(2), limit, **kwargs):
            assert type(result.get(timeout=30, propagate=False)).__name__ == error
    cluster.send("batch", [2, 3], unpicklable=True)
    assert cluster.wait(2) == [2, 3]
    cluster.assert_nothing_left()


@on("redis", "rabbitmq")
def test_reject_on_worker_lost_runs_again_all_but_what_the_body_stored(cluster, backend):
    cluster.worker(batch={"flush_every": 3, "acks_late": True, "reject_on_worker_lost": True})
    results = cluster.send("batch", [0], do="store") + cluster.send("batch", [1, 2], do="kill-once")
    assert [result.get(timeout=30) for result in results] == [0, 2, 4]
    assert cluster.batches("start") == [[0, 1, 2], [1], [2]]
    cluster.assert_nothing_left()


@on("rabbitmq")
def test_rejects_and_unacked_failures_reach_the_dead_letter_exchange(cluster):
    dead = cluster.add_queue("dead")
    cluster.queues[cluster.queue] |= {
        "x-dead-letter-exchange": "",
        "x-dead-letter-routing-key": dead,
    }
    with cluster.app.connection_for_write() as connection:
        cluster.app.amqp.queues[dead](connection.default_channel).declare()
    options = {"flush_every": 2, "acks_on_failure_or_timeout": False}
    options |= {"dead_letter_queue": None, "max_crashes": None}
    cluster.worker("-Q", cluster.queue, batch=options)
    for n, do in enumerate(["reject", "succeed", "succeed", "Reject", "fail", "kill"]):
        cluster.send("batch", [n], do=do)
    wait_for(lambda: cluster.broker.depth(dead) == 4, "four dead letters")
    del cluster.queues[dead]
    cluster.assert_nothing_left()


def test_a_soft_time_limit_is_raised_in_the_body(cluster, backend):
    cluster.worker(batch={"flush_every": 2})
    for result in cluster.send("batch", range(2), {"soft_time_limit": 0.5}, gate="never"):
        assert type(result.get(timeout=30, propagate=False)).__name__ == "SoftTimeLimitExceeded"


class SlowToDecode:
    def __reduce__(self):
        return time.sleep, (1.5,)


def test_a_soft_time_limit_before_the_body_is_not_taken_for_a_bad_message(cluster, backend):
    cluster.configure(accept_content=["json", "pickle"])
    cluster.worker(batch={"flush_every": 2, "acks_late": True, "soft_time_limit": 0.5})
    results = cluster.send("batch", [0], {"serializer": "pickle"}, slow=SlowToDecode())
    results += cluster.send("batch", [1], gate="never")
    for result in results:
        assert type(result.get(timeout=30, propagate=False)).__name__ == "SoftTimeLimitExceeded"
    cluster.assert_nothing_left()


def test_a_soft_time_limit_is_not_lost_while_the_start_is_stored(cluster, backend):
    worker = cluster.worker(batch={"flush_every": 1, "track_started": True, "soft_time_limit": 0.5})
    backend.client.client_pause(60_000, all=False)  # writes only
    try:
        (result,) = cluster.send("batch", [0], gate="never")
        worker.wait_for_log("Soft time limit (0.5s) exceeded")
        assert worker.ask("ping")  # it logs that before it sends the signal
    finally:
        backend.client.client_unpause()
    assert type(result.get(timeout=30, propagate=False)).__name__ == "SoftTimeLimitExceeded"


@pytest.mark.core
@on("redis", "rabbitmq")
def test_a_retry_keeps_its_identity_and_canvas(cluster, backend):
    own = cluster.add_queue("own")
    cluster.worker(batch={**NOW, "autoretry_for": True, "default_retry_delay": 0})
    options = {"queue": own, "priority": 3, "headers": {"tenant": "a"}, "compression": "gzip"}
    options |= {"link": cluster.app.signature("plain"), "expires": 600}
    (result,) = cluster.send("batch", [1], options, do="flaky", show=True)
    assert cluster.wait(1, task="plain") == [2]
    runs = [entry["seen"][0] for entry in cluster.ledger.read("start", task="batch")]
    assert [run["retries"] for run in runs] == [0, 1, 2]
    assert {(run["id"], run["tenant"], run["reply_to"]) for run in runs} == {
        (result.id, "a", runs[0]["reply_to"])
    }
    routes = {
        (run["delivery_info"]["routing_key"], run["delivery_info"]["priority"]) for run in runs
    }
    assert routes == {(own, 3)}
    assert runs[0]["expires"] and len({run["expires"] for run in runs}) == 1
    cluster.assert_nothing_left()


@holds_etas
def test_retries_and_backoff_are_counted_for_each_request(cluster, backend):
    options = {"autoretry_for": True, "retry_backoff": 100, "retry_jitter": False, "max_retries": 2}
    worker = cluster.worker(batch={"flush_every": 3, **options})
    fresh, tried, spent = (
        cluster.send("batch", [n], {"retries": n}, do="flaky")[0] for n in range(3)
    )
    assert isinstance(spent.get(timeout=30, propagate=False), ConnectionError)
    wait_for(lambda: len(worker.ask("scheduled")) == 2, "two retries")
    etas = {entry["request"]["id"]: entry["eta"] for entry in worker.ask("scheduled")}
    gap = datetime.fromisoformat(etas[tried.id]) - datetime.fromisoformat(etas[fresh.id])
    assert round(gap.total_seconds(), -1) == 100
    assert fresh.state == tried.state == "RETRY"


@pytest.mark.core
def test_a_batch_task_works_anywhere_in_a_canvas(cluster, backend):
    worker = cluster.worker(batch={"flush_interval": 0.05, "acks_late": True})

    def step(task, *args, do="succeed"):
        return cluster.app.signature(task, args, {"do": do})

    assert chain(step("batch", 1), step("plain"), step("batch"))().get(timeout=30) == 8
    assert group(step("batch", n) for n in range(3))().get(timeout=30) == [0, 2, 4]
    header = [step("batch", 1), step("plain", 2), step("batch", 3, do="store")]
    assert chord(header, step("batch"))().get(timeout=30) == 12
    broken = chord([step("batch", 1), step("batch", 2, do="fail")], step("plain"))()
    assert "bad 2" in str(broken.get(timeout=30, propagate=False))
    cut = chain(step("batch", 1, do="fail"), step("plain"))()
    assert "bad 1" in str(cut.get(timeout=30, propagate=False))

    for n in (50, 51):
        chain(step("batch", n, do=None), step("plain"))()
        wait_for(lambda n=n: cluster.batches(numbers=[n]), "the request")
    cluster.assert_nothing_left()
    assert worker.logs().count("will wait for ever") == 1


def test_hooks_and_signals_fire_once_a_batch(cluster, backend):
    cluster.configure(result_extended=True, batches_max_crashes=None, batches_max_outage=None)
    worker = cluster.worker(module="t.integration.apps.hooks", hooked={"flush_every": 2})
    expected = {
        "fail": ["on_success", "after_return"],
        "raise": ["on_failure", "task_failure", "after_return"],
        "kill": ["on_failure", "task_failure", "after_return"],
    }
    for do, hooks in expected.items():
        before = len(cluster.ledger.read("hook"))
        cluster.send("hooked", range(2), do=do)
        count = before + 1 + len(hooks)
        wait_for(lambda count=count: len(cluster.ledger.read("hook")) >= count, "the hooks")
        assert [e["name"] for e in cluster.ledger.read("hook")[before:]] == ["before_start", *hooks]
    cluster.send("hooked", range(2), {"retries": 2}, do="self-retry")
    wait_for(lambda: len(cluster.ledger.read("postrun")) == 4, "a retry and its failure")
    names = [entry["name"] for entry in cluster.ledger.read("hook")]
    assert (names.count("on_retry"), names.count("task_retry"), names.count("on_failure")) == (
        1,
        1,
        3,
    )

    id = cluster.ledger.read("start")[0]["id"]
    assert f"hooked[{id}]: in the body" in worker.logs()
    assert re.search(
        rf"hooked\[{id}\]: size 2, flushed by size, waited .*: 2 failed", worker.logs()
    )
    assert cluster.app.AsyncResult(id).info == {"of": 2}


@across("*redis/prefork", "rabbitmq/threads")
def test_isolation_fails_only_the_bad_rows(cluster, backend, pool):
    cluster.configure(transport={"confirm_publish": False})
    cluster.worker(
        pool=pool, batch={"flush_every": 500, "isolate_failures": True, "acks_late": True}
    )
    bad = {3, 4, 250, 377, 499}
    results = [
        cluster.send("batch", [n], do="raise" if n in bad else "succeed")[0] for n in range(500)
    ]
    wait_for(lambda: all(result.ready() for result in results), "every result")
    assert {n for n, result in enumerate(results) if result.failed()} == bad
    # The body gives outcomes as it goes, and a request that has one is not run again.
    assert cluster.numbers("start").count(0) == 1
    cluster.assert_nothing_left()


@pytest.mark.parametrize("acks_late", [True, False])
def test_isolation_finds_a_killer_and_a_sleeper_and_then_stops(cluster, backend, acks_late):
    options = {"flush_every": 2, "isolate_failures": True, "acks_late": acks_late, "lease": 5}
    options |= {"reject_on_worker_lost": True, "acks_on_failure_or_timeout": False}
    cluster.worker(batch=options, other={**options, "time_limit": 2})
    results = cluster.send("batch", [0], do="succeed") + cluster.send("batch", [1], do="kill")
    results += cluster.send("other", [2], do="succeed") + cluster.send("other", [3], gate="never")
    values = [type(result.get(timeout=40, propagate=False)).__name__ for result in results]
    assert values == ["int", "WorkerLostError", "int", "TimeLimitExceeded"]
    cluster.assert_nothing_left()


def test_isolation_gives_a_request_that_came_alone_one_more_run(cluster, backend):
    cluster.use_filesystem()  # which does not say that it has delivered a message before
    cluster.configure(worker_lost_wait=1)
    options = {"isolate_failures": True, "max_crashes": None, "reject_on_worker_lost": True}
    cluster.worker(batch={**options, "flush_every": 1})
    assert cluster.send("batch", [1], do="kill-once")[0].get(timeout=40) == 2
    error = cluster.send("batch", [2], do="kill")[0].get(timeout=40, propagate=False)
    assert type(error).__name__ == "WorkerLostError"
    assert cluster.numbers("start") == [1, 1, 2, 2]


def test_isolation_leaves_autoretry_errors_to_retry_and_gives_up_in_an_outage(cluster, backend):
    options = {"isolate_failures": True, "autoretry_for": True, "default_retry_delay": 0}
    cluster.worker(
        batch={**options, "flush_every": 4}, other={**options, "flush_every": 300, "max_outage": 2}
    )
    assert [r.get(timeout=30) for r in cluster.send("batch", range(4), do="flaky")] == [0, 2, 4, 6]
    assert list(map(len, cluster.batches("start"))) == [4, 4, 4]
    results = cluster.send("other", range(300), do="raise")
    wait_for(lambda: all(result.failed() for result in results), "every failure")
    assert len(cluster.batches("start", task="other")) < 100
    cluster.assert_nothing_left()


def test_a_request_with_no_time_limit_has_the_workers_which_another_may_exceed(cluster):
    worker = cluster.worker("--time-limit=1", batch={"flush_every": 2})
    cluster.send("batch", [0], {"time_limit": 300}, sleep=2)
    cluster.send("batch", [1])
    assert cluster.wait(2) == [0, 1]
    cluster.send("batch", [2, 3], gate="never")
    worker.wait_for_log("Hard time limit (1")
