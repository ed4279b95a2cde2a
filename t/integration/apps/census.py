"""A worker whose garbage collector is off, and that tells what it keeps and what is patched."""

import gc

from celery.worker.control import inspect_command

from celery_batches.compat import hooks
from celery_batches.core.registry import Delivery
from celery_batches.message import RawMessage
from celery_batches.run.protocol import Batch
from t.harness.tasks import app, options

if "no tasks" in options:
    for name in ("batch", "other", "single"):
        app.tasks.unregister(name)

gc.disable()


@inspect_command()
def kept(state):
    return {
        kind.__name__: sum(type(each) is kind for each in gc.get_objects())
        for kind in (Delivery, RawMessage, Batch)
    }


@inspect_command()
def patched(state):
    consumer = state.consumer
    channel = consumer.task_consumer.channel
    owners = [consumer, consumer.connection, consumer.task_consumer, consumer.qos, consumer.app]
    owners += [consumer.pool, consumer.hub, consumer.timer, channel, getattr(channel, "qos", app)]

    def is_ours(value):
        function = getattr(value, "func", value)
        return str(getattr(function, "__module__", "")).startswith("celery_batches")

    names = {hook.name for hook in hooks.ALL}
    return sorted(
        {n for owner in owners for n, v in vars(owner).items() if n in names and is_ours(v)}
    )
