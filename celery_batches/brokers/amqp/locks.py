"""The locks of a task's partitions on RabbitMQ. All end with the consumer's connection.

A lock is an exclusive queue, ``<name>.lock``. The workers are counted as the consumers of the
queue ``<task>.workers``, which never has a message. Nothing is published, so alarms do no harm.

Each partition is consumed on a channel of its own, whose closing returns all its messages. It has a
single active consumer, so the next owner gets nothing until they are back. That alone would not do
for a lock: a standby takes over whenever the owner changes its prefetch. And a quorum queue's own
hand-over, by priority, stops all keys for as long as one of them is paused.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import amqp
from kombu import Queue

from ...compat.types import Connection
from ...core.partitions import Partition, Roll, queue_name
from .windows import Windows


class AmqpLocks:
    def __init__(
        self, task: str, connection: Connection, windows: Windows, queue: Callable[[int], Any]
    ) -> None:
        self._task = task
        self._workers = f"{task}.workers"
        self._amqp = connection.connection
        self._windows = windows
        self._queue = queue
        #: The channel on which this worker is counted.
        self._presence: Any = None

    @functools.cached_property
    def _channel(self) -> Any:
        """A refusal closes its channel, so this one has no consumer. py-amqp opens it again."""
        return self._amqp.channel()

    @contextlib.contextmanager
    def _call(self) -> Iterator[None]:
        try:
            yield
        except amqp.NotFound as exc:  # it was deleted, and a new connection declares it again
            raise amqp.RecoverableConnectionError(exc.reply_text) from exc

    def prepare(self, count: int) -> int:
        with self._call():
            if not (count or self._exists(self._workers)):  # a queue of that name is the user's
                return 0
            kind = self._queue(0).queue_arguments.get("x-queue-type")
            workers = Queue(self._workers, queue_arguments={"x-queue-type": kind} if kind else None)
            for queue in workers, *map(self._queue, range(count)):
                with contextlib.suppress(amqp.PreconditionFailed):  # it has older arguments
                    queue(self._channel).queue_declare()
            beyond = itertools.count(count)
            return next(n for n in beyond if not self._exists(queue_name(self._task, n)))

    def attend(self, is_serving: bool) -> Roll:
        with self._call():
            if is_serving and not self._presence:
                self._presence = self._amqp.channel()
                self._presence.basic_consume(self._workers, no_ack=True, callback=id)
            elif self._presence and not is_serving:
                self._presence.close()
                self._presence = None
            self._windows.catch_up(self._task)
            return Roll(self._channel.queue_declare(self._workers, passive=True).consumer_count)

    def lock(self, name: str) -> bool:
        with self._call(), contextlib.suppress(amqp.ResourceLocked):
            arguments = {"x-queue-type": "classic"}
            self._channel.queue_declare(f"{name}.lock", exclusive=True, arguments=arguments)
            return True
        return False

    def unlock(self, name: str) -> None:
        with self._call():
            self._windows.close(name)
            self._channel.queue_delete(f"{name}.lock")

    def consume(self, partition: Partition) -> None:
        with self._call():
            self._windows.open(partition, self._queue(partition.number))

    def cancel(self, partition: Partition) -> None:
        self._windows.keep(partition.queue)

    def _exists(self, queue: str) -> bool:
        try:
            self._channel.queue_declare(queue, passive=True)
        except (amqp.NotFound, amqp.AccessRefused):
            return False
        return True
