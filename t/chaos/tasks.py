"""The workers' app. A request's result is twice its number, and every run goes in the ledger."""

import logging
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


def work(task, numbers, seconds):
    ledger.write("start", id=task.request.id, numbers=numbers, seconds=seconds)
    time.sleep(seconds)


@task_postrun.connect
def note_end(task_id, **_):
    """A run lasts until its results are stored, which may be long after its body."""
    ledger.write("end", id=task_id)


@app.task(name="batch", base=celery_batches.Batches, bind=True, **options["batch"])
def batch(self, requests):
    work(self, [r.args[0] for r in requests], max(r.args[1] for r in requests))
    for request in requests:
        if BASELINE:
            self.backend.mark_as_done(request.id, request.args[0] * 2, request=request)
        else:
            request.succeed(request.args[0] * 2)


@app.task(name="single", base=Resilient, bind=True, **options["single"])
def single(self, number, seconds):
    work(self, [number], seconds)
    return number * 2
