"""Spans and metrics for OpenTelemetry, and a scope and span for Sentry.

Neither library is imported here. Each is used only if the application has imported it.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from celery.exceptions import Ignore, Reject, Retry

from .outcomes import may_retry, outcome_of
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

# OpenTelemetry's default buckets suit milliseconds. These are its messaging conventions', and on.
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 30, 60, 300)


def _opentelemetry() -> bool:
    return "opentelemetry.trace" in sys.modules or "opentelemetry.metrics" in sys.modules


@functools.cache
def _instrument(name: str) -> Callable[[float, dict[str, str]], None]:
    from opentelemetry import metrics

    kind, unit, description = _INSTRUMENTS[name]
    create = getattr(metrics.get_meter("celery_batches"), f"create_{kind}")
    options: dict[str, Any] = {"unit": unit, "description": description}
    advice = "explicit_bucket_boundaries_advisory"  # from opentelemetry-api 1.30
    if unit == "s" and advice in inspect.signature(create).parameters:
        options[advice] = _SECONDS
    made = create(f"celery_batches.{name}", **options)
    record: Callable[[float, dict[str, str]], None] = made.add if kind == "counter" else made.record
    return record


def measure(name: str, value: float, task: str, reason: str | None = None) -> None:
    if _opentelemetry():
        why = {"celery_batches.flush_reason": reason} if reason else {}
        _instrument(name)(value, {"celery.task_name": task, **why})


@contextlib.contextmanager
def observe(
    task: Any, batch: Batch, requests: Sequence[SimpleRequest], began: float | None = None
) -> Iterator[Observer]:
    """Surround a batch's run. The caller tells the observer how it went."""
    with contextlib.ExitStack() as stack:
        observers = []
        sentry = sys.modules.get("sentry_sdk")
        if sentry and hasattr(sentry, "isolation_scope") and sentry.is_initialized():
            observers.append(stack.enter_context(_sentry_span(sentry, task, batch, requests)))
        if _opentelemetry():
            observers.append(
                stack.enter_context(_span(task, batch, requests, began or time.monotonic()))
            )

        def tell(error: Exception | None, endings: Sequence[Ending]) -> None:
            if observers and isinstance(error, Retry):  # it is an error once retries run out
                error = next((e.value for e in endings if e.fate is Fate.FAILED), None)
            for observer in observers:
                observer(None if isinstance(error, (Ignore, Reject)) else error, endings)

        yield tell


@contextlib.contextmanager
def _span(
    task: Any, batch: Batch, requests: Sequence[SimpleRequest], began: float
) -> Iterator[Observer]:
    from opentelemetry import propagate, trace

    links = []
    # Many libraries import the API. Reading each request's context is wasted without an SDK.
    unset = (trace.ProxyTracerProvider, trace.NoOpTracerProvider)
    for request in () if isinstance(trace.get_tracer_provider(), unset) else requests:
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

    start = time.time_ns() - int((time.monotonic() - began) * 1e9)
    with trace.get_tracer("celery_batches").start_as_current_span(
        name, kind=trace.SpanKind.CONSUMER, attributes=attributes, links=links, start_time=start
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
def _sentry_span(
    sentry: Any, task: Any, batch: Batch, requests: Sequence[SimpleRequest]
) -> Iterator[Observer]:
    def unless_run_again(event: Any, exc_info: Any) -> Any:
        """Sentry sees the body raise, before that is turned into retries or a split."""
        values = event.get("exception", {}).get("values", ())
        from_body = any((value.get("mechanism") or {}).get("type") == "celery" for value in values)
        return None if from_body and _all_run_again(task, batch, requests, exc_info[1]) else event

    size = len(requests)
    with sentry.isolation_scope() as scope:
        scope.add_error_processor(unless_run_again)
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


def _all_run_again(
    task: Any, batch: Batch, requests: Sequence[SimpleRequest], error: Exception
) -> bool:
    def runs_again(request: SimpleRequest) -> bool:
        outcome = outcome_of(error, task, request)
        if outcome.kind != "retry":
            return batch.split
        return may_retry(task, request, outcome)

    undecided = [request for request in requests if request._outcome is None]
    return bool(undecided) and all(map(runs_again, undecided))
