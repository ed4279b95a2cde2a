"""A stored queue on RabbitMQ.

A quorum queue counts each message that a pass returns, and drops it at its delivery limit. So a
pass that finds such a count replaces all that it holds by copies, which have none.
"""

import time
from typing import Any

import amqp

from ...core.chunks import CHUNK, chunks
from ...message import Parts
from ...request import ARRIVAL
from ..sending import Outgoing
from .base import FAILED_AT, Refused, Stored, StoredQueue, failed_at, outgoing

#: In a copy, the time in seconds at which the letter expires, for RabbitMQ counts from its arrival.
EXPIRES_AT = "x-batches-expires-at"


class AmqpQueue(StoredQueue):
    def declare(self, ttl: float | None) -> None:
        try:
            try:  # declaring it outright would fail if an operator has given it other arguments
                self.count()
            except amqp.NotFound:
                super().declare(ttl)
        except amqp.AccessRefused as exc:
            raise Refused(exc.reply_text) from exc

    def require(self, name: str, known: Any) -> None:
        """RabbitMQ confirms a message for a queue that does not exist, and drops it."""
        # An error closes its channel, which on ours would return all that the pass holds.
        with self._channel.connection.channel() as channel:
            if known:
                known(channel).declare()
            else:
                channel.queue_declare(name, passive=True)

    def lifetime(self, ttl: float | None) -> dict[str, Any]:
        # On the message, for a queue's arguments can never be changed.
        return {"expiration": str(int(ttl * 1000))} if ttl else {}

    def count(self) -> int:
        return int(self._channel.queue_declare(self.name, passive=True).message_count)

    def _holding(self) -> Any:
        # Two passes would each get a part of the queue, and send it back out of order.
        self._wait_for(self._lock)
        return super()._holding()

    def _give_back(self, held: list[Stored]) -> None:
        """What is not acked returns when the channel closes."""
        if any(parts.headers.get("x-delivery-count") for _, parts in held):
            # After an interrupted read the copies go behind the unread letters. Those that 1.1 gave
            # one time would lose their order, so each gets a serial, and later passes higher ones.
            for serial, (_, parts) in enumerate(held, time.time_ns()):
                if FAILED_AT in parts.headers:
                    parts.headers.setdefault(ARRIVAL, f"{parts.headers[FAILED_AT]} {serial}")
            for some in chunks(held, CHUNK):
                self._remove({message: self._copy(parts) for message, parts in some})

    def _ack(self, tags: list[Any]) -> None:
        super()._ack(tags)
        # A channel keeps a burst of acks back until a quorum queue has caught up, and a close loses
        # them. The first of these waits for the queue, and the second for the acks that were kept.
        for _ in range(2):
            self._channel.basic_get(self.name)

    def _lock(self) -> bool:
        """An exclusive queue belongs to one connection, and disappears with it."""
        try:
            self._channel.queue_declare(
                f"{self.name}.lock", exclusive=True, arguments={"x-queue-type": "classic"}
            )
        except amqp.ResourceLocked:
            return False
        except amqp.AccessRefused:
            pass  # each letter still goes only once
        return True

    def _copy(self, parts: Parts) -> Outgoing:
        if (expiration := parts.properties.get("expiration")) and (began := failed_at(parts)):
            end = parts.headers.setdefault(EXPIRES_AT, began + int(expiration) / 1000)
            parts.properties.update(self.lifetime(max(end - time.time(), 1)))
        return outgoing(parts, self.name)
