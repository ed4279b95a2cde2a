"""The notes of ``core.history`` on RabbitMQ, which has nothing but queues to keep them in.

Each write is one message in the queue ``<task>.crashes``, with the format's version in a header. A
reader takes them all, lets later ones override earlier ones, and puts them back. The queue drops
its oldest messages, and disappears when it has not been used for a day.
"""

import contextlib
import json
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import amqp

from ..base import NOTES_LAST, PATIENCE, NotesRefused

_VERSION = {"x-batches-notes": 1}
_ARGUMENTS = {
    "x-queue-type": "classic",  # a quorum queue would drop what has been read 20 times
    "x-expires": NOTES_LAST * 1000,
    "x-message-ttl": NOTES_LAST * 1000,
    "x-max-length": 1000,
    "x-max-length-bytes": 4_000_000,
}
#: Seconds after which an unused connection is not trusted, for it has no heartbeats.
_IDLE = 10


class AmqpCrashLog:
    drops_notes = True

    def __init__(self, connect: Callable[[], Any]) -> None:
        self._connect = connect
        self._channel: Any = None
        self._used = 0.0
        self._declared: set[str] = set()
        #: What was last read for each task, and until when that will do.
        self._cache: dict[str, tuple[float, dict[str, Any]]] = {}

    def read(self, task: str, fingerprints: Collection[str]) -> Mapping[str, Any]:
        began = time.monotonic()
        if not (fingerprints or self._exists(task)):
            return {}
        # Waits alone are asked for when a partition has just changed hands.
        if not fingerprints or began >= self._cache.get(task, (0, {}))[0]:
            notes: dict[str, Any] = {}
            with self._open(task) as (channel, queue):
                for message in _look_at_all(channel.connection, queue):
                    if (message.headers or {}).items() >= _VERSION.items():
                        notes.update(json.loads(message.body))
            now = time.monotonic()
            self._cache[task] = now + 4 * (now - began), notes  # a long log is read less often
        return self._cache[task][1]

    def write(self, task: str, notes: Mapping[str, Any]) -> None:
        with self._open(task) as (channel, queue):
            message = amqp.Message(json.dumps(notes), application_headers=_VERSION)
            channel.basic_publish_confirm(message, routing_key=queue, timeout=PATIENCE)
        if task in self._cache:
            self._cache[task][1].update(notes)

    def close_if_idle(self) -> None:
        if self._channel and time.monotonic() > self._used + _IDLE:
            self.close()

    def close(self) -> None:
        channel = self._channel
        self._channel = None
        self._declared.clear()
        self._cache.clear()
        if channel and (connection := channel.connection):
            with contextlib.suppress(Exception):  # the answer is not worth waiting for
                connection.send_method(amqp.spec.Connection.Close, "BsBB", (200, "", 0, 0))
            connection.collect()

    def _exists(self, task: str) -> bool:
        self._channel = self._channel or self._connect().channel()
        self._used = time.monotonic()
        try:
            self._channel.queue_declare(f"{task}.crashes", passive=True)
        except (amqp.NotFound, amqp.AccessRefused):
            return False
        except Exception:
            self.close()
            raise
        return True

    @contextlib.contextmanager
    def _open(self, task: str) -> Iterator[tuple[Any, str]]:
        queue = f"{task}.crashes"
        try:
            self._channel = self._channel or self._connect().channel()
            if queue not in self._declared:
                options = {"durable": True, "auto_delete": False, "arguments": _ARGUMENTS}
                self._channel.queue_declare(queue, **options)
                self._declared.add(queue)
            yield self._channel, queue
        except Exception as exc:
            self.close()
            if isinstance(exc, (amqp.AccessRefused, amqp.PreconditionFailed)):
                raise NotesRefused(exc.reply_text) from exc
            raise
        self._used = time.monotonic()


def _look_at_all(connection: Any, queue: str) -> list[Any]:
    """Two readers at once would each see a part, so they take turns."""
    messages: list[Any] = []
    channel = connection.channel()
    deadline = time.monotonic() + 1
    while True:
        try:
            tag = channel.basic_consume(queue, exclusive=True, callback=messages.append)
            break
        except amqp.AccessRefused as exc:
            if "exclusive" not in exc.reply_text:
                raise
            if time.monotonic() > deadline:
                raise TimeoutError(f"Another worker is reading {queue}") from exc
            time.sleep(0.01)
    while channel.queue_declare(queue, passive=True).message_count:
        pass  # the messages come in while it waits for the count
    channel.basic_cancel(tag)  # the count can overtake the last of them, and this answer cannot
    channel.close()
    return messages
