"""OpenTelemetry: the metrics, and a span for each batch, linked to each producer's."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ..request import Outcome, SimpleRequest, Status
from ..run.protocol import Batch, Observer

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


def has_opentelemetry() -> bool:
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
    if has_opentelemetry():
        why = {"celery_batches.flush_reason": reason} if reason else {}
        _instrument(name)(value, {"celery.task_name": task, **why})


@contextlib.contextmanager
def batch_span(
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

        def observer(error: Exception | None, outcomes: Sequence[Outcome]) -> None:
            failed = sum(outcome.status is Status.FAILED for outcome in outcomes)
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
