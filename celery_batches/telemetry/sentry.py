"""Sentry: a scope and span for a batch, an event for each final failure, and Crons check-ins."""

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from ..compat.types import Task
from ..core.policy import PASSES
from ..request import Outcome, SimpleRequest, Status, failures_in
from ..run.protocol import Batch, Observer

#: The most events for one batch, and the most ids in one event.
_MOST_EVENTS = 100
_MOST_IDS = 100
_RUN_AGAIN = {
    Status.SUSPECTED,
    Status.RETRIED,
    Status.REQUEUED,
    Status.UNRECORDED,
    Status.WITHDRAWN,
}


@contextlib.contextmanager
def batch_scope(
    sentry: Any, task: Task, batch: Batch, requests: Sequence[SimpleRequest], span: bool
) -> Iterator[Observer]:
    size = len(requests)
    with sentry.isolation_scope() as scope:
        scope.add_event_processor(_unless_reported_here)
        scope.clear_breadcrumbs()
        scope.set_new_propagation_context()
        scope.set_tag("celery_task_id", batch.id)
        scope.set_context("celery-batch", {"task": task.name, "id": batch.id, "size": size})
        started, failed = _span(sentry, task, size) if span else (contextlib.nullcontext(), "")
        with started as current:

            def observer(
                error: Exception | None, outcomes: Mapping[SimpleRequest, Outcome]
            ) -> None:
                if error is not None and current:
                    current.status = failed
                if batch.final:
                    _report(sentry, task, error, outcomes)
                    _check_in(sentry, outcomes)

            yield observer


def _span(sentry: Any, task: Task, size: int) -> tuple[Any, str]:
    """Return the span, and its word for an error. sentry-sdk 2 has two kinds."""
    start = sentry.start_span
    if hasattr(sentry, "start_transaction"):
        options = sentry.get_client().options
        lifecycle = options.get("trace_lifecycle") or options["_experiments"].get("trace_lifecycle")
        if lifecycle != "stream":
            legacy = sentry.start_transaction(op="queue.process", name=task.name, source="task")
            return legacy, "internal_error"
        start = sentry.traces.start_span
    attributes = {"sentry.op": "queue.process", "messaging.batch.message_count": size}
    return start(name=task.name, attributes=attributes, parent_span=None), "error"


def _unless_reported_here(event: Any, hint: Any) -> Any:
    """Sentry sees the body raise before it is known which requests fail, and sees our log."""
    kinds = [
        (v.get("mechanism") or {}).get("type") for v in event.get("exception", {}).get("values", ())
    ]
    logged = event.get("logger") == "celery_batches.run.failures"
    ours = logged and " failed" in event.get("logentry", {}).get("message", "")
    return None if ours or "celery" in kinds else event


def _report(
    sentry: Any, task: Task, error: Exception | None, outcomes: Mapping[SimpleRequest, Outcome]
) -> None:
    """The body's own exception is one event, however many requests it has failed."""
    failures = failures_in(outcomes)
    shared = [request.id for request, exc in failures.items() if exc is error]
    events = [([request.id], exc) for request, exc in failures.items() if exc is not error]
    if error and (shared or not any(o.status in _RUN_AGAIN for o in outcomes.values())):
        events.insert(0, (shared, error))
    wanted = [(ids, exc) for ids, exc in events if not isinstance(exc, tuple(task.throws))]
    for ids, exc in wanted[:_MOST_EVENTS]:
        info = type(exc), exc, exc.__traceback__
        mechanism = {"type": "batch", "handled": False}
        event, _ = sentry.utils.event_from_exception(info, mechanism=mechanism)
        with sentry.new_scope() as scope:
            if ids:
                scope.set_tag("celery_task_id", ids[0])
                scope.set_context("celery-requests", {"count": len(ids), "ids": ids[:_MOST_IDS]})
            # Sentry drops an exception that it has seen, so it gets the real one after that check.
            scope.add_event_processor(partial(_with_exception, info))
            sentry.capture_event(event, hint={"exc_info": (type(exc), Exception(), None)})


def _with_exception(info: Any, event: Any, hint: Any) -> Any:
    hint["exc_info"] = info
    return event


def _check_in(sentry: Any, outcomes: Mapping[SimpleRequest, Outcome]) -> None:
    """Celery beat opens a check-in for each request, and Sentry looks for it on the batch."""
    for request, outcome in outcomes.items():
        fields = request.request_dict  # ``request.headers`` is too slow to build for each
        nested = fields.get("headers") or ()
        if "sentry-monitor-slug" not in fields and "sentry-monitor-slug" not in nested:
            continue
        headers = request.headers
        status = outcome.status
        if status in _RUN_AGAIN - {Status.RETRIED}:
            continue
        began = headers.get("sentry-monitor-start-timestamp-s")
        sentry.crons.capture_checkin(
            monitor_slug=headers["sentry-monitor-slug"],
            monitor_config=headers.get("sentry-monitor-config", {}),
            check_in_id=headers.get("sentry-monitor-check-in-id"),
            duration=time.time() - float(began) if began else None,
            status="ok" if status in PASSES else "error",
        )
