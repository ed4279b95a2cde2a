"""Which Redis queues may deliver now, and whether by BRPOP or by our script.

kombu has one prefetch for all queues. Here each queue opens and closes by itself: one with batch
tasks while they have room, any other while Celery's prefetch allows.

What BRPOP pops is nowhere until the worker has recorded it, so a crash or a broken connection
can lose it. The script takes and records in one step, but cannot wait, so it has to poll. It is
used while messages for our tasks keep coming, and always on a worker that has a task with a lease.
Until either is so, kombu is left to itself.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import Any

from ..core.chunks import CHUNK
from ..core.inflight import Delivery
from .generic import Host
from .redis_store import NAMESPACE

#: Seconds without a message for our tasks after which BRPOP takes over.
_LINGER = 1
#: The pause between polls grows from the first to the second while there is nothing to take.
_PAUSES = 0.01, 0.2


class Gate:
    def __init__(
        self, host: Host, consumer: Any, name: str, interrupt: Callable[[str], None]
    ) -> None:
        self._host, self._allowance = host, host.allowance
        self._consumer, self._channel = consumer, consumer.channel
        channel = consumer.channel
        self._shut = False
        #: The tag of each queue's latest message for a task that is not ours.
        self._foreign: dict[str, str] = {}
        #: The latest one for an ordinary task that is.
        self._single: dict[str, Delivery] = {}
        #: Whether the bell would end the latest BRPOP: not one of kombu's own, nor a second time.
        self._can_ring = False
        #: The queues of the latest BRPOP of ours, and of the latest poll.
        self._listening: list[str] = []
        self._polled: list[str] = []
        self._backlog = False
        self._last_ours = self._next_poll = -math.inf
        self._last_taken = time.monotonic()

        # A BRPOP that leaves a queue out would keep it waiting for a second after it opens. So
        # it also listens on a private list, and a push to that ends it. While we poll it listens
        # on that alone: kombu before 5.7 spins if an unused connection is closed.
        self._bell = f"{NAMESPACE}:wake:{name}"
        self._ring = interrupt
        # kombu takes what follows the last ``sep`` for a priority, and that may be set to ":".
        channel.connection._callbacks[self._bell.rsplit(channel.sep, 1)[0]] = lambda payload: None

        self._kombu_allows, self._in_turn = channel.qos.can_consume, channel._queue_cycle.consume
        channel.qos.can_consume, channel._queue_cycle.consume = self._can_consume, self._for_brpop

    def on_foreign(self, queue: str, tag: str) -> None:
        self._foreign[queue] = tag

    def on_ours(self, delivery: Delivery | None = None) -> None:
        self._last_ours = time.monotonic()
        if not self._on_bell_alone() and self._polling():
            self._host.wake()  # it came by BRPOP, so begin to poll
        if delivery and delivery.task not in self._allowance.budgets:
            self._single[delivery.queue or ""] = delivery

    def poll_limits(self) -> dict[str, int]:
        """If it is time to poll, say how much each open queue may give, in their order."""
        now = time.monotonic()
        if any(self._allowance.room(queue) <= 0 for queue in self._allowance.queues):
            self._last_ours = now  # they have stopped coming only for lack of room
        if not self._polling() or self._brpop_is_open():
            return {}
        queues = self._open()
        due, self._polled = self._poll_is_due(queues), queues
        if not queues:
            if self._host.consumer.hub is None:  # there, nothing tells of Celery's own acks
                self._pause(now)
            return {}
        if not due:
            self._host.wake_at(self._next_poll)
            return {}
        return {queue: max(self._room(queue), 1) for queue in queues}

    def on_poll(self, taken: bool, more: bool) -> None:
        now, self._backlog = time.monotonic(), more
        if taken:
            self._last_taken = now
        if more:
            self._next_poll = now
            self._host.wake()
        else:
            self._pause(now)

    def shut(self, interrupt: bool = True) -> None:
        self._shut = True
        if interrupt:
            self._interrupt()

    def _pause(self, now: float) -> None:
        self._next_poll = now + min(max((now - self._last_taken) / 8, _PAUSES[0]), _PAUSES[1])
        self._host.wake_at(self._next_poll)

    def _engaged(self) -> bool:
        return self._shut or self._last_ours > -math.inf or self._polling()

    def _polling(self) -> bool:
        flowing = self._backlog or time.monotonic() < self._last_ours + _LINGER
        wanted = flowing or any(self._host.leases.values())
        if self._shut or not (wanted and self._host.settings.fast_path):
            return False
        return not any(queue.no_ack for queue in self._consumer.queues)

    def _poll_is_due(self, queues: list[str]) -> bool:
        """The pause is cut short for a queue that has opened since the latest poll."""
        paused = time.monotonic() < self._next_poll and set(queues) <= set(self._polled)
        return bool(queues) and not paused

    def _brpop_is_open(self) -> bool:
        """Say whether a BRPOP may yet bring a message, which a poll would overtake."""
        return bool(self._channel._in_poll) and not self._on_bell_alone()

    def _on_bell_alone(self) -> bool:
        return self._can_ring and not self._listening

    def _spare(self) -> int:
        """Count what is left of Celery's prefetch."""
        if not self._kombu_allows():
            return 0
        spare = self._channel.qos.can_consume_max_estimate()
        return CHUNK if spare is None else max(int(spare) - self._allowance.charged(), 0)

    def _room(self, queue: str) -> int:
        if queue not in self._allowance.queues:
            return 0
        return self._allowance.room(queue) if self._allowance.automatic else self._spare()

    def _open(self) -> list[str]:
        if self._shut:
            return []
        spare = self._spare() > 0
        queues = self._in_turn(len(self._channel.active_queues))
        return [queue for queue in queues if self._is_open(queue, spare)]

    def _is_open(self, queue: str, spare: bool) -> bool:
        if not (self._allowance.automatic and queue in self._allowance.queues):
            return spare
        # A mixed queue goes on past Celery's prefetch only as far as its next ordinary task.
        return self._allowance.room(queue) > 0 and (spare or not self._holds_ordinary(queue))

    def _holds_ordinary(self, queue: str) -> bool:
        qos, tag, single = self._channel.qos, self._foreign.get(queue), self._single.get(queue)
        return (tag in qos._delivered and tag not in qos._dirty) or bool(single and single.claimed)

    def _for_brpop(self, count: int) -> list[str]:
        if not self._engaged():
            queues: list[str] = self._in_turn(count)
            return queues
        self._listening = [] if self._polling() else self._open()
        self._can_ring = True
        return [] if self._shut else [self._bell, *self._listening]

    def _can_consume(self) -> bool:
        """Answer kombu, which asks before it sends a BRPOP and before it reads the reply."""
        if not self._engaged():
            return bool(self._kombu_allows())
        queues = self._open()
        if self._polling():
            if self._brpop_is_open():
                self._interrupt()
            elif self._poll_is_due(queues):
                self._host.wake()
            return True
        if self._channel._in_poll:
            if not set(queues) <= set(self._listening):
                self._interrupt()
            return True  # what it has popped is nowhere else
        return bool(queues or (self._channel.active_fanout_queues and self._spare()))

    def _interrupt(self) -> None:
        if self._channel._in_poll and self._can_ring:
            self._can_ring = False
            self._ring(self._bell)
