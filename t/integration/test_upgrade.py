"""0.11, stock and our workers share a queue through a rolling upgrade and a rollback."""

import threading

import pytest

from t.harness import baseline
from t.harness.marks import on
from t.harness.process import wait_for


@on("redis", "rabbitmq")
@pytest.mark.long
def test_an_upgrade_and_a_rollback_lose_nothing(cluster):
    # A stock worker that stops can drop what its last BRPOP takes, so the publisher rests then.
    cluster.configure(worker_prefetch_multiplier=20)
    batch = {"flush_every": 10, "flush_interval": 0.2, "acks_late": True}
    old = {"env": baseline.environment(), "batch": batch}
    new = {"batch": {**batch, "lease": 5, "reschedule_on_shutdown": True}}
    sent, stop, publishing = [], threading.Event(), threading.Lock()

    def publish():
        while not stop.wait(0.02):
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
        stop.set()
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
