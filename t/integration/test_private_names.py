"""Each supported Celery has the private names that we use, and any other is refused."""

import pytest

pytestmark = pytest.mark.core

APP = "t.integration.apps.private_names"
#: A worker that starts has shown that it has those that ``compat`` wraps or requires. These are
#: the rest.
NAMES = [
    "consumer.app._local",
    "consumer.app.pool._dirty",
    "consumer.event_dispatcher._group_buffer",
    "consumer.pool._pool._cache",
    "consumer.pool._pool._on_ready_counters",
    "consumer.pool._pool.outbound_buffer",
    "process._is_alive",
    "process._sentinel_poll",
    "process.inqW_fd",
]


def test_this_celery_has_every_private_name(cluster):
    worker = cluster.worker(module=APP)
    reply = worker.ask("lacking", names=[*NAMES, "consumer._nonsense"])
    assert reply == {"lacking": ["consumer._nonsense"]}


@pytest.mark.parametrize(
    "name", ["celery.worker.request:Request._payload", "celery.worker.consumer:Events._close"]
)
def test_a_missing_private_name_stops_the_worker_before_it_takes_a_message(cluster, name):
    cluster.send("batch", [0])
    worker = cluster.worker(module=APP, env={"T_REMOVED": name}, wait=False)
    worker.wait()
    assert "celery-batches cannot work with Celery" in worker.logs()
    assert f"has no attribute '{name.rpartition('.')[2]}'" in worker.logs()
    assert cluster.broker.depth(cluster.queue) == 1
