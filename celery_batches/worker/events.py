"""Celery's task events, for each request of a batch."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from typing import Any

from ..core.inflight import Delivery
from ..wire import Ending, Fate

logger = logging.getLogger(__name__)


def enabled(consumer: Any, task: Any) -> bool:
    """Heartbeats and gossip enable the dispatcher too, but only for the group "worker"."""
    dispatcher = consumer.event_dispatcher
    if not (dispatcher and dispatcher.enabled and task.send_events):
        return False
    return not dispatcher.groups or "task" in dispatcher.groups


def received(consumer: Any, delivery: Delivery) -> None:
    request = delivery.request
    field = (request.request_dict if request else delivery.message.headers).get
    _send(
        consumer,
        "task-received",
        uuid=delivery.id,
        name=field("shadow") or delivery.task,
        args=field("argsrepr", ""),
        kwargs=field("kwargsrepr", ""),
        root_id=field("root_id"),
        parent_id=field("parent_id"),
        retries=field("retries", 0),
        eta=request and request.eta and request.eta.isoformat(),
        expires=request and request.expires and request.expires.isoformat(),
    )


def started(consumer: Any, deliveries: Iterable[Delivery]) -> None:
    for delivery in deliveries:
        _send(consumer, "task-started", uuid=delivery.id)


def ended(consumer: Any, delivery: Delivery, ending: Ending, runtime: float) -> None:
    fate, value, traceback = ending
    if fate in (Fate.SUCCEEDED, Fate.ACKED, Fate.UNANSWERED):
        _send(consumer, "task-succeeded", uuid=delivery.id, result=value or "None", runtime=runtime)
    elif fate is Fate.RETRIED:
        _send(
            consumer,
            "task-retried",
            uuid=delivery.id,
            exception=value or "None",
            traceback=traceback,
        )
    elif fate in (Fate.FAILED, Fate.MARKED_FAILED) or (fate is Fate.REJECTED and traceback):
        _send(consumer, "task-failed", uuid=delivery.id, exception=value, traceback=traceback)


def rejected(consumer: Any, deliveries: Iterable[Delivery], requeue: bool) -> None:
    for delivery in deliveries:
        if delivery.claimed and delivery.request is None:  # a Request sends its own
            _send(consumer, "task-rejected", uuid=delivery.id, requeue=requeue)


def _send(consumer: Any, type: str, **fields: Any) -> None:
    try:
        consumer.event_dispatcher.send(type, **fields)
    except Exception as exc:  # monitoring must not keep a request from being settled
        logger.warning("Could not send %s for %s: %r", type, fields["uuid"], exc)
