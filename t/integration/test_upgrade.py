"""0.11, 1.1, stock and our workers share a queue through a rolling upgrade and a rollback."""

import os
import subprocess
import sys
import threading
import time

import pytest

from t.harness import baseline, letters
from t.harness.marks import on
from t.harness.options import NEVER
from t.harness.process import ROOT, wait_for

from .test_etas import await_parked, stop


@on("redis", "rabbitmq")
@pytest.mark.long
def test_an_upgrade_and_a_rollback_lose_nothing(cluster):
    # A stock worker that stops can drop what its last BRPOP takes, so the publisher rests then.
    cluster.configure(worker_prefetch_multiplier=20)
    batch = {"flush_every": 10, "flush_interval": 0.2, "acks_late": True}
    old = {"env": baseline.environment(), "batch": batch}
    new = {"batch": {**batch, "lease": 5, "reschedule_on_shutdown": True}}
    sent, is_over, publishing = [], threading.Event(), threading.Lock()

    def publish():
        while not is_over.wait(0.02):
            with publishing:
                cluster.send("batch" if len(sent) % 5 else "plain", [len(sent)], sleep=0.01)
                sent.append(len(sent))

    def replace(worker, **version):
        successor = cluster.worker(**version)
        with publishing:
            worker.kill("SIGTERM")
            assert worker.wait() == 0
        cluster.wait(len(sent) + 30)
        return successor

    first, second = cluster.worker(**old), cluster.worker(**old)
    cluster.worker(module="t.integration.apps.stock", conf={"worker_prefetch_multiplier": 1})
    publisher = threading.Thread(target=publish)
    publisher.start()
    try:
        upgraded = [replace(worker, **new) for worker in (first, second)]
        for worker in upgraded:
            cluster.wait(1, worker=worker.name())
        for worker in upgraded:
            replace(worker, **old)
    finally:
        is_over.set()
        publisher.join()
    wait_for(lambda: set(cluster.numbers()) == set(sent), "every request")
    assert cluster.numbers(worker="w3"), "the stock worker took part"
    cluster.assert_nothing_left()


@on("redis")
def test_a_stock_worker_runs_what_ours_hands_back(cluster):
    ours = cluster.worker(single={"acks_late": True, "reschedule_on_shutdown": True, "lease": 5})
    cluster.send("single", range(3), {"compression": "gzip"}, gate="gate")
    cluster.wait(1, "start")
    ours.holds(3)
    ours.kill("SIGTERM")
    assert ours.wait() == 0
    cluster.worker(module="t.integration.apps.stock")
    assert cluster.wait(3) == [0, 1, 2]
    cluster.assert_nothing_left()


@on("redis", "rabbitmq")
@pytest.mark.long
def test_an_upgrade_from_1_1_and_a_rollback_to_it_strand_nothing(cluster):
    """Each step meets held, parked and partitioned requests, and the other version's letters."""
    safe = {"acks_late": True, "lease": 5, "dead_letter_queue": "batch.dead"}
    keyed = {"acks_late": True, "flush_key": True, "max_batches_per_key": 1}
    env = baseline.released(baseline.V1_1)
    filling = {"flush_every": 100, "flush_interval": NEVER}

    old = cluster.worker(env=env, batch={**safe, "flush_interval": 0}, other={**keyed, **filling})
    cluster.send("batch", [0], do="outage")
    wait_for(lambda: cluster.dead() == 1)
    cluster.send("other", range(10, 20), key="a")
    old.holds(10)
    new = cluster.worker(
        batch={"flush_interval": 0, "park_after": 2}, other={**keyed, **filling, "partitions": 2}
    )
    stop(old)
    due = time.time() + 14
    cluster.send("batch", [1], do="outage")
    wait_for(lambda: cluster.dead() == 2)
    cluster.send("batch", [2], {"countdown": 14})
    await_parked(cluster, 1)
    new.holds(10)
    assert [letter.args for letter in letters.define(cluster).dead_letters()] == [[0], [1]]
    stop(new)
    partitions = [f"other.{number}" for number in range(2)]
    assert sum(map(cluster.broker.depth, partitions)) == 10

    for name in partitions:
        cluster.queues[name] = {"x-single-active-consumer": True}
    cluster.ledger.open_gate("outage")
    quick = {"flush_interval": 0.1}
    cluster.worker(env=env, batch={**safe, **quick}, other={**keyed, **quick})
    replay = "from t.harness.tasks import app; print(app.tasks['batch'].replay_dead_letters())"
    command = letters.command(cluster, batch=safe)
    command.update(args=[sys.executable, "-c", replay], cwd=cluster.folder)
    command["env"]["PYTHONPATH"] = f"{env['PYTHONPATH']}{os.pathsep}{ROOT}"
    assert subprocess.check_output(**command) == "2\n"
    assert cluster.wait(13) == [0, 1, 2, *range(10, 20)]
    assert [n for batch in cluster.batches(task="other") for n in batch] == list(range(10, 20))
    assert all(run["at"] >= due for run in cluster.ledger.read("start") if 2 in run["numbers"])
    cluster.assert_nothing_left()
