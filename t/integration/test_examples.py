"""The examples, run as the manual says."""

import asyncio
import gzip
import importlib
import os
import re
import sqlite3
import subprocess
import sys
import urllib.request
from contextlib import closing
from datetime import datetime, timedelta, timezone

import pytest
from celery import _state

from t.harness.process import ROOT, LocalProcess, free_port, listening, wait_for


def output_of(name):
    """Run an example twice, and return what it printed each time."""
    command = [sys.executable, "-m", f"examples.{name}"]
    outputs = []
    for _ in range(2):
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
        assert (done.returncode, done.stderr) == (0, "")
        outputs.append(done.stdout.splitlines())
    assert name == "inference" or outputs[0] == outputs[1]
    return outputs[1]


@pytest.fixture
def example(cluster, monkeypatch):
    """Returns a function that imports an example, for the cluster's broker."""
    cluster.queues = {"celery": {}}  # an example has Celery's defaults
    cluster.configure(task_default_queue="celery", control_exchange="celery")
    for name in "REDIS_URL", "BROKER_URL":
        monkeypatch.setenv(name, cluster.broker.url)
    # Celery would share its tasks with each later app, whose broker may have no partitions.
    monkeypatch.setattr(_state, "_on_app_finalizers", set(_state._on_app_finalizers))
    apps = []

    def load(name):
        with monkeypatch.context() as patch:
            patch.setattr("celery.Celery.set_current", lambda app: None)
            sys.modules.pop(f"examples.{name}", None)
            apps.append((module := importlib.import_module(f"examples.{name}")).app)
        return module

    yield load
    for app in apps:
        app.backend.remove_pending_result = lambda result: result


def test_the_quick_start_prints_its_batches():
    assert output_of("quickstart") == [
        f"batch of 10: {list(range(10))}",
        f"batch of 10: {list(range(10, 20))}",
        f"batch of 5: {list(range(20, 25))}",
        "sum of squares: 4900",
    ]


def test_the_index_gets_one_write_for_a_burst_and_never_goes_back(cluster, example, monkeypatch):
    monkeypatch.setenv("DATA_DIR", str(cluster.folder))
    program = example("index_sync")

    def rows():
        with closing(program.connect("index")) as index:
            return index.execute("SELECT * FROM docs ORDER BY tenant").fetchall()

    assert output_of("index_sync") == []  # each of the two runs saves 15 drafts for each tenant
    program.save("globex", "faq", None)
    env = {"DATA_DIR": cluster.folder}
    worker = cluster.worker(module="examples.index_sync", env=env)
    newest = [("acme", "faq", 30, "Draft 15"), ("globex", "faq", 31, None)]
    wait_for(lambda: rows() == newest, "the newest versions")
    worker.wait_for_log("flushed by debounce")

    # A worker that was frozen writes what it had read before.
    with closing(program.connect("source")) as source, source:
        source.execute("UPDATE docs SET version = 1, text = 'old'")
    program.sync.apply([program.Change(tenant="globex", document="faq")]).get()
    assert rows() == newest


def test_the_next_node_gets_only_the_files_that_are_left(cluster, example, monkeypatch):
    folder = cluster.folder
    monkeypatch.setenv("DATA_DIR", str(folder))
    program = example("long_jobs")
    for name in "done", "waiting":
        (folder / name).write_text(name)
    os.mkfifo(folder / "slow")  # opening it blocks
    names = ["done", "missing", "slow", "waiting"]
    program.compress.delay_many((program.File(name=name),) for name in names)

    first = cluster.worker(module="examples.long_jobs", env={"DATA_DIR": folder})
    wait_for(lambda: cluster.dead("files.compress"), "the missing file to fail")
    first.kill("SIGTERM")
    assert (first.wait(), cluster.broker.depth("celery")) == (0, 2)

    (folder / "slow").unlink()
    (folder / "slow").write_text("slow")
    cluster.worker(module="examples.long_jobs", env={"DATA_DIR": folder})
    wait_for((folder / "waiting.gz").exists, "the last file")
    written = {path.stem: gzip.decompress(path.read_bytes()) for path in folder.glob("*.gz")}
    assert written == {"done": b"done", "slow": b"slow", "waiting": b"waiting"}


def test_inference_requests_merge_up_to_the_weight_while_the_model_is_busy():
    *lines, total = output_of("inference")
    first, *rest = [tuple(map(int, re.findall(r"\d+", line))) for line in lines]
    *merged, heavy = sorted(rest, key=lambda batch: batch[1])
    assert (first, heavy, total) == ((1, 2, 2), (1, 100, 100), "scored: 21")
    assert sum(texts for texts, *_ in merged) == 20
    assert 20 < max(padded for *_, padded in merged) <= 64
    assert all(padded < 2 * tokens for _, tokens, padded in merged)


def test_a_uniqueness_lock_does_not_block_the_copy_that_a_shutdown_hands_back(cluster):
    def start(seconds):
        env = {"REDIS_URL": cluster.broker.url, "BUILD_SECONDS": seconds}
        return cluster.worker(module="examples.unique_lock", env=env)

    def build(report):
        return cluster.app.send_task("build_report", [report])

    redis = cluster.broker.client
    cluster.queues = {"celery": {}}  # the example has Celery's defaults
    cluster.configure(
        task_default_queue="celery", control_exchange="celery", result_backend=cluster.broker.url
    )
    first = start(3600)
    running = build("sales")
    wait_for(lambda: redis.exists("lock:sales"), "the lock to be taken")
    # This one waits in the first worker, as a copy of it does its work somewhere else.
    waiting = build("stock")
    redis.set("lock:stock", waiting.id)
    first.holds(2)
    start(0)
    first.kill("SIGTERM")

    assert running.get(timeout=60) == "sales built by w2@test"
    wait_for(lambda: waiting.state == "RETRY", "the copy to find its own lock")
    assert build("stock").get(timeout=60) == "stock is already being built"
    assert first.wait() == 0
    assert redis.keys("lock:*") == [b"lock:stock"]
    redis.delete("lock:stock")  # it expires
    assert waiting.get(timeout=60) == "stock built by w2@test"
    cluster.assert_nothing_left()


@pytest.mark.parametrize("name", ["with_singleton", "with_once"])
def test_an_equal_call_is_dropped_only_while_one_waits(cluster, example, name):
    task = getattr(example("one_waiting_call"), name)
    first, _, other = task.delay(page="a"), task.delay(page="a"), task.delay(page="b")
    assert cluster.broker.depth("celery") == 2
    cluster.worker(module="examples.one_waiting_call")
    assert (first.get(timeout=30), other.get(timeout=30)) == ("a", "b")
    again = task.delay(page="a")
    assert (again.id != first.id, again.get(timeout=30)) == (True, "a")


def test_one_port_has_the_metrics_that_the_manual_scales_by_and_the_probe_sees_life(
    cluster, example
):
    port, alive = free_port(), cluster.folder / "alive"
    env = {"METRICS_PORT": port, "METRICS_HOST": "127.0.0.1", "ALIVE_FILE": alive}
    worker = cluster.worker(module="examples.monitoring", concurrency=2, env=env)
    cluster.send("ingest", range(10), {"headers": {"sentry-task-enqueued-time": 1}})
    worker.holds(2)

    def value(name, label=""):
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as reply:
            lines = reply.read().decode().splitlines()
        return sum(float(x.split()[-1]) for x in lines if x.startswith(name + "{") and label in x)

    wait_for(lambda: value("celery_batches_requests_total") == 8, "both reports")
    assert value("celery_batches_requests_total", 'celery_batches_outcome="failed"') == 1
    assert value("celery_batches_fill_sum") == value("celery_batches_lag_seconds_count") == 2
    manual = (ROOT / "docs" / "monitoring.rst").read_text()
    held, label = re.search(r"sum\((\w+)\{(\w+=\"ingest\")", manual).groups()
    assert value(held, label) == 2

    probe = re.search(r"command: \[sh, -c, '(.*)'\]", manual)[1].replace(
        "/tmp/worker-alive", str(alive)
    )
    assert subprocess.run(["sh", "-c", probe]).returncode == 0
    worker.kill("SIGSTOP")
    os.utime(alive, (0, 0))
    assert subprocess.run(["sh", "-c", probe]).returncode == 1


def test_a_reminder_arrives_once_unless_it_is_cancelled_or_far_off(cluster, example):
    reminders = example("reminders")
    inbox = cluster.folder / "inbox.db"
    worker = cluster.worker("--loglevel=INFO", module="examples.reminders", env={"INBOX_DB": inbox})
    worker.await_control()
    assert output_of("reminders") == []  # each run leaves two, of which one is cancelled
    redis = cluster.broker.client
    wait_for(lambda: redis.zcard("celery-batches:v1:revoked:") == 2, "both revokes to be stored")

    tea = reminders.Reminder(user="cy", text="tea")
    now = datetime.now(timezone.utc)
    cancelled = reminders.schedule(tea, now + timedelta(seconds=2))
    reminders.cancel(cancelled)
    kept = reminders.schedule(tea, now + timedelta(seconds=2))
    worker.wait_for_log(f"Discarding revoked task: remind[{cancelled}]")
    worker.wait_for_log("1 succeeded")
    reminders.remind.apply_async([tea], task_id=kept)  # as after a crash
    wait_for(lambda: worker.logs().count("1 succeeded") == 2, "the second run")
    with closing(sqlite3.connect(inbox)) as db:
        assert db.execute("SELECT * FROM inbox").fetchall() == [(kept, "cy", "tea")]
    assert redis.zcard("celery-batches:v1:parked:remind") >= 2


def test_the_service_awaits_batched_inference_over_http(cluster, example):
    import httpx

    worker = cluster.worker(module="examples.serving", pool="threads")
    port = free_port()
    command = [sys.executable, "-m", "uvicorn", "examples.serving:api", "--port", port]
    command += ["--host", "127.0.0.1"]
    server = LocalProcess("api", command, cluster.folder, ready=lambda: listening(port))

    async def ask():
        async with httpx.AsyncClient(trust_env=False, timeout=60) as client:
            url = f"http://127.0.0.1:{port}/score"
            worker.kill("SIGSTOP")  # or the size of a batch depends on how fast the calls are sent
            replies = asyncio.gather(*(client.post(url, json={"text": "x" * n}) for n in range(70)))
            await asyncio.to_thread(wait_for, lambda: cluster.broker.depth("celery") >= 69)
            worker.kill("SIGCONT")
            return [reply.json() for reply in await replies]

    try:
        server.start().ready()
        assert asyncio.run(ask()) == list(range(70))
    finally:
        server.teardown()
    assert worker.logs().count("loading the model") == 1
    worker.wait_for_log("size 64, flushed by")
