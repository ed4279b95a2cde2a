"""Park requests on RabbitMQ, in queues that nobody consumes and whose messages expire.

A message expires only at the head of its queue, so all in one queue must wait equally long. A
request takes the longest wait that does not pass its ETA, comes back, and is parked again.

The queue ``<task>.parked.<seconds>`` has a fanout exchange of the same name. So a message's routing
key can name the queue that it came from, which is where RabbitMQ then dead-letters it.
"""

import time
from typing import Any

import amqp

from ...core.registry import Delivery
from ..base import copy_message
from ..sending import Outgoing

#: In seconds. With fewer a request would make more hops, and with more there would be more queues.
_WAITS = 32768, 8192, 2048, 512, 128, 32, 8, 2
#: A quorum queue puts messages of a higher priority than this first, which would hold up the rest.
_NORMAL = 4
_DEATHS = "x-death", "x-first-death-", "x-last-death-"
_ARGUMENTS = {
    # Only a quorum queue keeps a message until its dead letter is confirmed.
    "x-queue-type": "quorum",
    "x-dead-letter-strategy": "at-least-once",
    "x-overflow": "reject-publish",
    "x-dead-letter-exchange": "",
}


def _name(task: str, is_high: bool, seconds: int) -> str:
    return f"{task}.parked{'-high' if is_high else ''}.{seconds}"


class Parking:
    def __init__(self) -> None:
        #: Cleared after an error, for an operator may have deleted one.
        self.declared: set[str] = set()

    def copy(self, connection: Any, delivery: Delivery) -> Outgoing:
        """Return the message that parks a request, in a queue that exists."""
        copy = copy_message(delivery)
        left = (delivery.returns_at or 0) - time.monotonic()
        seconds = next((wait for wait in _WAITS if wait <= left), _WAITS[-1])
        is_high = (copy.route.priority or 0) > _NORMAL
        name = _name(delivery.task, is_high, seconds)
        if name not in self.declared:
            self._declare(connection, delivery.task, is_high, seconds)
        copy.route = copy.route._replace(exchange=name, flags=["mandatory"])
        copy.properties.pop("expiration", None)  # the header ``expires`` still has it
        # Each hop adds to these, and RabbitMQ drops a message that they show going in a circle.
        copy.headers = {
            key: value for key, value in copy.headers.items() if not key.startswith(_DEATHS)
        }
        return copy

    def _declare(self, connection: Any, task: str, is_high: bool, shortest: int) -> None:
        """The longer ones too, so that ``count`` can stop at the first that is missing."""
        with connection.channel() as channel:
            for seconds in _WAITS[: _WAITS.index(shortest) + 1]:
                name = _name(task, is_high, seconds)
                arguments = {**_ARGUMENTS, "x-message-ttl": 1000 * seconds}
                channel.queue_declare(name, durable=True, auto_delete=False, arguments=arguments)
                channel.exchange_declare(name, "fanout", durable=True, auto_delete=False)
                channel.queue_bind(name, name)
                self.declared.add(name)


def count(channel: Any, task: str) -> int:
    total = 0
    for is_high in False, True:
        for seconds in _WAITS:
            try:
                reply = channel.queue_declare(_name(task, is_high, seconds), passive=True)
            except amqp.NotFound:
                break
            total += reply.message_count
    return total
