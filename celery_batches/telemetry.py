"""Spans and metrics for OpenTelemetry, and a scope and span for Sentry.

Neither library is imported here. Each is used only if the application has imported it.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from celery.exceptions import Ignore, Reject, Retry

from .request import SimpleRequest
from .wire import Batch, Ending, Fate

Observer = Callable[[Exception | None, Sequence[Ending]], None]

_INSTRUMENTS = {
    "size": ("histogram", "{message}", "Requests in a batch"),
    "wait": ("histogram", "s", "How long a batch's oldest request was ready"),
    "duration": ("histogram", "s", "How long a batch ran"),
    "flushes": ("counter", "{batch}", "Batches, by why they were flushed"),
    "hand_backs": ("counter", "{message}", "Messages returned to their queue"),
    "lost_leases": ("counter", "{message}", "Messages whose lease ran out"),
}


def _opentelemetry() -> bool:
    return "opentelemetry.trace" in sys.modules or "opentelemetry.metrics" in sys.modules


@functools.cache
def _instrument(name: str) -> Callable[[float, dict[str, str]], None]:
    from opentelemetry import metrics

    kind, unit, description = _INSTRUMENTS[name]
    create = getattr(metrics.get_meter("celery_batches"), f"create_{kind}")
    made = create(f"celery_batches.{name}", unit=unit, description=description)
    record: Callable[[float, dict[str, str]], None] = made.add if kind == "counter" else made.record
    return record


def measure(name: str, value: float, task: str, reason: str | None = None) -> None:
    if _opentelemetry():
        why = {"celery_batches.flush_reason": reason} if reason else {}
        _instrument(name)(value, {"celery.task_name": task, **why})


@contextlib.contextmanager
def observe(task: Any, batch: Batch, requests: Sequence[SimpleRequest]) -> Iterator[Observer]:
    """Surround a batch's run. The caller tells the observer how it went."""
    with contextlib.ExitStack() as stack:
        observers = []
        sentry = sys.modules.get("sentry_sdk")
        if sentry and hasattr(sentry, "isolation_scope") and sentry.is_initialized():
            observers.append(stack.enter_context(_sentry_span(sentry, task, batch, len(requests))))
        if _opentelemetry():
            observers.append(stack.enter_context(_span(task, batch, requests)))

        def tell(error: Exception | None, endings: Sequence[Ending]) -> None:
            for observer in observers:
                observer(None if isinstance(error, (Ignore, Reject, Retry)) else error, endings)

        yield tell


@contextlib.contextmanager
def _span(task: Any, batch: Batch, requests: Sequence[SimpleRequest]) -> Iterator[Observer]:
    from opentelemetry import propagate, trace

    links = []
    for request in requests:
        carrier = {key: value for key, value in request.headers.items() if isinstance(value, str)}
        producer = trace.get_current_span(propagate.extract(carrier)).get_span_context()
        if producer.is_valid:
            links.append(trace.Link(producer, {"messaging.message.id": request.id}))
    attributes = {
        "messaging.system": "celery",
        "messaging.operation.name": "process",
        "messaging.operation.type": "process",
        "messaging.batch.message_count": len(requests),
        "celery.task_name": task.name,
        "celery_batches.batch_id": batch.id,
        "celery_batches.flush_reason": batch.reason,
    }
    name = "process"
    queues = {request.delivery_info.get("routing_key") for request in requests}
    if len(queues) == 1 and (queue := queues.pop()):
        attributes["messaging.destination.name"] = queue
        name = f"process {queue}"

    began = time.monotonic()
    with trace.get_tracer("celery_batches").start_as_current_span(
        name, kind=trace.SpanKind.CONSUMER, attributes=attributes, links=links
    ) as span:

        def observer(error: Exception | None, endings: Sequence[Ending]) -> None:
            failed = sum(ending.fate is Fate.FAILED for ending in endings)
            span.set_attribute("celery_batches.failed_count", failed)
            if error is not None:
                span.record_exception(error)
                span.set_attribute("error.type", type(error).__qualname__)
                span.set_status(trace.StatusCode.ERROR, str(error))

        try:
            yield observer
        finally:
            measure("size", len(requests), task.name)
            measure("wait", batch.wait, task.name)
            measure("duration", time.monotonic() - began, task.name)
            measure("flushes", 1, task.name, batch.reason)


@contextlib.contextmanager
def _sentry_span(sentry: Any, task: Any, batch: Batch, size: int) -> Iterator[Observer]:
    with sentry.isolation_scope() as scope:
        scope.clear_breadcrumbs()
        scope.set_new_propagation_context()
        scope.set_tag("celery_task_id", batch.id)
        scope.set_context("celery-batch", {"task": task.name, "id": batch.id, "size": size})
        legacy = hasattr(sentry, "start_transaction")  # sentry-sdk 2
        if legacy:
            started = sentry.start_transaction(op="queue.process", name=task.name, source="task")
        else:
            attributes = {"sentry.op": "queue.process", "messaging.batch.message_count": size}
            started = sentry.start_span(name=task.name, attributes=attributes, parent_span=None)
        with started as span:

            def observer(error: Exception | None, endings: Sequence[Ending]) -> None:
                # Sentry's Celery integration captures the exception itself.
                if error is not None:
                    span.status = "internal_error" if legacy else "error"

            yield observer
