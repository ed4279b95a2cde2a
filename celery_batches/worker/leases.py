"""The consumer's side of leases: what to do when one is lost, and where the broker has none."""

from __future__ import annotations

import logging
import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from .. import compat, telemetry
from ..brokers import Broker
from ..core.inflight import IN_POOL, Delivery, State
from ..options import Options
from ..signals import lease_lost
from .keeper import Keeper
from .messages import Messages
from .settlement import Settlement, describe
from .shared import Shared

logger = logging.getLogger(__name__)

# Shares of RabbitMQ's consumer timeout: a batch is flushed, a message that still waits is
# replaced by a copy, a run is warned about.
_FLUSH, _REPLACE, _WARN = 0.4, 0.5, 0.8
_REPLACED_AT_ONCE = 2000


@dataclass
class LeaseHolder:
    shared: Shared
    keeper: Keeper
    settlement: Settlement
    messages: Messages
    _said: set[str] = field(default_factory=set)
    _next_check: float = 0

    def configure(self, task: Any, options: Options) -> None:
        self.shared.leases[task.name] = options.lease
        self.keeper.caps[task.name] = options.lease_max
        # Messages that came under an earlier, shorter lease may still be held.
        self.keeper.shortest = min(
            filter(None, (options.lease, self.keeper.shortest)), default=None
        )
        if options.lease and not task.acks_late:
            self._say_once(
                f"{task.name} has a lease but not acks_late, so only its waiting messages are "
                "protected: a crash loses the work that is running"
            )

    def connected(self, broker: Broker) -> None:
        if broker.open_leases:
            self.keeper.start(broker.open_leases, self._not_renewed)
        elif self.keeper.shortest and not broker.has_consumer_timeout:
            self._say_once("Leases do nothing on this transport")

    def longest_wait(self, options: Options) -> float:
        """Return how long a request may stay ready. A copy would begin its interval anew."""
        broker = self.shared.broker
        if options.lease and broker and broker.has_consumer_timeout:
            return _FLUSH * self.shared.settings.consumer_timeout
        return math.inf

    def verify(self, overdue: list[Delivery]) -> None:
        """Before starting deliveries whose lease has run out, find out whether they are ours."""
        shared = self.shared
        claimed = [delivery for delivery in overdue if delivery.claimed]
        try:
            self._lost(shared.broker.verify(claimed) if shared.broker else [])
        except Exception as exc:
            logger.warning("Could not check %d leases: %r", len(claimed), exc)
            self.settlement.hand_back(claimed)

    def outrun_consumer_timeout(self, broker: Broker, now: float) -> None:
        """Replace the messages that have waited long by copies, whose time starts anew."""
        shared, timeout = self.shared, self.shared.settings.consumer_timeout
        if not (broker.has_consumer_timeout and self.keeper.shortest) or now < self._next_check:
            return
        self._next_check = now + timeout / 20
        old = [
            delivery
            for delivery in shared.registry.snapshot()
            if delivery.lease and delivery.claimed and now - delivery.received > _REPLACE * timeout
        ]
        if late := [d for d in old if d.state in IN_POOL and now - d.received > _WARN * timeout]:
            logger.warning(
                "Still running near RabbitMQ's consumer timeout (%gs), which will close the "
                "channel: %s",
                timeout,
                describe(late),
            )
            for delivery in late:
                delivery.lease = None
        waiting = [d for d in old if d.state in (State.READY, State.SCHEDULED)]
        if len(waiting) > _REPLACED_AT_ONCE:
            self._next_check = now
        if waiting := waiting[:_REPLACED_AT_ONCE]:
            if not self.settlement.replace_by_copies(waiting, redelivered=False):
                self._next_check = now + timeout / 20
            self._cancel_etas()

    def _not_renewed(self, deliveries: list[Delivery]) -> None:
        # The keeper also reports those that were acked while it was renewing them.
        claimed = [delivery for delivery in deliveries if delivery.claimed]
        try:
            lost = self.shared.broker.verify(claimed) if claimed and self.shared.broker else []
        except Exception as exc:  # the keeper will report them again
            logger.warning("Could not check %d leases: %r", len(claimed), exc)
        else:
            self._lost(lost)

    def _lost(self, lost: list[Delivery]) -> None:
        if not lost:
            return
        shared = self.shared
        logger.warning("Lost the lease on %d messages: %s", len(lost), describe(lost))
        self.settlement.forget(lost)
        self._cancel_etas()
        for task, count in Counter(delivery.task for delivery in lost).items():
            telemetry.measure("lost_leases", count, task)
        if lease_lost.receivers:
            for request in self.messages.readable(lost):
                lease_lost.send(sender=shared.tasks[request.task], request=request)

    def _cancel_etas(self) -> None:
        def gone(request: Any) -> bool:
            delivery = getattr(request.message, "batches_delivery", None)
            return delivery is not None and delivery.state is State.DONE

        compat.cancel_etas(self.shared.consumer, gone)

    def _say_once(self, warning: str) -> None:
        if warning not in self._said:
            self._said.add(warning)
            logger.warning("%s", warning)
