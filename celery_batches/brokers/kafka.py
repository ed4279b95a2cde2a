"""Kafka, where kombu's ack commits the consumer's whole position in a topic.

So acks are kept back until all that has been fetched from it is finished, and a message is returned
by publishing a copy. As for an ordinary task, a message that waits for its ETA is committed with
the others, and a crash loses it.
"""

import functools
import time
from typing import Any

from celery.exceptions import InvalidTaskError

from ..compat import confirms
from ..compat.types import Message
from ..core.registry import BrokerAction, Delivery
from ..message import time_in
from .base import Broker, Host, open_channel


class KafkaBroker(Broker):
    returns_by_copy = True
    publishes_slowly = True

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self.caveats.append(
            "On Kafka, requests are acked only when all that were fetched have finished, and one "
            "that is handed back or requeued goes to the end of its topic"
        )
        self._connection = host.consumer.connection.clone()
        self._long_poll = self.channel.wait_time_seconds
        #: kombu's messages that are finished but not acked, by tag.
        self._finished: dict[str, Any] = {}

    def admit(self, delivery: Delivery) -> None:
        delivery.queue = delivery.message.kombu.topic
        super().admit(delivery)

    def settle(self, action: BrokerAction, deliveries: list[Delivery]) -> None:
        # One of which no copy could be published is never finished, and so is never committed.
        if action in (BrokerAction.ACK, BrokerAction.REJECT):
            self._finished.update((d.message.tag, d.message.kombu) for d in deliveries)
            deliveries.clear()
        self._commit()

    def fetch(self) -> None:
        self._commit()
        super().fetch()

    def withholds(self, task: str) -> bool:
        return bool(self._finished) and len(self._finished) >= self._round()

    def limit_wait(self, seconds: float) -> None:
        self.channel.wait_time_seconds = min(self._long_poll, seconds)

    def _channel_for_copies(self, delivery: Delivery) -> Any:
        return self._confirming_channel

    @functools.cached_property
    def _confirming_channel(self) -> Any:
        return open_channel(self._connection, **confirms.options_for(self._connection))

    def _round(self) -> int:
        """After this many have finished, fetching stops until they can be committed."""
        return max((share.window for share in self.host.budget.tasks.values()), default=0)

    def _extra_due(self) -> int:
        return 0 if self.withholds("") else super()._extra_due() + len(self._finished)

    def _commit(self) -> None:
        unacked = self.channel.qos._not_yet_acked
        waiting = (message for tag, message in unacked.items() if tag not in self._finished)
        busy = {m.topic for m in (waiting if self._finished else ()) if not self._waits_for_eta(m)}
        for tag in [tag for tag, message in self._finished.items() if message.topic not in busy]:
            message = self._finished.pop(tag)
            type(message).ack(message)

    def _waits_for_eta(self, message: Message) -> bool:
        try:
            eta = time_in(message.headers, "eta")
        except InvalidTaskError:
            return False
        return bool(eta and eta.timestamp() > time.time())
