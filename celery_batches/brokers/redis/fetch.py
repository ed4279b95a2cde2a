"""Which Redis queues may deliver now, and what the blocking connection waits in meanwhile.

kombu has one prefetch for all queues. Here each queue opens and closes by itself: one with batch
tasks while they have room, any other while Celery's prefetch allows. ``core.polling`` decides
between BRPOP and our script.
"""

import time
from collections.abc import Callable
from typing import Any

from ...compat import hooks
from ...core.chunks import CHUNK
from ...core.polling import Command, Mode, PollPolicy
from ...core.registry import Delivery
from ..base import Host
from .store import RedisStore, wake_key
from .tracking import Tracking


class Fetcher:
    def __init__(
        self, host: Host, consumer: Any, name: str, store: Callable[[], RedisStore]
    ) -> None:
        self._host, self._budget, self._consumer = host, host.budget, consumer
        self._channel = channel = consumer.channel
        self._policy = PollPolicy(time.monotonic())
        #: The tag of each queue's latest message for a task that is not ours.
        self._foreign: dict[str, str] = {}
        #: The latest one for an ordinary task that is.
        self._ordinary: dict[str, Delivery] = {}
        self._store = store
        self._tracking: Tracking | None = None
        self._can_track = True
        self._listening: list[str] = []

        # A BRPOP that leaves a queue out would keep it waiting for a second after it opens. So
        # it also listens on a private list, and a push to that ends it.
        self._wake_key = wake_key(channel, name)
        # kombu takes what follows the last ``sep`` for a priority, and that may be set to ":".
        channel.connection._callbacks[self._wake_key.rsplit(channel.sep, 1)[0]] = lambda _: None

        self._kombu_allows, self._in_order = channel.qos.can_consume, channel._queue_cycle.consume
        hooks.REDIS_CAN_CONSUME.replace(channel.qos, self._can_consume)
        hooks.REDIS_QUEUES.replace(channel._queue_cycle, self._for_brpop)
        hooks.REDIS_START.wrap(channel, self._start_command)

    def on_foreign(self, queue: str, tag: str) -> None:
        self._foreign[queue] = tag

    def on_ours(self, delivery: Delivery | None = None) -> None:
        self._policy.on_message(self._update())
        if self._policy.may_pop:
            self._host.wake()  # it came by BRPOP, so begin to poll
        if delivery and delivery.task not in self._budget.tasks:
            self._ordinary[delivery.queue or ""] = delivery

    def poll_limits(self) -> dict[str, int]:
        """If it is time to poll, say how much each open queue may give, in their order."""
        now, policy = self._update(), self._policy
        if any(self._budget.room(queue) <= 0 for queue in self._budget.queues):
            policy.on_message(now)
        if policy.mode(now) is not Mode.POLL or policy.may_pop:
            return {}
        queues = self._open()
        if policy.poll_is_due(now, queues):
            self._track()
            return {queue: max(self._room(queue), 1) for queue in queues}
        if queues:
            self._host.wake_at(policy.next_poll)
        else:
            policy.on_closed(now)
            if self._host.consumer.hub is None:  # there, nothing tells of Celery's own acks
                self._host.wake_at(policy.next_poll)
        return {}

    def on_poll(self, queues: list[str], taken: bool, more: bool) -> None:
        self._policy.on_poll(time.monotonic(), queues, taken, more)
        if more:
            self._host.wake()
        else:
            self._host.wake_at(self._policy.next_poll)

    def stop(self, interrupt: bool = True) -> None:
        self._policy.stop()
        if self._tracking:
            self._tracking.close()
        if interrupt and self._policy.should_interrupt(self._update(), ()):
            self._store().interrupt(self._wake_key)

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
                cycle, hub = self._channel.connection.cycle, self._host.consumer.hub
                self._tracking = Tracking(connection, cycle, hub, self._on_notice)

    def _on_notice(self) -> None:
        self._policy.on_notice(time.monotonic())
        self._host.wake()

    def _update(self) -> float:
        """Tell the policy how things stand, and return the time."""
        policy, host = self._policy, self._host
        policy.can_poll = host.settings.fast_path and not any(
            queue.no_ack for queue in self._consumer.queues
        )
        policy.must_poll = any(host.leases.values())
        policy.on_connection(bool(self._channel._in_poll))
        return time.monotonic()

    def _spare(self) -> int:
        """Count what is left of Celery's prefetch."""
        if not self._kombu_allows():
            return 0
        spare = self._channel.qos.can_consume_max_estimate()
        return CHUNK if spare is None else max(int(spare) - self._budget.within_prefetch(), 0)

    def _room(self, queue: str) -> int:
        if queue not in self._budget.queues:
            return 0
        return self._budget.room(queue) if self._budget.automatic else self._spare()

    def _open(self) -> list[str]:
        spare = self._spare() > 0
        queues = self._in_order(len(self._channel.active_queues))
        return [queue for queue in queues if self._is_open(queue, spare)]

    def _is_open(self, queue: str, spare: bool) -> bool:
        if not (self._budget.automatic and queue in self._budget.queues):
            return spare
        # A mixed queue goes on past Celery's prefetch only as far as its next ordinary task.
        return self._budget.room(queue) > 0 and (spare or not self._holds_ordinary(queue))

    def _holds_ordinary(self, queue: str) -> bool:
        qos, tag, ours = self._channel.qos, self._foreign.get(queue), self._ordinary.get(queue)
        return (tag in qos._delivered and tag not in qos._dirty) or bool(ours and ours.claimed)

    def _can_consume(self) -> bool:
        """Answer kombu, which asks before it sends a command and before it reads the reply."""
        now, policy = self._update(), self._policy
        mode = policy.mode(now)
        if mode is Mode.KOMBU:
            return bool(self._kombu_allows())
        queues = [] if mode is Mode.STOPPED else self._open()
        if policy.should_interrupt(now, queues):
            self._store().interrupt(self._wake_key)
        if policy.poll_is_due(now, queues):
            self._host.wake()
        # What a BRPOP has popped is nowhere else, so its reply is always read.
        if mode is Mode.POLL or self._channel._in_poll:
            return True
        return bool(queues or (self._channel.active_fanout_queues and self._spare()))

    def _start_command(self, start_brpop: Callable[..., None], *args: Any) -> None:
        # If its health check fails, redis-py replaces the socket. kombu would then send a second
        # command, and each reply would be taken for that of the next.
        connection = self._channel.client.connection
        socket = connection._sock
        connection.check_health()
        if connection._sock is not socket:
            self._host.wake()
            return
        self._listening = queues = self._open()
        command = self._policy.start_command(self._update(), queues)
        if command is not Command.NONE:
            start_brpop(*args)

    def _for_brpop(self, count: int) -> list[str]:
        if self._policy.command is Command.KOMBU:
            return list(self._in_order(count))
        return [self._wake_key, *(self._listening if self._policy.may_pop else ())]
