"""What all stored queues have in common.

Most brokers show a message only by delivering it, and do not all return it to its place. So a pass
takes delivery of the whole queue, puts it in the order of first arrival, and returns what it has
not removed. A request that fails again during the pass is thus no part of it.
"""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime
from typing import Any, NoReturn

from kombu import Producer

from ...compat import confirms
from ...core.chunks import CHUNK
from ...message import Parts, RawMessage
from ...request import ARRIVAL
from ..sending import Outgoing, copy_to, send

FAILED_AT = "x-batches-failed-at"
#: What stands for a message that is not in kombu's format.
UNREADABLE = Parts({}, {}, {}, None, None, b"")
#: Seconds to wait for another's pass to end.
_PATIENCE = 120

#: What becomes of a message: it stays (False), is removed (True), or is replaced by this one.
Fate = bool | Outgoing
#: A message, after what the broker knows it by.
Stored = tuple[Any, Parts]


class Refused(Exception):
    """The broker cannot do this with the queue, as it is set up or while another has it."""


def failed_at(parts: Parts) -> float:
    """Return the time in seconds, or 0 for a message that is no letter."""
    try:
        return datetime.fromisoformat(parts.headers[FAILED_AT]).timestamp()
    except (KeyError, TypeError, ValueError):
        return 0


def in_order(messages: Iterable[Stored]) -> list[Stored]:
    """A letter that has failed again keeps the place of its first arrival."""
    return sorted(messages, key=lambda message: _arrival(message[1]))


def _arrival(parts: Parts) -> tuple[float, float]:
    """A letter of 1.1 has only the time of its failure, and no serial."""
    try:
        moment, _, serial = str(parts.headers[ARRIVAL]).partition(" ")
        return datetime.fromisoformat(moment).timestamp(), int(serial) if serial else math.inf
    except (KeyError, ValueError):
        return failed_at(parts), math.inf


class StoredQueue:
    """On kombu's public API. The subclasses know their broker."""

    def __init__(self, channel: Any, queue: Any) -> None:
        self._channel = channel
        self._queue = queue
        self.name: str = queue.name
        #: Told how many more messages a pass has read.
        self.on_progress: Callable[[int], object] = lambda count: None

    def declare(self, ttl: float | None) -> None:
        """Make the queue unless it exists, in whatever form."""
        self._queue(self._channel).queue_declare()

    def require(self, name: str, known: Any) -> None:
        """See that a queue to send to exists. ``known`` is the app's description of it, if any."""

    def lifetime(self, ttl: float | None) -> dict[str, Any]:
        """Return the properties with which the broker drops a message after this long."""
        return {}

    def expire(self, is_old: Callable[[Parts], bool]) -> int:
        """Drop the oldest messages, where the broker does not do so itself, and count them."""
        return 0

    def count(self) -> int:
        return int(self._queue(self._channel).queue_declare().message_count)

    def oldest(self) -> float | None:
        """Return when the oldest message failed, if the broker can tell without delivering it."""
        return None

    def read(self) -> Iterable[Parts]:
        """Return every message and leave it there. Unless this is a list, it needs the channel."""
        with self._holding() as held:
            return [parts for _, parts in held]

    def take(self, decide: Callable[[Parts], Fate], limit: int | None) -> int:
        """Give each message its fate, oldest first, and count those that have left."""
        taken = 0
        with self._holding() as held:
            fates = ((tag, fate) for tag, parts in held if (fate := decide(parts)))
            leaving = itertools.islice(fates, limit)
            while chunk := dict(itertools.islice(leaving, CHUNK)):
                self._remove(chunk)
                taken += len(chunk)
        return taken

    def _remove(self, fates: Mapping[Any, Fate]) -> None:
        """However this is interrupted, none leaves before its replacement is confirmed."""
        unsent = [fate for fate in fates.values() if isinstance(fate, Outgoing)]
        try:
            if unsent:
                send(Producer(self._channel, auto_declare=False), unsent)
        finally:
            self._ack([tag for tag, fate in fates.items() if fate not in unsent])

    def _ack(self, tags: list[Any]) -> None:
        for message in tags:
            message.ack()

    @contextlib.contextmanager
    def _holding(self) -> Iterator[Iterable[Stored]]:
        held: dict[Any, Parts] = {}
        try:
            for _ in range(self._most()):
                if not (raw := self._channel.basic_get(self.name)):
                    break
                message = self._channel.message_to_python(raw)
                held[message] = RawMessage.from_kombu(message).parts()
                self.on_progress(1)
            yield in_order(held.items())
        finally:
            self._give_back([each for each in held.items() if not each[0].acknowledged])

    def _give_back(self, held: list[Stored]) -> None:
        for message, _ in held:
            message.requeue()

    def _most(self) -> int:
        """A count may lag, and a queue that keeps filling must not keep a pass from ending."""
        return 2 * self.count() + 1000

    def _wait_for(self, lock: Callable[[], object]) -> None:
        deadline = time.monotonic() + _PATIENCE
        while not lock():
            if time.monotonic() > deadline:
                raise Refused(f"Another command is still going through {self.name}")
            time.sleep(0.05)


def outgoing(parts: Parts, queue: str) -> Outgoing:
    return copy_to("", queue, parts, {}, confirms.TIMEOUT)


class KafkaQueue(StoredQueue):
    def _holding(self) -> NoReturn:
        raise Refused(
            "Kafka cannot remove one message and keep those before it, so its dead letters cannot "
            f"be listed, replayed or purged. Read the topic {self.name} with Kafka's own tools, or "
            f"run its letters with: celery worker -Q {self.name}"
        )
