"""A worker that also consumes a ``no_ack`` queue and a broadcast."""

from kombu import Queue
from kombu.common import Broadcast

from t.harness.tasks import app

__all__ = ["app"]

app.conf.task_queues = [
    *app.conf.task_queues,
    Queue("unacked_tasks", no_ack=True),
    Broadcast("everyone"),
]
