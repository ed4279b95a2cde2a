"""An OpenTelemetry span for each batch, linked to each producer's."""

import contextlib
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..compat.types import Task
from ..request import Outcome, SimpleRequest, Status
from ..run.errors import Errors
from ..run.protocol import Batch, Observer


def has_opentelemetry() -> bool:
    return "opentelemetry.trace" in sys.modules or "opentelemetry.metrics" in sys.modules


@contextlib.contextmanager
def batch_span(
    task: Task, batch: Batch, requests: Sequence[SimpleRequest], began: float
) -> Iterator[Observer]:
    from opentelemetry import trace

    # Many libraries import the API. Reading each request's context is wasted without an SDK.
    unset = (trace.ProxyTracerProvider, trace.NoOpTracerProvider)
    links = [] if isinstance(trace.get_tracer_provider(), unset) else list(_links(requests))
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

    # A run that died is reported afterwards, so its span is dated back.
    start = time.time_ns() - int((time.monotonic() - began) * 1e9)
    with trace.get_tracer("celery_batches").start_as_current_span(
        name, kind=trace.SpanKind.CONSUMER, attributes=attributes, links=links, start_time=start
    ) as span:

        def observer(error: Exception | None, outcomes: Mapping[SimpleRequest, Outcome]) -> None:
            failed = sum(outcome.status is Status.FAILED for outcome in outcomes.values())
            span.set_attribute("celery_batches.failed_count", failed)
            if error is not None:
                shown = Errors()[error]
                short = shown.stored if shown.is_cut else error
                span.record_exception(short, {"exception.stacktrace": shown.traceback})
                span.set_attribute("error.type", type(error).__qualname__)
                span.set_status(trace.StatusCode.ERROR, str(short))

        yield observer


def _links(requests: Sequence[SimpleRequest]) -> Iterator[Any]:
    from opentelemetry import propagate, trace

    for request in requests:
        carrier = {key: value for key, value in request.headers.items() if isinstance(value, str)}
        producer = trace.get_current_span(propagate.extract(carrier)).get_span_context()
        if producer.is_valid:
            yield trace.Link(producer, {"messaging.message.id": request.id})
