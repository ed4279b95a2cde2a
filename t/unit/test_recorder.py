"""Outcomes that the main process records, for requests that did not finish their run."""

import signal

import pytest
from celery import Celery, signals

from celery_batches import Batches, SimpleRequest
from celery_batches.request import Outcome, Status
from celery_batches.run.record import Recorder
from t.harness.options import never_run


@pytest.mark.parametrize(
    ("status", "announced"),
    [(Status.EXPIRED, (False, None, True)), (Status.TERMINATED, (True, signal.SIGKILL, False))],
)
def test_a_revoked_request_is_stored_and_announced_as_celery_does(status, announced):
    app = Celery(broker="memory://", backend="cache+memory://", set_as_current=False)
    task = app.task(base=Batches, name="job", shared=False, lazy=False)(never_run)
    request = SimpleRequest(f"id-{status.value}", "job")
    request._outcome = Outcome(status)
    seen = []

    def note(request, terminated, signum, expired, **_):
        seen.append((request.id, terminated, signum, expired))

    signals.task_revoked.connect(note, sender=task)
    recorder = Recorder(task, [request])
    with recorder.watch:
        assert recorder.record([request]) == {request: Outcome(status)}
    result = app.AsyncResult(request.id)
    assert (result.state, result.result.args) == ("REVOKED", (status.value,))
    assert seen == [(request.id, *announced)]
