"""The tasks that are ours, and for each batch task, its waiting requests and when they may go."""

import math
from collections import Counter, deque
from typing import Any

from celery.worker.request import Request
from kombu.utils.imports import symbol_by_name

from ..core.backoff import Backoff
from ..core.buffer import Buffer, Flush, Limits, Reason
from ..core.inflight import Delivery, State
from ..core.isolation import Search
from ..options import Options

#: Keys that may be filling at once, for each unit of ``worker_prefetch_multiplier``.
_KEYS = 8
#: Half of the largest AMQP prefetch, so that part-filled keys cannot use it all.
_MOST_READY = 32_768


class TaskQueue:
    def __init__(self, consumer: Any, task: Any) -> None:
        self._consumer, self.name = consumer, task.name
        self.buffer: Buffer[Delivery] = Buffer(Limits(1, 0))
        #: Searches for bad requests that have a part ready to run.
        self.searches: deque[Search[Delivery]] = deque()
        #: The requests that failed before they could run.
        self.failed: dict[Delivery, Exception] = {}
        #: For batches and for those, while outcomes cannot be recorded. The same work would spin.
        self.backoff, self.failed_backoff = Backoff(), Backoff()
        #: A claim for a slot is under way.
        self.claiming = False
        self.own_flush = False
        #: The latest requests that came alone and killed their run. Some brokers do not say
        #: that a message has been delivered before.
        self.lone_suspects: deque[str] = deque(maxlen=1000)
        self.reasons: Counter[str] = Counter()
        self.flushed = 0
        self._warned: set[str] = set()
        self.configure(task, Options.of(task), math.inf)

    def configure(self, task: Any, options: Options, longest_wait: float) -> None:
        self.task, self.options = task, options
        self.request_class = symbol_by_name(task.Request)
        self._given = task.flush_every, task.flush_interval
        keys = _KEYS * (self._consumer.prefetch_multiplier or 4) if options.flush_key else 1
        self.buffer.set_limits(
            Limits(
                options.flush_every,
                min(options.flush_interval, longest_wait),
                options.flush_weight or math.inf,
                max(min(options.flush_every * keys, _MOST_READY), options.flush_every),
            )
        )

    @property
    def is_outdated(self) -> bool:
        return self._given != (self.task.flush_every, self.task.flush_interval)

    @property
    def shows_requests(self) -> bool:
        """Whether the task's own code sees a Celery ``Request`` for each message."""
        return self.own_flush or self.request_class is not Request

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
        return max(due, self.backoff.until)

    def next_event(self, now: float) -> float:
        """Return when the queue next needs a tick."""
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

    def discard(self, delivery: Delivery) -> None:
        self.buffer.discard(delivery)
        self.failed.pop(delivery, None)

    def first_time(self, warning: str) -> bool:
        new = warning not in self._warned
        self._warned.add(warning)
        return new

    def _bucket(self) -> Any:
        consumer = self._consumer
        return None if consumer.disable_rate_limits else consumer.task_buckets[self.name]


class TaskTable(dict[str, Any]):
    """The batch tasks and those with a mixin, by name."""

    def __init__(self) -> None:
        self.options: dict[str, Options] = {}
        self.leases: dict[str, float | None] = {}
        self.queues: dict[str, TaskQueue] = {}
        #: Work that has been acked can be queued again.
        self.can_copy = True

    def add(self, task: Any) -> Options:
        options = self.options[task.name] = Options.of(task)
        self[task.name], self.leases[task.name] = task, options.lease
        return options

    def grace(self, name: str) -> float | None:
        """Return how long a warm shutdown lets a run go on, if it may hand that back."""
        options = self.options[name]
        may = options.reschedule_on_shutdown and (self[name].acks_late or self.can_copy)
        return options.shutdown_grace if may else None

    def needs_copies(self, name: str) -> bool:
        options = self.options[name]
        runs_again = options.reschedule_on_shutdown or options.isolate_failures
        return bool(options.lease or (runs_again and not self[name].acks_late))
