"""The examples, run as the manual says."""

import re
import subprocess
import sys

from t.harness.process import ROOT, wait_for


def output_of(name):
    command = [sys.executable, "-m", f"examples.{name}"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


def test_the_quick_start_prints_its_batches():
    assert output_of("quickstart") == [
        f"batch of 10: {list(range(10))}",
        f"batch of 10: {list(range(10, 20))}",
        f"batch of 5: {list(range(20, 25))}",
        "sum of squares: 4900",
    ]


def test_the_bulk_insert_loses_only_the_poison_rows():
    *failures, states, rows = output_of("bulk_insert")
    assert [line.split(": ")[:2] for line in failures] == [
        [f"order {n}", "CHECK constraint failed"] for n in (100, 200, 300, 400, 500)
    ]
    assert (states, rows) == ("{'SUCCESS': 495, 'FAILURE': 5}", "rows: 495")


def test_the_latest_value_wins_though_it_came_first():
    assert output_of("latest_value") == [
        "100 updates, 2 products",
        "coffee: 450 (version 50)",
        "tea: 350 (version 50)",
    ]


def test_each_tenant_gets_its_own_calls_over_one_connection():
    lines = output_of("tenant_api")
    tenants = ("acme", "globex")
    for tenant in tenants:
        assert [line for line in lines if line.startswith(tenant)] == [
            f"{tenant}: call 1 on this connection, for ['ann', 'bo', 'cy']",
            f"{tenant}: call 2 on this connection, for ['di']",
        ]
    assert lines[4:] == [f"{u}@{t}.example" for u in ("ann", "bo", "cy", "di") for t in tenants]


def test_inference_requests_merge_up_to_the_weight_while_the_model_is_busy():
    *lines, total = output_of("inference")
    first, *merged, heavy = [tuple(map(int, re.findall(r"\d+", line))) for line in lines]
    assert (first, heavy, total) == ((1, 2), (1, 100), "scored: 21")
    assert sum(texts for texts, _ in merged) == 20
    assert 10 < max(tokens for _, tokens in merged) <= 64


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
