"""The workers' app. A request's result is twice its number, and every run goes in the ledger."""

import logging
import threading
import time

from celery import Task
from celery.signals import task_postrun

import celery_batches
from t.harness.settings import from_environment

app, ledger, options = from_environment()
BASELINE = not hasattr(celery_batches, "LeaseMixin")

# These write a line for each request.
for name in ("celery.worker.strategy", "celery.app.trace"):
    logging.getLogger(name).setLevel(logging.WARNING)

if BASELINE:
    Resilient = Task
else:

    class Resilient(celery_batches.RescheduleMixin, celery_batches.LeaseMixin, Task):
        pass


def work(numbers, seconds):
    ledger.write("start", thread=threading.get_ident(), numbers=numbers, seconds=seconds)
    time.sleep(seconds)


@task_postrun.connect
def note_end(**_):
    """A run lasts until its results are stored, which may be long after its body."""
    ledger.write("end", thread=threading.get_ident())


@app.task(name="batch", base=celery_batches.Batches, bind=True, **options["batch"])
def batch(self, requests):
    work([r.args[0] for r in requests], max(r.args[1] for r in requests))
    for request in requests:
        if BASELINE:
            self.backend.mark_as_done(request.id, request.args[0] * 2, request=request)
        else:
            request.succeed(request.args[0] * 2)


@app.task(name="single", base=Resilient, **options["single"])
def single(number, seconds):
    work([number], seconds)
    return number * 2
