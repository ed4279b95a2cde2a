"""From a batch task's message to its place in the buffer."""

from __future__ import annotations

import math
import time
from collections.abc import Hashable
from numbers import Real
from typing import TYPE_CHECKING, Any

from celery import signals
from celery.exceptions import InvalidTaskError
from celery.utils.log import get_logger
from celery.utils.time import timezone
from celery.worker import state
from kombu.asynchronous.timer import to_timestamp

from .. import wire
from ..core.inflight import Delivery, Event, State
from . import events, messages
from .lane import Lane

if TYPE_CHECKING:
    from .runtime import Runtime

logger = get_logger(__name__)


class Intake:
    """The task's strategy: Celery calls it with each message."""

    def __init__(self, runtime: Runtime, lane: Lane) -> None:
        self._runtime, self._lane = runtime, lane

    def __call__(self, message: Any, body: Any = None, *celery_callbacks: Any, **_: Any) -> None:
        runtime, lane = self._runtime, self._lane
        task, buffer = lane.task, lane.buffer
        self._follow_options()
        delivery = runtime.admit(task.name, message, body)
        try:
            eta = self._inspect(delivery)
        except Exception as exc:
            messages.reject_malformed(runtime, delivery, exc)
            return
        request = delivery.request
        if request is not None:
            if runtime.dispatcher.is_revoked(delivery):
                return
            signals.task_received.send(sender=runtime.consumer, request=request)
        if events.enabled(runtime.consumer, task):
            events.received(runtime.consumer, delivery)
        try:
            key, weight = self._classify(delivery)
        except Exception as exc:
            logger.exception("flush_key or weigh failed for %s[%s]", task.name, delivery.id)
            runtime.endings.fail_unrun(lane, [delivery], exc)
            return
        if delivery.state is State.DONE:
            return
        if eta is not None and eta > delivery.received:
            runtime.registry.move([delivery], Event.DEFER)
            buffer.schedule(delivery, eta, key, weight)
            runtime.loop.wake_at(min(eta, delivery.received + runtime.TICK))
        elif buffer.add(delivery, delivery.received, key, weight):
            runtime.loop.wake()

    def takes_sealed(self) -> bool:
        """Say whether nothing in this process needs to look inside a plain message."""
        runtime, lane = self._runtime, self._lane
        self._follow_options()
        return bool(
            lane.task.acks_late
            and not (self._needs_requests() or lane.options.flush_weight)
            and not events.enabled(runtime.consumer, lane.task)
            and runtime.consumer.strategies.get(lane.task.name) is self
        )

    def take_sealed(self, message: Any, id: str, queue: str) -> bool:
        """Do for a plain message all that ``__call__`` comes to."""
        runtime, name, now = self._runtime, self._lane.task.name, time.monotonic()
        if id in state.revoked or name not in runtime.allowance.queues.get(queue, ()):
            return False
        delivery = Delivery(name, id, message, now, claimed=True, queue=queue)
        if lease := runtime.host.leases[name]:
            delivery.lease = lease
            if runtime.broker and runtime.broker.open_leases:
                delivery.expires = now + lease
        runtime.registry.add(delivery)
        if self._lane.buffer.add(delivery, now):
            runtime.loop.wake()
        return True

    def _follow_options(self) -> None:
        lane = self._lane
        if not len(lane.buffer) and lane.given != (lane.task.flush_every, lane.task.flush_interval):
            self._runtime.reconfigure(lane)

    def _needs_requests(self) -> bool:
        lane = self._lane
        own_code = lane.needs_requests or lane.options.flush_key or lane.options.weigh
        return bool(own_code or signals.task_received.receivers)

    def _inspect(self, delivery: Delivery) -> float | None:
        """Check as much of the message as must be known now, and return its ETA."""
        message, lane = delivery.message, self._lane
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
            or not (message.content_type and self._runtime.settings.fast_path)
        ):
            request = messages.request_of(self._runtime, delivery)
            if not isinstance(request.id, str):
                raise InvalidTaskError("the task id must be a string")
            messages.check_headers(request.request_dict)
            return _eta(request)
        messages.check_headers(message.headers)
        if not lane.task.acks_late:  # by the time the pool found it bad, it would be acked
            payload = message.payload
            if isinstance(payload, dict):
                messages.request_of(self._runtime, delivery)
            else:
                wire.check_payload(payload)
        return None

    def _classify(self, delivery: Delivery) -> tuple[Hashable, float]:
        options = self._lane.options
        key: Hashable = None
        weight: Any = 0
        if options.flush_key:
            key = options.flush_key(messages.simple_of(self._runtime, delivery))
            hash(key)
        if options.flush_weight:
            if options.weigh is None:
                return key, len(delivery.message.body)
            weight = options.weigh(messages.simple_of(self._runtime, delivery))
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
