"""Which Redis queues may deliver now, and whether by BRPOP or in bulk.

kombu has one prefetch for all queues. Here each queue opens and closes by itself: one with batch
tasks while they have room, any other while Celery's prefetch allows. Until the first message for
a task of ours, kombu's own answer stands.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..core.chunks import CHUNK
from ..core.inflight import Delivery
from .generic import Host
from .redis_store import NAMESPACE


class Gate:
    def __init__(
        self, host: Host, channel: Any, name: str, interrupt: Callable[[str], None]
    ) -> None:
        self._host, self._allowance, self._channel = host, host.allowance, channel
        self._engaged = self._shut = False
        #: The tag of each queue's latest message for a task that is not ours.
        self._foreign: dict[str, str] = {}
        #: The latest one for an ordinary task that is.
        self._single: dict[str, Delivery] = {}

        # A BRPOP that leaves a queue out would keep it waiting for a second after it opens. So
        # it also listens on a private list, and a push to that ends it.
        self._bell = f"{NAMESPACE}:wake:{name}"
        self._ring = interrupt
        self._listening: list[str] = []
        # kombu takes what follows the last ``sep`` for a priority, and that may be set to ":".
        channel.connection._callbacks[self._bell.rsplit(channel.sep, 1)[0]] = lambda payload: None

        #: There may be more messages than the last one taken.
        self._backlog = False
        self._misses = self._skips = 0
        #: The queue whose turn it is: BRPOP has begun it, and the next bulk fetch finishes it.
        self._begun: str | None = None

        self._kombu_allows, self._in_turn = channel.qos.can_consume, channel._queue_cycle.consume
        channel.qos.can_consume, channel._queue_cycle.consume = self._can_consume, self._for_brpop

    def on_foreign(self, queue: str, tag: str) -> None:
        self._foreign[queue] = tag

    def on_ours(self, delivery: Delivery) -> None:
        """Learn that BRPOP has brought a message for a task of ours."""
        self._engaged = True
        if delivery.task not in self._allowance.budgets:
            self._single[delivery.queue or ""] = delivery
        elif self._skips:
            self._skips -= 1
        elif self._host.settings.fast_path:
            self._backlog, self._begun = True, delivery.queue
            self._skips = self._misses = min(2 * self._misses + 1, 31)  # unless it finds any

    def on_bulk(self, taken: int) -> None:
        self._backlog, self._begun = taken > 0, None
        if taken:
            self._skips = self._misses = 0

    def bulk_limits(self) -> dict[str, int]:
        """If it is time for a bulk fetch, say how much each open queue may give, in their order."""
        if self._backlog and not self._channel._in_poll:
            queues = sorted(self._open(), key=lambda queue: queue != self._begun)
            limits = {queue: self._room(queue) for queue in queues}
            if any(limits.values()):
                return limits
        return {}

    def shut(self, interrupt: bool = True) -> None:
        self._shut = True
        if interrupt:
            self._interrupt()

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
        if not (self._engaged or self._shut):
            queues: list[str] = self._in_turn(count)
            return queues
        self._listening = self._open()
        return [self._bell, *self._listening] if self._listening else []

    def _can_consume(self) -> bool:
        """Answer kombu, which asks before it sends a BRPOP and before it reads the reply."""
        if not (self._engaged or self._shut):
            return bool(self._kombu_allows())
        queues = self._open()
        if self._channel._in_poll:
            if any(queue not in self._listening for queue in queues):
                self._interrupt()
            return True  # what it has popped is nowhere else
        if self._backlog and any(map(self._room, queues)):
            self._host.wake()
            return False
        return bool(queues or (self._channel.active_fanout_queues and self._spare()))

    def _interrupt(self) -> None:
        if self._channel._in_poll and self._listening:
            self._listening = []
            self._ring(self._bell)
