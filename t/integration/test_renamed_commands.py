"""A Redis whose operator has renamed a command is treated as one that forbids it."""

import pytest

from t.harness.brokers import Redis
from t.harness.cluster import Cluster
from t.harness.marks import CELERY


@pytest.mark.parametrize("program", ["redis-server", "valkey-server"])
def test_the_worker_does_without_its_scripts(tmp_path, program):
    gone = "TIME" if CELERY < (5, 7) else "PERSIST"  # kombu 5.7 needs TIME itself
    server = Redis(tmp_path, program, durable=False, arguments=["--rename-command", gone, ""])
    cluster = Cluster(server, tmp_path)
    try:
        server.start()
        cluster.send("batch", range(4))
        worker = cluster.worker(batch={"flush_every": 4, "acks_late": True, "lease": 5})
        assert cluster.wait(4) == list(range(4))
        assert worker.logs().count("lacks the use of our Lua scripts") == 1
        cluster.assert_nothing_left()
    finally:
        cluster.close()
        server.teardown()
