"""Celery's task events, for each request of a batch."""

import logging
import signal
from collections.abc import Iterable, Iterator
from typing import Any

from ..compat.consumer import send_events
from ..compat.types import Consumer, Task
from ..core.registry import Delivery
from ..message import time_in
from ..request import Outcome, Status

logger = logging.getLogger(__name__)

_Event = tuple[str, dict[str, Any]]


def are_on(consumer: Consumer) -> bool:
    """Heartbeats and gossip enable the dispatcher too, but only for the group "worker"."""
    dispatcher = consumer.event_dispatcher
    if not (dispatcher and dispatcher.enabled):
        return False
    return not dispatcher.groups or "task" in dispatcher.groups


def enabled(consumer: Consumer, task: Task) -> bool:
    return bool(task.send_events) and are_on(consumer)


def received(consumer: Consumer, delivery: Delivery, headers: dict[str, Any]) -> None:
    eta = expires = None
    if headers.get("eta") or headers.get("expires"):
        zone = consumer.app.conf.timezone
        eta = time_in(headers, "eta", zone)
        expires = time_in(headers, "expires", zone)
    fields = {
        "uuid": delivery.id,
        "name": headers.get("shadow") or delivery.task,
        "args": headers.get("argsrepr", ""),
        "kwargs": headers.get("kwargsrepr", ""),
        "root_id": headers.get("root_id"),
        "parent_id": headers.get("parent_id"),
        "retries": headers.get("retries", 0),
        "eta": eta and eta.isoformat(),
        "expires": expires and expires.isoformat(),
    }
    _send(consumer, [("task-received", fields)])


def started(consumer: Consumer, deliveries: Iterable[Delivery], batch_id: str) -> None:
    _send(
        consumer,
        (("task-started", {"uuid": delivery.id, "batch_id": batch_id}) for delivery in deliveries),
    )


def ended(
    consumer: Consumer,
    pairs: Iterable[tuple[Delivery, Outcome]],
    runtime: float,
    batch_id: str | None,
) -> None:
    def each() -> Iterator[_Event]:
        for delivery, (status, value, traceback, _, _) in pairs:
            fields: dict[str, Any] = {"uuid": delivery.id, "batch_id": batch_id}
            if status in (Status.ACKED, Status.SUCCEEDED, Status.UNANSWERED):
                fields["result"] = value or "None"
                fields["runtime"] = runtime
                yield "task-succeeded", fields
                continue
            if status in (Status.EXPIRED, Status.TERMINATED):
                expired = status is Status.EXPIRED
                signum = None if expired else int(signal.SIGKILL)
                fields.update(terminated=not expired, signum=signum, expired=expired)
                yield "task-revoked", fields
                continue
            fields["exception"] = value or "None"
            fields["traceback"] = traceback
            if status is Status.RETRIED:
                yield "task-retried", fields
            elif status in (Status.FAILED, Status.MARKED_FAILED) or (
                status is Status.REJECTED and traceback
            ):
                yield "task-failed", fields

    _send(consumer, each())


def rejected(consumer: Consumer, deliveries: Iterable[Delivery], requeue: bool) -> None:
    _send(consumer, (("task-rejected", {"uuid": d.id, "requeue": requeue}) for d in deliveries))


def _send(consumer: Consumer, events: Iterable[_Event]) -> None:
    try:
        send_events(consumer.event_dispatcher, events)
    except Exception as exc:  # monitoring must not keep a request from being settled
        logger.warning("Could not send task events: %r", exc)
