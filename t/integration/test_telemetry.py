"""OpenTelemetry and Sentry, as their real SDKs report from real workers."""

import pytest

from t.harness.process import wait_for


@pytest.fixture
def start(cluster):
    def start(used, **options):
        module = "t.integration.apps.telemetry_app"
        return cluster.worker(module=module, env={"T_TELEMETRY": used}, **options)

    return start


def stop(worker):
    """End the worker, by when its processes have exported all that they will."""
    worker.kill("SIGTERM")
    assert worker.wait() == 0


def entries(cluster, count, event, **match):
    wait_for(lambda: len(cluster.ledger.read(event, **match)) >= count, f"{count} of {event}")
    return cluster.ledger.read(event, **match)


def batch_spans(cluster, count):
    return entries(cluster, count, "span", scope="celery_batches")


@pytest.mark.parametrize("used", ["opentelemetry", "opentelemetry sentry"])
def test_a_batch_has_one_span_linked_to_each_producers_span(cluster, start, used):
    worker = start(used, batch={"flush_every": 4})
    cluster.app.send_task("send", ([1, 2, 3],))
    sent = [entry["id"] for entry in entries(cluster, 3, "sent")]
    cluster.send("batch", [4])  # from a producer that is not traced
    batch_spans(cluster, 1)
    stop(worker)

    [span] = batch_spans(cluster, 1)
    producers = cluster.ledger.read("span", kind="PRODUCER")
    assert span["links"] == [[id, p["id"]] for id, p in zip(sent, producers, strict=True)]
    assert (span["name"], span["kind"]) == (f"process {cluster.queue}", "CONSUMER")
    assert (span["parent"], span["status"]) == (None, "UNSET")
    assert span["attributes"] == {
        "messaging.system": "celery",
        "messaging.operation.name": "process",
        "messaging.operation.type": "process",
        "messaging.destination.name": cluster.queue,
        "messaging.batch.message_count": 4,
        "celery.task_name": "batch",
        "celery_batches.batch_id": cluster.ledger.read("start")[0]["id"],
        "celery_batches.flush_reason": "size",
        "celery_batches.failed_count": 0,
    }
    cluster.assert_nothing_left()


def test_a_span_has_error_status_only_when_the_body_failed(cluster, start):
    start("opentelemetry", batch={"flush_every": 2, "max_retries": 0})
    endings = ["raise", "self-retry", "fail", "Ignore"]
    for count, do in enumerate(endings, 1):
        cluster.send("batch", [1, 2], do=do)
        spans = batch_spans(cluster, count)
    seen = [
        (
            s["status"],
            s["attributes"].get("error.type"),
            s["events"],
            s["attributes"]["celery_batches.failed_count"],
        )
        for s in spans
    ]
    assert dict(zip(endings, seen, strict=True)) == {
        "raise": ("ERROR", "ValueError", ["exception"], 2),
        "self-retry": ("ERROR", "ValueError", ["exception"], 2),  # with no retries left
        "fail": ("UNSET", None, [], 2),
        "Ignore": ("UNSET", None, [], 0),
    }

    cluster.send("nested", [1])
    outer = batch_spans(cluster, 5)[-1]
    parents = {span["id"]: span["parent"] for span in cluster.ledger.read("span")}
    [inside] = cluster.ledger.read("span", name="inside")
    # Between them is the span that Celery's instrumentation makes of task_prerun.
    assert (parents[inside["parent"]], outer["status"]) == (outer["id"], "ERROR")
    cluster.assert_nothing_left()


@pytest.mark.parametrize("provider", ["everywhere", "in-the-pool"])
def test_metrics_give_size_wait_run_time_flush_reason_and_hand_backs(cluster, start, provider):
    worker = start(
        f"opentelemetry {provider}",
        batch={"flush_every": 3, "flush_interval": 0.5},
        other={"flush_interval": 300},
    )
    worker.kill("SIGSTOP")  # so that they arrive together
    cluster.send("other", range(5))
    cluster.send("batch", range(4), sleep=0.1)
    worker.kill("SIGCONT")
    batch_spans(cluster, 2)
    worker.holds(5)
    stop(worker)

    def points(name):
        return cluster.ledger.read(f"celery_batches.{name}")

    [size], [wait], [duration] = map(points, ("size", "wait", "duration"))
    for point, unit in ((size, "{message}"), (wait, "s"), (duration, "s")):
        assert (point["unit"], point["count"]) == (unit, 2)
        assert point["labels"] == {"celery.task_name": "batch"}
    assert size["sum"] == 4
    assert 0.5 <= wait["sum"] < 60
    assert 0.2 <= duration["sum"] < 60
    assert 0.1 in duration["bounds"]
    flushes = {p["labels"]["celery_batches.flush_reason"]: p["value"] for p in points("flushes")}
    assert flushes == {"size": 1, "interval": 1}
    [requests] = points("requests")
    assert (requests["labels"]["celery_batches.outcome"], requests["value"]) == ("acked", 4)
    assert (size["pid"] == worker.container.pid) == (provider == "everywhere")
    returned = [(point["labels"], point["value"]) for point in points("hand_backs")]
    assert returned == [({"celery.task_name": "other"}, 5)] * (provider == "everywhere")
    assert (cluster.broker.depth(cluster.queue), cluster.broker.held()) == (5, 0)


def test_a_metric_counts_lost_leases(cluster, start):
    options = {"flush_interval": 300, "acks_late": True, "lease": 1}
    frozen = start("opentelemetry", batch=options)
    cluster.send("batch", range(3))
    frozen.holds(3)
    frozen.kill("SIGSTOP")
    cluster.worker(batch={**options, "flush_every": 3})
    cluster.wait(3, worker="w2")
    wait_for(lambda: not cluster.broker.held(), "the acks")
    frozen.kill("SIGCONT")
    entries(cluster, 3, "lost")
    frozen.ask("metrics_now")
    [lost] = cluster.ledger.read("celery_batches.lost_leases")
    assert (lost["labels"], lost["value"]) == ({"celery.task_name": "batch"}, 3)
    cluster.assert_nothing_left()


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_each_batch_has_a_sentry_scope_and_span_of_its_own(cluster, start, pool):
    worker = start(
        "sentry" + " stream" * (pool == "threads"), pool=pool, tagging={"flush_every": 2}
    )
    cluster.send("tagging", [1, 2], tenant="acme")
    entries(cluster, 1, "sentry-event")
    cluster.send("tagging", [3, 4])
    entries(cluster, 2, "sentry-event")
    cluster.send("bystander", [5])
    tagged, later, ordinary = entries(cluster, 3, "sentry-event")
    stop(worker)

    assert [
        (e["message"], e["tags"].get("tenant"), e["crumbs"]) for e in (tagged, later, ordinary)
    ] == [
        ("batch 1", "acme", ["acme"]),
        ("batch 3", None, []),
        ("ordinary 5", None, []),
    ]
    batch = {"task": "tagging", "id": tagged["tags"]["celery_task_id"], "size": 2}
    assert tagged["contexts"]["celery-batch"] == batch
    assert "celery-batch" not in ordinary["contexts"]
    traces = {event["contexts"]["trace"]["trace_id"] for event in (tagged, later)}
    spans = cluster.ledger.read("sentry-span", name="tagging", op="queue.process", failed=False)
    assert len(spans) == len(traces) == 2
    assert {span["trace"] for span in spans} == traces
    cluster.assert_nothing_left()


def test_sentry_gets_an_exception_once_and_none_that_is_run_again(cluster, start):
    worker = start(
        "sentry",
        batch={"flush_every": 4, "autoretry_for": True, "default_retry_delay": 0},
        other={"flush_every": 4, "isolate_failures": True},
    )
    cluster.send("batch", range(4), do="raise")
    cluster.send("batch", range(4, 8), do="flaky")  # retried twice
    cluster.send("other", [8], do="raise")
    cluster.send("other", [9, 10, 11])
    cluster.send("nested", [12])
    cluster.wait(7)
    entries(cluster, 1, "sentry-event", raised="from an async body")
    stop(worker)

    raised = [event["raised"] for event in cluster.ledger.read("sentry-event")]
    assert sorted(raised, key=str) == ["bad 0", "bad 8", "from an async body"]
    assert [span["failed"] for span in cluster.ledger.read("sentry-span", name="nested")] == [True]
    cluster.assert_nothing_left()


def test_sentry_gets_each_final_failure_under_its_requests_id(cluster, start):
    options = {"flush_every": 3, "max_retries": 0, "flush_key": True}
    worker = start(
        "sentry",
        conf={"worker_lost_wait": 0.1},
        batch=options,
        other={"flush_every": 1, "throws": True, "max_crashes": None},
    )
    results = [cluster.send("batch", [0], do=do, key=1)[0] for do in ("fail", "fail", "retry")]
    results += cluster.send("batch", [1])  # it has no key
    cluster.send("other", [2], do="fail")
    results += cluster.send("other", [3], do="kill")
    entries(cluster, 1, "sentry-event", raised="bad 0")
    worker.wait_for_log("raised WorkerLostError")
    stop(worker)
    events = [event for event in cluster.ledger.read("sentry-event") if event["raised"]]
    assert sorted(e["tags"]["celery_task_id"] for e in events) == sorted(r.id for r in results)


def test_a_periodic_request_closes_its_check_in(cluster, start):
    start("sentry", batch={"flush_every": 2})
    for id, do in ("a" * 32, None), ("b" * 32, "fail"):
        headers = {"sentry-monitor-slug": "nightly", "sentry-monitor-check-in-id": id}
        cluster.send("batch", [0], {"headers": {"headers": headers}}, do=do)
    seen = {entry["id"][0]: entry["status"] for entry in entries(cluster, 2, "check-in")}
    assert seen == {"a": "ok", "b": "error"}
