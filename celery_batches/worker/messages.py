"""The views of a delivery that are built on demand, and the turning away of a malformed one."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from numbers import Real
from typing import TYPE_CHECKING, Any

from celery import signals
from celery.exceptions import InvalidTaskError
from celery.utils.log import get_logger
from celery.worker.request import Request
from celery.worker.strategy import hybrid_to_proto2, proto1_to_proto2

from .. import wire
from ..core.inflight import Delivery, Verdict
from ..request import SimpleRequest

if TYPE_CHECKING:
    from .runtime import Runtime

logger = get_logger(__name__)


def request_of(runtime: Runtime, delivery: Delivery) -> Any:
    """Return the delivery's Celery ``Request``. Raises if the message is malformed."""
    if delivery.request is None:
        lane = runtime.lanes.get(delivery.task)
        delivery.request = _build(runtime, delivery, lane.request_class if lane else Request)
    return delivery.request


def simple_of(runtime: Runtime, delivery: Delivery) -> SimpleRequest:
    simple = SimpleRequest.from_request(request_of(runtime, delivery))
    simple.started = delivery.started is not None
    return simple


def readable(runtime: Runtime, deliveries: Iterable[Delivery]) -> Iterator[SimpleRequest]:
    """Yield the requests of those deliveries that are not malformed."""
    for delivery in deliveries:
        simple = None
        with contextlib.suppress(Exception):
            simple = simple_of(runtime, delivery)
        if simple:
            yield simple


def check_headers(headers: dict[str, Any]) -> None:
    """Check those that could otherwise harm other requests."""
    if not isinstance(retries := headers.get("retries") or 0, int):
        raise InvalidTaskError(f"invalid retry count {retries!r}")
    limits = headers.get("timelimit")
    if limits and limits != [None, None]:
        pair = isinstance(limits, (list, tuple)) and len(limits) == 2
        if not (pair and all(limit is None or isinstance(limit, Real) for limit in limits)):
            raise InvalidTaskError(f"invalid time limits {limits!r}")


def reject_malformed(runtime: Runtime, delivery: Delivery, cause: Exception | str) -> None:
    text = cause if isinstance(cause, str) else repr(cause)
    logger.error("Rejecting malformed message %s[%s]: %s", delivery.task, delivery.id, text)
    runtime.settlement.settle([delivery], Verdict.REJECT)
    exc = None if isinstance(cause, str) else cause
    signals.task_rejected.send(sender=runtime.consumer, message=delivery.message, exc=exc)


def _build(runtime: Runtime, delivery: Delivery, request_class: type) -> Any:
    message, consumer = delivery.message, runtime.consumer
    payload = message.payload
    if isinstance(payload, dict):
        convert = hybrid_to_proto2 if "args" in payload else proto1_to_proto2
        body, headers, decoded, utc = convert(message, payload)
    else:
        body, headers, decoded = message.body, message.headers, False
        utc = consumer.app.uses_utc_timezone()
    wire.check_payload(body if decoded else payload)
    ack, reject = runtime.settlers(delivery)
    request = request_class(
        message,
        on_ack=ack,
        on_reject=reject,
        app=consumer.app,
        hostname=consumer.hostname,
        eventer=consumer.event_dispatcher,
        task=runtime.tasks[delivery.task],
        connection_errors=consumer.connection_errors,
        body=body,
        headers=dict(headers),  # 5.2 writes to them
        decoded=decoded,
        utc=utc,
    )
    request.batches_delivery = delivery
    return request
