"""Spread keys over several queues, so that each key's requests reach one worker, in order.

Run one worker for each queue::

    export BROKER_URL=redis://localhost:6379/0
    celery -A examples.partitions worker -Q webhooks.0 -n zero@%h
    celery -A examples.partitions worker -Q webhooks.1 -n one@%h
"""

import os
import zlib

from celery import Celery

from celery_batches import Batches

PARTITIONS = 2  # let the queues drain before you change this


def route(name, args, kwargs, options, task=None, **_):
    if name == "deliver":  # not hash(), which differs from process to process
        return {"queue": f"webhooks.{zlib.crc32(kwargs['tenant'].encode()) % PARTITIONS}"}


app = Celery(broker=os.environ["BROKER_URL"], task_routes=[route])


@app.task(
    name="deliver",
    base=Batches,
    flush_interval=0.5,
    flush_key=lambda request: request.kwargs["tenant"],
    max_batches_per_key=1,
)
def deliver(requests):
    print(f"to {requests[0].kwargs['tenant']}: {[r.kwargs['event'] for r in requests]}")
