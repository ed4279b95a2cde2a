"""Spans and metrics for OpenTelemetry, and a scope, span and events for Sentry.

Neither library is imported here. Each is used only if the application has imported it.
"""

import contextlib
import sys
import time
from collections.abc import Iterator, Mapping, Sequence

from celery.exceptions import Ignore, Reject, Retry

from ..compat.types import Task
from ..exceptions import PauseKey
from ..request import Outcome, SimpleRequest, Status
from ..run.protocol import Batch, Observer
from .otel import batch_span, has_opentelemetry
from .sentry import batch_scope


@contextlib.contextmanager
def observe(
    task: Task,
    batch: Batch,
    requests: Sequence[SimpleRequest],
    began: float | None = None,
    span: bool = True,
) -> Iterator[Observer]:
    """Surround a batch's run. The caller tells the observer how it went."""
    with contextlib.ExitStack() as stack:
        observers = []
        sentry = sys.modules.get("sentry_sdk")
        if sentry and hasattr(sentry, "isolation_scope") and sentry.is_initialized():
            observers.append(stack.enter_context(batch_scope(sentry, task, batch, requests, span)))
        if span and has_opentelemetry():
            observers.append(
                stack.enter_context(batch_span(task, batch, requests, began or time.monotonic()))
            )

        def tell(error: Exception | None, outcomes: Mapping[SimpleRequest, Outcome]) -> None:
            if observers and isinstance(error, Retry):  # it is an error once retries run out
                error = next(
                    (o.value for o in outcomes.values() if o.status is Status.FAILED), None
                )
            for observer in observers:
                observer(None if isinstance(error, (Ignore, Reject, PauseKey)) else error, outcomes)

        yield tell
