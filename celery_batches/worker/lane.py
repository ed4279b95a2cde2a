"""One batch task's waiting requests, and when the next batch of them may go."""

from __future__ import annotations

import math
from collections import Counter, deque
from typing import Any

from celery.worker.request import Request
from kombu.utils.imports import symbol_by_name

from ..core.buffer import Buffer, Flush, Limits, Reason
from ..core.inflight import Delivery, State
from ..core.isolation import Search
from ..options import Options

#: Keys that may be filling at once, for each unit of ``worker_prefetch_multiplier``.
_KEYS = 8
#: Half of the largest AMQP prefetch, so that part-filled keys cannot use it all.
_MOST_READY = 32_768
_LONGEST_REST = 30


class Lane:
    def __init__(self, consumer: Any, task: Any, options: Options, own_flush: bool) -> None:
        self._consumer = consumer
        self.buffer: Buffer[Delivery] = Buffer(Limits(1, 0))
        #: Searches for bad requests that have a part ready to run.
        self.searches: deque[Search[Delivery]] = deque()
        #: A claim for a slot is under way.
        self.claiming = False
        self.warned: set[str] = set()
        #: The latest requests that came alone and killed their run. Some brokers do not say
        #: that a message has been delivered before.
        self.lone_suspects: deque[str] = deque(maxlen=1000)
        self.reasons: Counter[str] = Counter()
        self.flushed = 0
        self._rest = self._rest_until = 0.0
        self.configure(task, options, own_flush)

    def configure(
        self, task: Any, options: Options, own_flush: bool, longest_wait: float = math.inf
    ) -> None:
        self.task, self.options, self.own_flush = task, options, own_flush
        self.request_class = symbol_by_name(task.Request)
        #: The user's code will see a ``Request`` for each message.
        self.needs_requests = own_flush or self.request_class is not Request
        self.given = task.flush_every, task.flush_interval
        keys = _KEYS * (self._consumer.prefetch_multiplier or 4) if options.flush_key else 1
        self.buffer.set_limits(
            Limits(
                options.flush_every,
                min(options.flush_interval, longest_wait),
                options.flush_weight or math.inf,
                max(min(options.flush_every * keys, _MOST_READY), options.flush_every),
            )
        )

    def budget(self, slots: int) -> int:
        """Count the requests needed to have a batch in every slot, and the next one filling."""
        return self.options.flush_every * slots + int(self.buffer.limits.room)

    def backlog(self, now: float) -> int:
        """Estimate how many batches could start now."""
        if self.next_flush(now) > now:
            return 0
        return max(len(self.searches) + len(self.buffer) // self.options.flush_every, 1)

    def next_flush(self, now: float) -> float:
        due = -math.inf if self.searches else self.buffer.next_flush()
        if due <= now and (bucket := self._bucket()) and (wait := bucket.expected_time(1)):
            due = now + wait
        return max(due, self._rest_until)

    def next_event(self, now: float) -> float:
        """Return when the lane next needs a turn."""
        return min(self.buffer.next_eta(), math.inf if self.claiming else self.next_flush(now))

    def take(self, now: float) -> tuple[Flush[Delivery], Search[Delivery] | None] | None:
        """Remove and return the next batch, with the search that it is a part of."""
        if self.next_flush(now) > now or ((bucket := self._bucket()) and not bucket.can_consume(1)):
            return None
        if self.searches:
            search = self.searches.popleft()
            part = [delivery for delivery in search.take() if delivery.state is State.READY]
            return Flush(part, Reason.ISOLATION, 0), search
        flush = self.buffer.take(now)
        return (flush, None) if flush else None

    def resume(self, search: Search[Delivery] | None) -> None:
        if search:
            self.searches.append(search)

    def rest(self, now: float, needed: bool) -> None:
        """Back off while outcomes cannot be recorded, or the same work would spin."""
        self._rest = min(2 * self._rest or 1, _LONGEST_REST) if needed else 0
        self._rest_until = now + self._rest

    def first_time(self, warning: str) -> bool:
        new = warning not in self.warned
        self.warned.add(warning)
        return new

    def _bucket(self) -> Any:
        consumer = self._consumer
        return None if consumer.disable_rate_limits else consumer.task_buckets[self.task.name]
