"""The workers' app. Every run goes in the ledger, and so does every ack once it has been sent."""

import logging
import os
import signal
import threading
import time

from celery import Task
from celery.signals import task_postrun

import celery_batches
from t.harness.settings import from_environment

from . import workload

app, ledger, options = from_environment()
BASELINE = not hasattr(celery_batches, "LeaseMixin")

# These write a line for each request.
for name in ("celery.worker.strategy", "celery.app.trace"):
    logging.getLogger(name).setLevel(logging.WARNING)

if BASELINE:
    Resilient = Task
else:
    from celery_batches.brokers import Connector

    class Resilient(celery_batches.RescheduleMixin, celery_batches.LeaseMixin, Task):
        pass

    def connect_and_note_acks(connector, connect=Connector.connect):
        broker, copied = connect(connector), set()

        def publish(deliveries, stock=broker.publish):
            copied.update(delivery.serial for delivery in deliveries)
            ledger.write("copy", numbers=[workload.number_of(d.id) for d in deliveries])
            stock(deliveries)

        def settle(action, deliveries, stock=broker.settle):
            # An ack after a copy is a requeue.
            done = (d for d in deliveries if d.started and d.serial not in copied)
            numbers = [workload.number_of(delivery.id) for delivery in done]
            replaced = [workload.number_of(d.id) for d in deliveries if d.serial in copied]
            stock(action, deliveries)
            if action == "ack":
                ledger.write("ack", numbers=numbers, replaced=replaced)

        broker.settle, broker.publish = settle, publish
        return broker

    Connector.connect = connect_and_note_acks


def work(numbers, seconds, **notes):
    ledger.write("start", thread=threading.get_ident(), numbers=numbers, seconds=seconds, **notes)
    time.sleep(seconds)


@task_postrun.connect
def note_end(**_):
    """A run lasts until its results are stored, which may be long after its body."""
    ledger.write("end", thread=threading.get_ident())


def finish(task, requests):
    for request in requests:
        number = request.args[0]
        if BASELINE and workload.fails(number):
            task.backend.mark_as_failure(request.id, ValueError(number), request=request)
        elif BASELINE:
            task.backend.mark_as_done(request.id, workload.result_of(number), request=request)
        elif workload.fails(number):
            request.fail(ValueError(number))
        else:
            request.succeed(workload.result_of(number))


@app.task(name="batch", base=celery_batches.Batches, bind=True, **options["batch"])
def batch(self, requests):
    numbers = [request.args[0] for request in requests]
    work(numbers, requests[0].args[1])
    if not BASELINE and any(map(workload.is_fatal, numbers)):  # 0.11 would never get past it
        ledger.write("fatal")
        os.kill(os.getpid(), signal.SIGKILL)
    finish(self, requests)


def key_of(request):
    return request.args[0] % workload.KEYS


@app.task(
    name="keyed",
    base=celery_batches.Batches,
    bind=True,
    flush_key=key_of,
    coalesce=lambda request: workload.document(request.args[0]),
    **options["keyed"],
)
def keyed(self, requests):
    notes = {}
    if not BASELINE:
        # A request has the place of the oldest that it replaced.
        oldest = [(*request._replaced, request)[0] for request in requests]
        in_order = sorted(r.args[0] for r in oldest if not (r.redelivered or r.eta))
        notes = {"key": key_of(requests[0]), "in_order": in_order}
    work([request.args[0] for request in requests], requests[0].args[1], **notes)
    finish(self, requests)


@app.task(name="single", base=Resilient, **options["single"])
def single(number, seconds, padding):
    work([number], seconds)
    return workload.result_of(number)
