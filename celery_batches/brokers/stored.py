"""Go through the messages of a queue that no worker consumes, and remove some."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from kombu.utils.json import loads

from ..message import Parts, RawMessage


def stored_messages(channel: Any, queue: str) -> Iterator[tuple[Parts, Callable[[], object]]]:
    """Yield each with a function that removes it. The others stay, however this is interrupted."""
    if hasattr(channel, "_q_for_pri"):
        yield from _in_redis(channel, queue)
        return
    while raw := channel.basic_get(queue):  # what is not acked returns when the channel closes
        message = channel.message_to_python(raw)
        yield RawMessage.from_kombu(message).parts(), message.ack


def _in_redis(channel: Any, queue: str) -> Iterator[tuple[Parts, Callable[[], object]]]:
    """kombu would pop a message before it has recorded it. This only looks."""
    import redis

    client: Any = redis.Redis(connection_pool=channel.pool)
    removed = []

    def remove(key: str, envelope: bytes) -> None:
        removed.append(client.lrem(key, -1, envelope))

    for step in channel.priority_steps:
        key, place = channel.global_keyprefix + channel._q_for_pri(queue, step), -1
        while envelope := client.lindex(key, place):
            removed.clear()
            message = channel.message_to_python(loads(envelope))
            yield RawMessage.from_kombu(message).parts(), partial(remove, key, envelope)
            place -= not removed
