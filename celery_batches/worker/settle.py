"""The one way in which deliveries leave the worker, and the broker is told."""

import logging
import math
import time
from collections import Counter
from collections.abc import Sequence
from operator import attrgetter

from ..brokers import PATIENCE, Connector
from ..core.chunks import abridged
from ..core.crashes import Crashes
from ..core.registry import IN_POOL, BrokerAction, Delivery, Registry, State
from ..telemetry.metrics import measure
from .history import History
from .loop import Loop
from .renewal import Renewer
from .task_queue import TaskTable

logger = logging.getLogger(__name__)

_RETURNS = (BrokerAction.HAND_BACK, BrokerAction.REPUBLISH)


class Settler:
    def __init__(
        self,
        registry: Registry,
        loop: Loop,
        connector: Connector,
        tasks: TaskTable,
        renewer: Renewer,
    ) -> None:
        self.registry, self.loop, self.connector = registry, loop, connector
        self._queues, self._renewer = tasks.queues, renewer
        self.history = History(connector)
        self._retry_at = 0.0
        self._timed_out = -math.inf

    @property
    def owing(self) -> bool:
        return bool(self.registry.owed)

    @property
    def has_timed_out(self) -> bool:
        """Whether a call to the broker has just failed slowly, as the next one would."""
        return time.monotonic() < self._timed_out + PATIENCE

    def settle(self, deliveries: Sequence[Delivery], action: BrokerAction) -> None:
        self.registry.settle(self._leaving(deliveries), action)

    def settle_serial(self, serial: int, action: BrokerAction) -> None:
        if delivery := self.registry.get(serial):
            self.settle([delivery], action)

    def settle_through_requests(self, deliveries: Sequence[Delivery], action: BrokerAction) -> None:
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
                if action is BrokerAction.ACK:
                    request.acknowledge()
                else:
                    request.reject(requeue=action is BrokerAction.REQUEUE)
            except Exception:
                logger.exception("Error in the Request of %s[%s]", delivery.task, delivery.id)
                direct.append(delivery)
        self.settle(direct, action)

    def finish(
        self, deliveries: Sequence[Delivery], action: BrokerAction, ran_long: bool = False
    ) -> None:
        """Settle requests for good. One that the broker has taken back is not to run again."""
        now, broker = time.monotonic(), self.connector.latest
        unusual = [
            d for d in deliveries if ran_long or d.fingerprint or d.lost or d.lease_ends <= now
        ]
        for delivery in deliveries:
            delivery.finished = True
        self.history.erase(unusual)
        for delivery in unusual:
            if delivery.lost or (
                delivery.claimed and delivery.lease and delivery.lease_ends <= now
            ):
                self.history.complete(delivery)
        if (claimed := [d for d in unusual if d.claimed]) and broker and not broker.keeps_claims:
            self.history.acked(claimed[0].task, claimed)
        self.settle_through_requests(deliveries, action)

    def replace_by_copies(self, deliveries: Sequence[Delivery], redelivered: bool) -> bool:
        """Ack those of which the broker takes a copy, and say whether that was all of them.

        A requeue would count toward a quorum queue's delivery limit, past which it is dropped.
        """
        claimed = [delivery for delivery in deliveries if delivery.claimed]
        left = list(claimed)
        try:
            if left and (broker := self.connector.live):
                broker.requeue_copies(left, redelivered)
        except Exception as exc:
            logger.warning("Could not queue a copy of %d messages: %r", len(left), exc)
        refused = set(left)
        self.settle([delivery for delivery in claimed if delivery not in refused], BrokerAction.ACK)
        if len(left) < len(claimed):
            self.send()  # now, for a crash before that would leave both
        return not left

    def set_on_trial(self, deliveries: Sequence[Delivery], on_trial: bool) -> bool:
        for delivery in deliveries:
            delivery.crashes = (delivery.crashes or Crashes())._replace(on_trial=int(on_trial))
        return self.replace_by_copies(deliveries, redelivered=True)

    def requeue(self, deliveries: Sequence[Delivery]) -> None:
        """Have requests run again, however often that is, and even if they have been acked."""
        self.registry.hand_back([delivery for delivery in deliveries if not delivery.claimed])
        self._replace_counted(deliveries)
        self.settle_through_requests(deliveries, BrokerAction.REQUEUE)

    def _replace_counted(self, deliveries: Sequence[Delivery]) -> None:
        """Send as copies those whose return would count as a crash, or toward a delivery limit."""
        self.set_on_trial([d for d in deliveries if d.crashes and d.crashes.on_trial], False)
        if broker := self.connector.live:
            # A batch task's message is seen to when it comes back.
            others = (d for d in deliveries if d.claimed and d.task not in self._queues)
            self.replace_by_copies(list(filter(broker.nears_delivery_limit, others)), True)

    def hand_back(self, deliveries: Sequence[Delivery]) -> None:
        self._replace_counted(deliveries)
        leaving = [d for d in self._leaving(deliveries) if d.state is not State.DONE]
        self.registry.hand_back(leaving)
        for task, count in Counter(delivery.task for delivery in leaving).items():
            measure("hand_backs", count, task)

    def forget(self, deliveries: Sequence[Delivery]) -> None:
        claimed = [delivery for delivery in deliveries if delivery.claimed]
        for delivery in claimed:
            delivery.lost = True
        # Their run has not died, though the broker will deliver them as if it had.
        self.history.remember(d for d in claimed if d.crashes and d.state in IN_POOL)
        if broker := self.connector.latest:
            broker.forget(claimed)
        self.registry.forget(self._leaving(deliveries))

    def forget_claims(self) -> None:
        """Drop all that the broker has taken back with a lost connection."""
        self.forget([delivery for delivery in self.registry.snapshot() if delivery.claimed])
        self.history.doubt_acks()
        for delivery in self.registry.owed.get(BrokerAction.ACK, ()):
            if delivery.finished:  # and not replaced by a copy
                self.history.complete(delivery)
        for action in set(BrokerAction) - {BrokerAction.REPUBLISH}:
            self.registry.owed.pop(action, None)

    def send(self, fatal: tuple[type[BaseException], ...] = ()) -> None:
        """Send what is owed, acks first. After an error it stays owed, and ``fatal`` is raised."""
        self.history.flush()  # first, for whoever gets a message next may look at once
        owed, broker = self.registry.owed, self.connector.latest
        if not (owed and broker) or time.monotonic() < self._retry_at:
            return
        for action in BrokerAction:
            if action not in owed:
                continue
            if action in _RETURNS:
                owed[action].sort(key=attrgetter("serial"))
                self._renewer.await_renewal()  # or one under way could hide the message again
            began = time.monotonic()
            try:
                broker.settle(action, owed[action])
            except Exception as exc:
                # A copy may go over another connection, whose trouble is not the consumer's.
                if isinstance(exc, fatal) and action is not BrokerAction.REPUBLISH:
                    raise
                logger.warning("Could not %s %d messages: %r", action.value, len(owed[action]), exc)
                self._retry_at = time.monotonic() + 1
                slow = time.monotonic() > began + 1  # and the next call would take as long
                if slow and isinstance(exc, broker.connection_errors):
                    self._timed_out = time.monotonic()
                    return
            else:
                del owed[action]

    def send_last(self) -> None:
        self._retry_at = 0
        self.send()

    def give_up(self) -> None:
        """Say what the broker was never told."""
        for action, deliveries in self.registry.owed.items():
            consequence = (
                "are lost" if action is BrokerAction.REPUBLISH else "return when their claim ends"
            )
            logger.error(
                "The broker cannot be reached to %s %d messages, which %s: %s",
                action.value,
                len(deliveries),
                consequence,
                describe(deliveries, len(deliveries)),  # all of them, for this is their last trace
            )
        self.registry.owed.clear()

    def _leaving(self, deliveries: Sequence[Delivery]) -> Sequence[Delivery]:
        waiting = State.READY, State.SCHEDULED
        for delivery in deliveries:
            if delivery.state in waiting and (queue := self._queues.get(delivery.task)):
                queue.discard(delivery)
        if deliveries:
            self.loop.wake()
        return deliveries


def describe(deliveries: Sequence[Delivery], most: int = 10) -> str:
    return abridged([f"{delivery.task}[{delivery.id}]" for delivery in deliveries], most)
