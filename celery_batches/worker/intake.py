"""From a batch task's message to its place in the buffer."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Hashable
from dataclasses import dataclass
from numbers import Real
from typing import Any

from celery import signals
from celery.exceptions import InvalidTaskError
from celery.utils.time import timezone
from celery.worker import state
from kombu.asynchronous.timer import to_timestamp

from .. import wire
from ..core.inflight import Delivery, Event, State
from . import events
from .catalog import Catalog
from .endings import Endings
from .lane import Lane
from .messages import Messages, check_headers
from .shared import TICK, Shared

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class Intake:
    """The task's strategy: Celery calls it with each message."""

    shared: Shared
    messages: Messages
    catalog: Catalog
    endings: Endings
    lane: Lane

    def __call__(self, message: Any, body: Any = None, *celery_callbacks: Any, **_: Any) -> None:
        shared, lane = self.shared, self.lane
        task, buffer = lane.task, lane.buffer
        self.catalog.follow_options(lane)
        delivery = self.messages.admit(task.name, message, body)
        try:
            eta = self._inspect(delivery)
        except Exception as exc:
            self.messages.reject_malformed(delivery, exc)
            return
        request = delivery.request
        if request is not None:
            if self.messages.is_revoked(delivery):
                return
            signals.task_received.send(sender=shared.consumer, request=request)
        if events.enabled(shared.consumer, task):
            events.received(shared.consumer, delivery)
        try:
            key, weight = self._classify(delivery)
        except Exception as exc:
            logger.exception("flush_key or weigh failed for %s[%s]", task.name, delivery.id)
            self.endings.fail_unrun(lane, [delivery], exc)
            return
        if delivery.state is State.DONE:
            return
        if eta is not None and eta > delivery.received:
            shared.registry.move([delivery], Event.DEFER)
            buffer.schedule(delivery, eta, key, weight)
            shared.loop.wake_at(min(eta, delivery.received + TICK))
        elif buffer.add(delivery, delivery.received, key, weight):
            shared.loop.wake()

    def takes_sealed(self) -> bool:
        """Say whether nothing in this process needs to look inside a plain message."""
        shared, lane = self.shared, self.lane
        self.catalog.follow_options(lane)
        return bool(
            lane.task.acks_late
            and not (self._needs_requests() or lane.options.flush_weight)
            and not events.enabled(shared.consumer, lane.task)
            and shared.consumer.strategies.get(lane.task.name) is self
        )

    def take_sealed(self, message: Any, id: str, queue: str) -> bool:
        """Do for a plain message all that ``__call__`` comes to."""
        shared, name, now = self.shared, self.lane.task.name, time.monotonic()
        if id in state.revoked or name not in shared.allowance.queues.get(queue, ()):
            return False
        lease = shared.leases[name]
        delivery = Delivery(name, id, message, now, claimed=True, queue=queue, lease=lease)
        self.messages.register(delivery)
        if self.lane.buffer.add(delivery, now):
            shared.loop.wake()
        return True

    def _needs_requests(self) -> bool:
        lane = self.lane
        own_code = lane.needs_requests or lane.options.flush_key or lane.options.weigh
        return bool(own_code or signals.task_received.receivers)

    def _inspect(self, delivery: Delivery) -> float | None:
        """Check as much of the message as must be known now, and return its ETA."""
        message, lane = delivery.message, self.lane
        if message.errors:
            raise message.errors[0][1]
        header = message.headers.get
        if (
            self._needs_requests()
            # Protocol 2 always has these two, and the others may have them in the body.
            or header("eta", True) is not None
            or header("expires", True) is not None
            or header("stamped_headers")
            or not isinstance(header("id"), str)
            or delivery.id in state.revoked
            or not (message.content_type and self.shared.settings.fast_path)
        ):
            request = self.messages.request_of(delivery)
            if not isinstance(request.id, str):
                raise InvalidTaskError("the task id must be a string")
            check_headers(request.request_dict)
            return _eta(request)
        check_headers(message.headers)
        if not lane.task.acks_late:  # by the time the pool found it bad, it would be acked
            payload = message.payload
            if isinstance(payload, dict):
                self.messages.request_of(delivery)
            else:
                wire.check_payload(payload)
        return None

    def _classify(self, delivery: Delivery) -> tuple[Hashable, float]:
        options = self.lane.options
        request = self.messages.simple_of(delivery) if options.flush_key or options.weigh else None
        key: Hashable = options.flush_key(request) if options.flush_key else None
        hash(key)
        if not options.flush_weight:
            return key, 0
        weight = options.weigh(request) if options.weigh else len(delivery.message.body)
        if not (isinstance(weight, Real) and 0 <= float(weight) < math.inf):
            raise ValueError(f"weigh must return a number, 0 or more, not {weight!r}")
        return key, float(weight)


def _eta(request: Any) -> float | None:
    """Return the ETA on the monotonic clock."""
    if not request.eta:
        return None
    if request.utc:
        return float(to_timestamp(timezone.to_system(request.eta)))
    return float(to_timestamp(request.eta, request.app.timezone))
