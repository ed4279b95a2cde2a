"""The harness's tasks, with failure hooks that note each call and then raise."""

from celery import signals

from celery_batches import Batches
from celery_batches.signals import request_failed
from t.harness.tasks import app, ledger


def note(self, request, exc):
    ledger.write("hook", numbers=request.args[:1], error=type(exc).__name__)
    raise RuntimeError("a broken hook")


@request_failed.connect
def note_signal(request, exc, **_):
    ledger.write("signal", numbers=request.args[:1])
    raise RuntimeError("a broken receiver")


Batches.on_request_failure = note
signals.task_failure.connect(lambda **_: ledger.write("task_failure"), weak=False)


@app.task(name="counting", base=Batches, bind=True, flush_every=2)
def counting(self, requests):
    ledger.write("retries", numbers=[self.request.retries])
