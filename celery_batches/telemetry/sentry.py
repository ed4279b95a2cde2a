"""A Sentry scope and span for a batch."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from ..request import Outcome, SimpleRequest, Status
from ..run.protocol import Batch, Observer
from ..run.record import may_retry, outcome_of


@contextlib.contextmanager
def batch_scope(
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

            def observer(error: Exception | None, outcomes: Sequence[Outcome]) -> None:
                # Sentry's Celery integration captures the exception itself.
                if error is not None:
                    span.status = "internal_error" if legacy else "error"

            yield observer


def _all_run_again(
    task: Any, batch: Batch, requests: Sequence[SimpleRequest], error: Exception
) -> bool:
    def runs_again(request: SimpleRequest) -> bool:
        outcome = outcome_of(error, task, request)
        if outcome.status is not Status.RETRIED:
            return batch.split
        return batch.split or may_retry(task, request, outcome)

    undecided = [request for request in requests if request._outcome is None]
    return bool(undecided) and all(map(runs_again, undecided))
