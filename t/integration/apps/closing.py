"""Have RabbitMQ close the connection or the channel just before a chosen step of a tick.

The error is caught and dropped, as Celery's own ack and remote control do with theirs.
"""

import contextlib

from amqp import spec
from celery.worker.control import control_command

from celery_batches.brokers.amqp import AmqpBroker
from celery_batches.brokers.amqp.reader import Reader
from celery_batches.brokers.amqp.windows import Windows
from celery_batches.options import Settings
from celery_batches.worker.dispatch import Dispatcher
from celery_batches.worker.leases import Leases
from celery_batches.worker.loop import Loop
from celery_batches.worker.receive import Receiver
from celery_batches.worker.settle import Settler
from t.harness.tasks import app, ledger

__all__ = ["app"]

STEPS = {
    "posted": (Loop, "run_posted"),
    "settle": (Settler, "send"),
    "arrivals": (Receiver, "sort_out_arrivals"),
    "fetch": (AmqpBroker, "fetch"),
    "read": (Reader, "dispatch"),
    "windows": (Windows, "fit"),
    "timeout": (Leases, "outrun_consumer_timeout"),
    "dispatch": (Dispatcher, "dispatch"),
}
armed = {}


def close(consumer, what):
    channel = consumer.task_consumer.channel
    connection = channel.connection
    with contextlib.suppress(Exception):
        if what == "channel":
            channel.queue_declare("there is no such queue", passive=True)
        else:  # on a channel that was never opened
            connection.frame_writer(1, 999, spec.Tx.Select, b"", None)
            while True:
                connection.drain_events(timeout=30)


def intercept(name, owner, method):
    stock = getattr(owner, method)

    def step(*args, **kwargs):
        if name in armed and len(armed[name][0].batches_step.runtime.registry):
            ledger.write("closed", step=name)
            close(*armed.pop(name))
        return stock(*args, **kwargs)

    setattr(owner, method, step)


for name, place in STEPS.items():
    intercept(name, *place)


@control_command()
def list_steps(state):
    is_buffered = Settings.of(app).fast_path
    return [step for step in STEPS if is_buffered or step != "read"]


@control_command()
def close_before(state, step, what):
    armed[step] = state.consumer, what
    return {"ok": step}
