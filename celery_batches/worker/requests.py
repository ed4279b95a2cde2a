"""A delivery's entry into the registry, and the views of it that are built on demand."""

import contextlib
import logging
import math
import time
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from celery import signals
from celery.worker import state
from celery.worker.request import Request
from kombu.serialization import prepare_accept_content

from ..compat import hooks
from ..compat.types import Message
from ..core.registry import BrokerAction, Delivery
from ..message import (
    Parts,
    RawMessage,
    build_request,
    malformed,
    parts_of_request,
    read_call,
    to_protocol_2,
)
from ..request import Outcome, SimpleRequest, Status
from .context import Context, Part
from .settle import describe

logger = logging.getLogger(__name__)


def may_be_revoked(delivery: Delivery) -> bool:
    """Say whether it takes a ``Request`` to tell."""
    has_expired = delivery.expires < math.inf and delivery.expires <= time.time()
    return bool(has_expired or delivery.request or delivery.stamped or delivery.id in state.revoked)


class Requests(Part):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.accept = prepare_accept_content(self.consumer.app.conf.accept_content)

    def register(self, task: str, message: Message, body: Any) -> Delivery:
        """Enter one of kombu's messages. ``body`` is given for protocol 1 only."""
        broker = self.connector.broker
        id = str((body or message.headers).get("id"))
        delivery = Delivery(task, id, RawMessage.from_kombu(message), time.monotonic())
        delivery.lease = self.tasks.leases[task]
        delivery.size = delivery.message.size
        try:
            broker.admit(delivery)
        finally:  # if the broker failed to record it, this is the only copy
            if delivery.claimed:
                delivery.epoch = broker.epoch
                if delivery.lease:
                    claim = broker.first_claim(delivery.lease, delivery.queue)
                    delivery.lease_ends = delivery.received + claim
            self.registry.add(delivery)
        return delivery

    def simple(self, delivery: Delivery, parts: Parts | None = None) -> SimpleRequest:
        """Build the request that the body would get. Raises if the message is malformed."""
        if delivery.request:
            parts = parts_of_request(delivery.request)
        parts = parts or delivery.message.parts()
        return build_request(parts, self.tasks[delivery.task], self.consumer.hostname, self.accept)

    def readable(self, deliveries: Iterable[Delivery]) -> Iterator[SimpleRequest]:
        """Yield the requests of those deliveries that are not malformed, for the user's hooks."""
        for delivery in deliveries:
            try:
                request = self.simple(delivery)
            except Exception:
                continue
            request.started = delivery.started is not None
            yield request

    def celery_request(self, delivery: Delivery) -> Any:
        """Return the ``Request`` that the delivery keeps, or one that it does not."""
        if delivery.request:
            return delivery.request
        consumer = self.consumer
        message = self.connector.broker.to_kombu(delivery.message)
        payload = message.payload
        if isinstance(payload, dict):
            body, headers, decoded, utc = to_protocol_2(message, payload)
        else:
            body = message.body
            headers = message.headers
            decoded = False
            utc = consumer.app.uses_utc_timezone()
        read_call(Parts(headers, {}, {}, None, None, body if decoded else payload), self.accept)
        ack, reject = self.route_acks(message, delivery)
        batch_task = self.tasks.batches.get(delivery.task)
        request = (batch_task.request_class if batch_task else Request)(
            message,
            on_ack=ack,
            on_reject=reject,
            app=consumer.app,
            hostname=consumer.hostname,
            eventer=consumer.event_dispatcher,
            task=self.tasks[delivery.task],
            connection_errors=consumer.connection_errors,
            body=body,
            headers=dict(headers),  # 5.2 writes to them
            decoded=decoded,
            utc=utc,
        )
        request.batches_delivery = delivery
        return request

    def route_acks(self, message: Message, delivery: Delivery) -> tuple[Any, Any]:
        """Have kombu's message settle through the registry, and return the same for a ``Request``.

        Any thread may call them. They know the delivery by its number, or it could not be freed.
        """
        settle = partial(self.loop.call, self._settle, delivery.serial)

        def ack(*_: object, **__: object) -> None:
            settle(BrokerAction.ACK)

        def reject(requeue: bool = False) -> None:
            settle(BrokerAction.REQUEUE if requeue else BrokerAction.REJECT)

        hooks.MESSAGE_ACK.replace(message, ack)
        hooks.MESSAGE_REJECT.replace(message, reject)
        hooks.MESSAGE_REQUEUE.replace(message, partial(reject, True))
        return ack, lambda logger, errors, requeue=False: reject(requeue)

    def is_revoked(self, delivery: Delivery) -> bool:
        """If the request is revoked or has expired, see to it as Celery does."""
        if delivery.expires <= time.time() and not delivery.request:
            self.fail(delivery, Outcome(Status.EXPIRED))
            return True
        try:
            request = self.celery_request(delivery)
        except Exception as exc:
            self.reject_malformed(delivery, exc)
            return True
        try:
            if not request.revoked():
                return False
        except Exception:
            logger.exception("Could not record that %s is revoked", describe([delivery]))
        self.loop.call(self.settlement.ask, [delivery], BrokerAction.ACK)
        return True

    def reject_malformed(self, delivery: Delivery, error: Exception) -> None:
        """A batch task's message fails as a request does. Any other is rejected, as by Celery."""
        error = malformed(error)
        if delivery.task in self.tasks.batches:
            self.fail(delivery, Outcome(Status.INVALID, error))
        else:
            self.announce_malformed(delivery, repr(error), error)
            self.loop.call(self.settlement.settle, [delivery], BrokerAction.REJECT)

    def announce_malformed(self, delivery: Delivery, text: str, error: Any = None) -> None:
        logger.error("Rejecting malformed message %s[%s]: %s", delivery.task, delivery.id, text)
        if signals.task_rejected.receivers:
            with contextlib.suppress(Exception):  # kombu too may be unable to read it
                message = self.connector.broker.to_kombu(delivery.message)
                signals.task_rejected.send(sender=self.consumer, message=message, exc=error)

    def fail(self, delivery: Delivery, outcome: Outcome) -> None:
        self.loop.call(self.engine.fail, delivery, outcome)

    def _settle(self, serial: int, action: BrokerAction) -> None:
        if delivery := self.registry.get(serial):
            self.settlement.settle([delivery], action)
