"""Which Redis queues may deliver now, and when the script is to ask them.

kombu has one prefetch for all queues. Here each queue opens and closes by itself: one with batch
tasks while they have room, any other while Celery's prefetch allows.

kombu's BRPOP is kept from starting. What that pops is nowhere until the worker has recorded it, so
a crash or a broken connection can lose it.
"""

import time
from collections.abc import Callable
from typing import Any

from ...compat import hooks
from ...core.chunks import CHUNK
from ...core.polling import PollPolicy
from ...core.registry import Delivery
from ..base import Host
from .store import RedisStore
from .tracking import Tracking, unwatch


class Fetcher:
    def __init__(self, host: Host, channel: Any, store: Callable[[], RedisStore]) -> None:
        self._host = host
        self._budget = host.budget
        self._hub = host.consumer.hub
        self._channel = channel
        self._qos = channel.qos
        self._cycle = channel.connection.cycle
        self._turns = channel._queue_cycle
        self._store = store
        self._policy = PollPolicy(time.monotonic())
        #: The tag of each queue's latest message for a task that is not ours.
        self._foreign: dict[str, str] = {}
        #: The latest one for an ordinary task that is.
        self._ordinary: dict[str | None, Delivery] = {}
        #: The partitions that are consumed: their tokens, and in their turns, their tasks.
        self.partitions: dict[str, str] = {}
        self._tasks: dict[str, str] = {}
        self._partitions_first = False
        self._tracking: Tracking | None = None
        self._can_track = True
        self._stopped = False

        self._kombu_allows = channel.qos.can_consume
        # While this is false, kombu before 5.7 spins on a socket that has something to read.
        hooks.REDIS_CAN_CONSUME.replace(channel.qos, lambda: True)
        hooks.REDIS_BRPOP.wrap(self._cycle, self._instead_of_brpop)

    def add_partition(self, queue: str, task: str, token: str) -> None:
        self.partitions[queue] = token
        self._tasks[queue] = task

    def remove_partition(self, queue: str) -> None:
        self.partitions.pop(queue, None)
        self._tasks.pop(queue, None)

    def on_foreign(self, queue: str, tag: str) -> None:
        self._foreign[queue] = tag

    def on_ours(self, delivery: Delivery) -> None:
        if delivery.task not in self._budget.tasks:
            self._ordinary[delivery.queue] = delivery

    def on_ack(self) -> None:
        self._policy.on_ack(time.monotonic())

    def poll_limits(self) -> dict[str, int]:
        """If it is time to poll, say how much each open queue may give, in their order."""
        now = time.monotonic()
        queues = self._open()
        if self._policy.is_due(now, queues):
            self._track()
            return queues
        if not queues:
            self._policy.on_closed(now)
        # Without an event loop, nothing tells us when one of Celery's own acks opens a queue.
        if queues or self._hub is None:
            self._host.wake_at(self._policy.next_poll)
        return {}

    def on_poll(self, queues: list[str], source: str | None, more: bool) -> None:
        """Note which of the queues gave messages, if any, and whether more are waiting."""
        self._policy.on_poll(time.monotonic(), queues, source is not None, more)
        if source is not None:
            self._partitions_first = source not in self.partitions
            if self._partitions_first:
                self._turns.rotate(source)
            else:
                self._tasks[source] = self._tasks.pop(source)
        if more:
            self._host.wake()
        else:
            self._host.wake_at(self._policy.next_poll)

    def stop(self) -> None:
        self._stopped = True
        if self._tracking:
            self._tracking.close()

    def _track(self) -> None:
        """Ask for notices, and again if they have stopped, as when a connection went silent."""
        policy = self._policy
        if self._tracking and policy.missed > 1:
            self._tracking.close()
        if self._can_track and not (self._tracking and self._tracking.is_open):
            policy.missed = 0
            connection = self._store().track()
            policy.is_tracked = self._can_track = connection is not None
            if connection:
                self._tracking = Tracking(connection, self._cycle, self._hub, self._on_notice)

    def _on_notice(self) -> None:
        self._policy.on_notice(time.monotonic())
        self._host.wake()

    def _spare(self) -> int:
        """Count what is left of Celery's prefetch."""
        if not self._kombu_allows():
            return 0
        spare = self._qos.can_consume_max_estimate()
        return CHUNK if spare is None else max(int(spare) - self._budget.within_prefetch(), 0)

    def _room(self, queue: str) -> int:
        if queue not in self._budget.queues:
            return 0
        return self._budget.room(queue) if self._budget.automatic else self._spare()

    def _open(self) -> dict[str, int]:
        """Return how much each open queue may give."""
        if self._stopped:
            return {}
        spare = self._spare() > 0

        def limit(queue: str) -> int:
            return max(self._room(queue), 1) if self._is_open(queue, spare) else 0

        queues = self._turns.consume(len(self._channel.active_queues))
        plain = {queue: count for queue in queues if (count := limit(queue))}
        # A task's partitions share its room, so one of them is asked for all.
        one_of_each = dict(zip(self._tasks.values(), self._tasks, strict=True))
        limits = {task: limit(queue) for task, queue in one_of_each.items()}
        partitions = {queue: limits[task] for queue, task in self._tasks.items() if limits[task]}
        return partitions | plain if self._partitions_first else plain | partitions

    def _is_open(self, queue: str, spare: bool) -> bool:
        if not (self._budget.automatic and queue in self._budget.queues):
            return spare
        # A mixed queue goes on past Celery's prefetch only as far as its next ordinary task.
        return self._budget.room(queue) > 0 and (spare or not self._holds_ordinary(queue))

    def _holds_ordinary(self, queue: str) -> bool:
        tag = self._foreign.get(queue)
        if tag in self._qos._delivered and tag not in self._qos._dirty:
            return True
        ours = self._ordinary.get(queue)
        return bool(ours and ours.claimed)

    def _instead_of_brpop(self, start_brpop: Callable[[Any], None], channel: Any) -> None:
        """kombu calls this in each round of its loop, and so after each of Celery's own acks."""
        if channel is not self._channel:
            start_brpop(channel)
            return
        # A BRPOP may be open from before we came, as from mingle. Once that has ended, nobody uses
        # its connection, and Redis's closing it as idle would make the worker reconnect.
        if not channel._in_poll:
            socket = self._cycle._chan_to_sock.pop((channel, channel.client, "BRPOP"), None)
            if socket:
                unwatch(socket.fileno(), self._cycle, self._hub)
        if self._policy.is_due(time.monotonic(), self._open()):
            self._host.wake()
