"""The one way in which deliveries leave the worker, and the broker is told."""

from __future__ import annotations

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

from .. import telemetry
from ..core.inflight import Delivery, State, Verdict
from .keeper import Keeper
from .shared import Shared

logger = logging.getLogger(__name__)

_RETURNS = (Verdict.HAND_BACK, Verdict.REPUBLISH)


class Settlement:
    def __init__(self, shared: Shared, keeper: Keeper) -> None:
        self._shared, self._registry, self._keeper = shared, shared.registry, keeper
        self._retry_at = 0.0
        #: When a call to the broker last failed slowly.
        self.timed_out = -math.inf

    @property
    def owing(self) -> bool:
        return bool(self._registry.owed)

    def settle(self, deliveries: Sequence[Delivery], verdict: Verdict) -> None:
        self._registry.settle(self._leaving(deliveries), verdict)

    def settle_through_requests(self, deliveries: Sequence[Delivery], verdict: Verdict) -> None:
        """Settle, by way of ``acknowledge()`` or ``reject()`` wherever there is a ``Request``."""
        direct = []
        for delivery in deliveries:
            request = delivery.request
            if request is None or request.acknowledged or not delivery.claimed:
                direct.append(delivery)
                continue
            if delivery.asked:  # at an early ack; its class has chosen when to pass that on
                continue
            delivery.asked = True
            try:
                if verdict is Verdict.ACK:
                    request.acknowledge()
                else:
                    request.reject(requeue=verdict is Verdict.REQUEUE)
            except Exception:
                logger.exception("Error in the Request of %s[%s]", delivery.task, delivery.id)
                direct.append(delivery)
        self.settle(direct, verdict)

    def callbacks_for(self, delivery: Delivery) -> tuple[Callable[..., None], Callable[..., None]]:
        """Return a ``Request``'s ``on_ack`` and ``on_reject``, which any thread may call."""
        settle = partial(self._shared.loop.call, self.settle, [delivery])

        def reject(logger: Any, errors: Any, requeue: bool = False) -> None:
            settle(Verdict.REQUEUE if requeue else Verdict.REJECT)

        return lambda *_: settle(Verdict.ACK), reject

    def replace_by_copies(self, deliveries: Sequence[Delivery], redelivered: bool) -> bool:
        """Ack those of which the broker takes a copy, and say whether that was all of them.

        A requeue would count toward a quorum queue's delivery limit, past which it is dropped.
        """
        claimed = [delivery for delivery in deliveries if delivery.claimed]
        left = list(claimed)
        try:
            if left and (broker := self._shared.live_broker):
                broker.requeue_copies(left, redelivered)
        except Exception as exc:
            logger.warning("Could not queue a copy of %d messages: %r", len(left), exc)
        self.settle(list(set(claimed).difference(left)), Verdict.ACK)
        return not left

    def requeue_unrecorded(self, deliveries: Sequence[Delivery]) -> None:
        """Have requests run again whose outcome could not be recorded, however long that lasts."""
        if broker := self._shared.live_broker:
            counted = [d for d in deliveries if d.claimed and broker.counts_requeues(d)]
            self.replace_by_copies(counted, redelivered=True)
        self.settle_through_requests(deliveries, Verdict.REQUEUE)

    def hand_back(self, deliveries: Sequence[Delivery]) -> None:
        leaving = [d for d in self._leaving(deliveries) if d.state is not State.DONE]
        self._registry.hand_back(leaving)
        for task, count in Counter(delivery.task for delivery in leaving).items():
            telemetry.measure("hand_backs", count, task)

    def forget(self, deliveries: Sequence[Delivery]) -> None:
        if broker := self._shared.broker:
            broker.forget([delivery for delivery in deliveries if delivery.claimed])
        self._registry.forget(self._leaving(deliveries))

    def forget_claims(self) -> None:
        """Drop all that the broker has taken back with a lost connection."""
        self.forget([delivery for delivery in self._registry.snapshot() if delivery.claimed])
        for verdict in set(Verdict) - {Verdict.REPUBLISH}:
            self._registry.owed.pop(verdict, None)

    def send(self, fatal: tuple[type[BaseException], ...] = ()) -> None:
        """Send what is owed, acks first. After an error it stays owed, and ``fatal`` is raised."""
        owed, broker = self._registry.owed, self._shared.broker
        if not (owed and broker) or time.monotonic() < self._retry_at:
            return
        for verdict in Verdict:
            if verdict not in owed:
                continue
            if verdict in _RETURNS:
                owed[verdict].sort(key=attrgetter("serial"))
                self._keeper.await_renewal()  # or one under way could hide the message again
            began = time.monotonic()
            try:
                broker.settle(verdict, owed[verdict])
            except Exception as exc:
                # A copy may go over another connection, whose trouble is not the consumer's.
                if isinstance(exc, fatal) and verdict is not Verdict.REPUBLISH:
                    raise
                logger.warning(
                    "Could not %s %d messages: %r", verdict.value, len(owed[verdict]), exc
                )
                self._retry_at = time.monotonic() + 1
                slow = time.monotonic() > began + 1  # and the next call would take as long
                if slow and isinstance(exc, self._shared.consumer.connection_errors):
                    self.timed_out = time.monotonic()
                    return
            else:
                del owed[verdict]

    def send_last(self) -> None:
        self._retry_at = 0
        self.send()

    def give_up(self) -> None:
        """Say what the broker was never told."""
        for verdict, deliveries in self._registry.owed.items():
            fate = "are lost" if verdict is Verdict.REPUBLISH else "return when their claim ends"
            logger.error(
                "The broker cannot be reached to %s %d messages, which %s: %s",
                verdict.value,
                len(deliveries),
                fate,
                describe(deliveries),
            )
        self._registry.owed.clear()

    def _leaving(self, deliveries: Sequence[Delivery]) -> Sequence[Delivery]:
        lanes, waiting = self._shared.lanes, (State.READY, State.SCHEDULED)
        for delivery in deliveries:
            if delivery.state in waiting and (lane := lanes.get(delivery.task)):
                lane.buffer.discard(delivery)
        if deliveries:
            self._shared.loop.wake()
        return deliveries


def describe(deliveries: Iterable[Delivery]) -> str:
    return ", ".join(f"{delivery.task}[{delivery.id}]" for delivery in deliveries)
