"""A queue that no worker consumes, as dead letters have: make it, count it and go through it."""

import logging
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import amqp
from kombu.utils.json import loads

from ..message import Parts, RawMessage

logger = logging.getLogger(__name__)

#: A message, with a function that removes it.
Stored = tuple[Parts, Callable[[], object]]


class Refused(Exception):
    """The broker will never take messages for this queue, as it is set up."""


class StoredQueue:
    """On kombu's public API. The subclasses know their broker."""

    def __init__(self, channel: Any, queue: Any) -> None:
        self._channel = channel
        self._queue = queue
        self.name = queue.name

    def declare(self, ttl: float | None) -> None:
        """Make the queue unless it exists, in whatever form."""
        self._queue(self._channel).queue_declare()

    def lifetime(self, ttl: float | None) -> dict[str, Any]:
        """Return the properties with which the broker drops a message after this long."""
        return {}

    def expire(self, is_old: Callable[[Parts], bool]) -> int:
        """Drop the oldest messages, where the broker does not do so itself, and count them."""
        return 0

    def count(self) -> int:
        return int(self._queue(self._channel).queue_declare().message_count)

    def messages(self) -> Iterator[Stored]:
        """Those that are not removed stay, however this is interrupted."""
        # What is not acked returns when the channel closes.
        while raw := self._channel.basic_get(self.name):
            message = self._channel.message_to_python(raw)
            yield RawMessage.from_kombu(message).parts(), message.ack


class _AmqpQueue(StoredQueue):
    def declare(self, ttl: float | None) -> None:
        try:
            try:  # declaring it outright would fail if an operator has given it other arguments
                self.count()
            except amqp.NotFound:
                super().declare(ttl)
        except amqp.AccessRefused as exc:
            raise Refused(exc.reply_text) from exc

    def lifetime(self, ttl: float | None) -> dict[str, Any]:
        # On the message, for a queue's arguments can never be changed.
        return {"expiration": str(int(ttl * 1000))} if ttl else {}

    def count(self) -> int:
        return int(self._channel.queue_declare(self.name, passive=True).message_count)


class _RedisQueue(StoredQueue):
    def __init__(self, channel: Any, queue: Any) -> None:
        import redis

        super().__init__(channel, queue)
        self._error = redis.ResponseError
        self._client: Any = redis.Redis(connection_pool=channel.pool)
        lists = (channel._q_for_pri(self.name, step) for step in channel.priority_steps)
        self._keys = [channel.global_keyprefix + key for key in lists]

    def declare(self, ttl: float | None) -> None:
        """A list needs no declaring, and a full Redis would refuse kombu's."""
        try:
            self._client.llen(self._keys[0])
        except self._error as exc:
            if re.search("permission|MOVED", f"{type(exc).__name__} {exc}", re.IGNORECASE):
                raise Refused(str(exc)) from exc
            raise

    def expire(self, is_old: Callable[[Parts], bool]) -> int:
        """An expiry on the list itself would let a ``volatile`` policy evict it."""
        dropped = 0
        for key in self._keys:
            for parts, remove in self._in_list(key):
                if not is_old(parts):
                    break
                remove()
                dropped += 1
        return dropped

    def count(self) -> int:
        return sum(map(self._client.llen, self._keys))

    def messages(self) -> Iterator[Stored]:
        for key in self._keys:
            yield from self._in_list(key)

    def _in_list(self, key: str) -> Iterator[Stored]:
        """kombu would pop a message before it has recorded it. This only looks."""
        removed = []

        def remove(envelope: bytes) -> None:
            removed.append(self._client.lrem(key, -1, envelope))

        place = -1
        while envelope := self._client.lindex(key, place):
            removed.clear()
            message = self._channel.message_to_python(loads(envelope))
            yield RawMessage.from_kombu(message).parts(), partial(remove, envelope)
            place -= not removed


class _SqsQueue(StoredQueue):
    #: The limits of a queue's retention, and what it is unless it has been set, in seconds.
    _SHORTEST = 60
    _LONGEST = 14 * 86400
    _UNSET = 4 * 86400
    _RETENTION = "MessageRetentionPeriod"

    def declare(self, ttl: float | None) -> None:
        from botocore.exceptions import ClientError
        from kombu.transport.SQS import UndefinedQueueException

        try:
            url = self._channel._new_queue(self.name)
        except UndefinedQueueException as exc:
            raise Refused(str(exc)) from exc
        except ClientError as exc:
            if re.search("AccessDenied|InvalidParameter", exc.response["Error"]["Code"]):
                raise Refused(str(exc)) from exc
            raise
        wanted = int(min(max(ttl or self._LONGEST, self._SHORTEST), self._LONGEST))
        client = self._channel.sqs(queue=self._channel.canonical_queue_name(self.name))
        try:
            reply = client.get_queue_attributes(QueueUrl=url, AttributeNames=[self._RETENTION])
            if int(reply["Attributes"][self._RETENTION]) == self._UNSET != wanted:
                client.set_queue_attributes(QueueUrl=url, Attributes={self._RETENTION: str(wanted)})
        except ClientError as exc:
            text = "SQS may drop the dead letters in %s after 4 days. Set its retention: %s"
            logger.warning(text, self.name, exc)

    def count(self) -> int:
        return int(self._channel._size(self.name))


def stored_queue(channel: Any, queue: Any) -> StoredQueue:
    if isinstance(channel, amqp.Channel):
        return _AmqpQueue(channel, queue)
    kinds = {"kombu.transport.redis": _RedisQueue, "kombu.transport.SQS": _SqsQueue}
    modules = (cls.__module__ for cls in type(channel).__mro__)
    return next((kinds[each] for each in modules if each in kinds), StoredQueue)(channel, queue)
