"""A message's way into the registry, the views of it that are built on demand, and its checks."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from numbers import Real
from typing import Any

from celery import signals
from celery.exceptions import InvalidTaskError
from celery.worker.request import Request
from celery.worker.strategy import hybrid_to_proto2, proto1_to_proto2

from .. import wire
from ..core.inflight import Delivery, Verdict
from ..request import SimpleRequest
from .settlement import Settlement, describe
from .shared import Shared

logger = logging.getLogger(__name__)


@dataclass
class Messages:
    shared: Shared
    settlement: Settlement

    def admit(self, task: str, message: Any, body: Any) -> Delivery:
        """Enter a message in the registry. ``body`` is given for protocol 1 only."""
        shared, id = self.shared, str((body or message.headers).get("id"))
        delivery = Delivery(task, id, message, time.monotonic(), lease=shared.leases[task])
        try:
            assert shared.broker is not None
            shared.broker.admit(delivery)
        finally:
            self.register(delivery)  # if the broker failed to record it, this is the only copy
        if delivery.queue and task in shared.lanes:
            tasks = shared.allowance.queues[delivery.queue]
            if task not in tasks:
                tasks.add(task)
                shared.loop.wake()
        return delivery

    def register(self, delivery: Delivery) -> None:
        """Enter a delivery that the broker's adapter has taken charge of."""
        broker = self.shared.broker
        if delivery.claimed and broker:
            delivery.epoch = broker.epoch
            if delivery.lease:
                delivery.expires = delivery.received + broker.first_claim(delivery.lease)
        self.shared.registry.add(delivery)

    def request_of(self, delivery: Delivery) -> Any:
        """Return the delivery's Celery ``Request``. Raises if the message is malformed."""
        if delivery.request is None:
            lane = self.shared.lanes.get(delivery.task)
            delivery.request = self._build(delivery, lane.request_class if lane else Request)
        return delivery.request

    def simple_of(self, delivery: Delivery) -> SimpleRequest:
        simple = SimpleRequest.from_request(self.request_of(delivery))
        simple.started = delivery.started is not None
        return simple

    def readable(self, deliveries: Iterable[Delivery]) -> Iterator[SimpleRequest]:
        """Yield the requests of those deliveries that are not malformed."""
        for delivery in deliveries:
            simple = None
            with contextlib.suppress(Exception):
                simple = self.simple_of(delivery)
            if simple:
                yield simple

    def is_revoked(self, delivery: Delivery) -> bool:
        """If the request is revoked or has expired, see to it as Celery does."""
        try:
            request = self.request_of(delivery)
        except Exception as exc:
            self.reject_malformed(delivery, exc)
            return True
        try:
            if not request.revoked():
                return False
        except Exception:
            logger.exception("Could not record that %s is revoked", describe([delivery]))
        self.settlement.settle_through_requests([delivery], Verdict.ACK)
        return True

    def reject_malformed(self, delivery: Delivery, cause: Exception | str) -> None:
        text = cause if isinstance(cause, str) else repr(cause)
        logger.error("Rejecting malformed message %s[%s]: %s", delivery.task, delivery.id, text)
        self.settlement.settle([delivery], Verdict.REJECT)
        exc = None if isinstance(cause, str) else cause
        signals.task_rejected.send(sender=self.shared.consumer, message=delivery.message, exc=exc)

    def _build(self, delivery: Delivery, request_class: type) -> Any:
        message, consumer = delivery.message, self.shared.consumer
        payload = message.payload
        if isinstance(payload, dict):
            convert = hybrid_to_proto2 if "args" in payload else proto1_to_proto2
            body, headers, decoded, utc = convert(message, payload)
        else:
            body, headers, decoded = message.body, message.headers, False
            utc = consumer.app.uses_utc_timezone()
        wire.check_payload(body if decoded else payload)
        ack, reject = self.settlement.callbacks_for(delivery)
        request = request_class(
            message,
            on_ack=ack,
            on_reject=reject,
            app=consumer.app,
            hostname=consumer.hostname,
            eventer=consumer.event_dispatcher,
            task=self.shared.tasks[delivery.task],
            connection_errors=consumer.connection_errors,
            body=body,
            headers=dict(headers),  # 5.2 writes to them
            decoded=decoded,
            utc=utc,
        )
        request.batches_delivery = delivery
        return request


def check_headers(headers: dict[str, Any]) -> None:
    """Check those that could otherwise harm other requests."""
    if not isinstance(retries := headers.get("retries") or 0, int):
        raise InvalidTaskError(f"invalid retry count {retries!r}")
    limits = headers.get("timelimit")
    if limits and limits != [None, None]:
        pair = isinstance(limits, (list, tuple)) and len(limits) == 2
        if not (pair and all(limit is None or isinstance(limit, Real) for limit in limits)):
            raise InvalidTaskError(f"invalid time limits {limits!r}")
