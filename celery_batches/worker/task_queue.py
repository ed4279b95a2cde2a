"""The tasks that are ours, and for each batch task, what the worker keeps beside its schedule."""

import math
from collections import Counter, OrderedDict
from collections.abc import Hashable
from numbers import Real
from typing import Any

from celery.worker.request import Request
from kombu.utils.imports import symbol_by_name

from ..core.backoff import Backoff
from ..core.buffer import DISTINCT, Flush, Limits
from ..core.inflight import Delivery
from ..core.isolation import Search
from ..core.prefetch import Share
from ..core.schedule import Rules, Schedule
from ..options import LIVE, Options
from ..request import Outcome, Status

#: Keys that may be filling at once, for each unit of ``worker_prefetch_multiplier``.
_KEYS = 8
#: Half of the largest AMQP prefetch, so that part-filled keys cannot use it all.
_MOST_READY = 32_768
_MOST_REMEMBERED = 10_000


def limits_of(options: Options, multiplier: int, longest_wait: float = math.inf) -> Limits:
    size = options.flush_every
    keys = _KEYS * (multiplier or 4) if options.flush_key or options.coalesce else 1
    return Limits(
        size,
        min(options.flush_interval, longest_wait),
        options.flush_weight or math.inf,
        max(min(size * keys, _MOST_READY), size),
        math.inf if options.debounce is None else options.debounce,
    )


def rules_of(options: Options) -> Rules:
    most, for_key = options.max_batches or math.inf, options.max_batches_per_key or math.inf
    return Rules(
        most if options.flush_key else min(most, for_key),
        for_key,
        keep_order=bool(options.max_batches_per_key or options.coalesce),
        trials=bool(options.max_crashes and not options.max_batches_per_key),
    )


def reads_requests(options: Options) -> bool:
    """Say whether ``classify`` needs the request."""
    return bool(options.flush_key or options.coalesce or (options.flush_weight and options.weigh))


def classify(options: Options, request: Any, size: int) -> tuple[Hashable, float, Any]:
    """Call the user's functions, and return the request's key, weight and value."""
    if request and request._invalid:
        raise request._invalid
    key = options.flush_key(request) if options.flush_key else None
    value = options.coalesce(request) if options.coalesce else DISTINCT
    hash((key, value))
    if not options.flush_weight:
        return key, 0, value
    weight = options.weigh(request) if options.weigh else size
    if not (isinstance(weight, Real) and 0 <= float(weight) < math.inf):
        raise ValueError(f"weigh must return a number, 0 or more, not {weight!r}")
    return key, float(weight), value


class TaskQueue:
    def __init__(self, consumer: Any, task: Any) -> None:
        self._consumer, self.name = consumer, task.name
        self.schedule = Schedule(Limits(1, 0), Rules())
        self.buffer = self.schedule.buffer
        #: The requests that failed or expired before they could run.
        self.failed: dict[Delivery, Outcome] = {}
        #: The suspects that must be published again, for their broker keeps no exact count.
        self.uncounted: set[Delivery] = set()
        #: For batches and for failures, while outcomes cannot be recorded. The work would spin.
        self.backoff, self.failed_backoff = Backoff(), Backoff()
        #: A claim for a slot is under way.
        self.claiming = False
        self.own_flush = False
        #: By id, for the latest that this worker requeued: how often, and how often they had
        #: killed their run alone. A broker does not tell a requeue from a crash.
        self.requeued: OrderedDict[str, tuple[int, int]] = OrderedDict()
        #: At a shutdown: the keys of which something has gone back, and must not be overtaken.
        self.returned_keys: set[Hashable] = set()
        self.reasons: Counter[str] = Counter()
        self.outcomes: Counter[Status] = Counter()
        self.flushed = 0
        self.longest_eta = self._message_size = 0.0
        self._warned: set[str] = set()
        self.configure(task, Options.of(task), math.inf)

    def configure(self, task: Any, options: Options, longest_wait: float) -> None:
        self.task, self.options = task, options
        self.request_class = symbol_by_name(task.Request)
        self._given = [getattr(task, name) for name in LIVE]
        self.schedule.rules = rules_of(options)
        self.buffer.set_limits(limits_of(options, self._consumer.prefetch_multiplier, longest_wait))

    @property
    def is_outdated(self) -> bool:
        return self._given != [getattr(self.task, name) for name in LIVE]

    @property
    def keeps_order(self) -> bool:
        return self.schedule.rules.keep_order

    @property
    def shows_requests(self) -> bool:
        """Whether the task's own code sees a Celery ``Request`` for each message."""
        return self.own_flush or self.request_class is not Request

    def share(self, slots: int, held_bytes: int, spare_bytes: int, most_bytes: int) -> Share:
        share = self.schedule.share(slots)
        if len(self.buffer):
            self._message_size = held_bytes / len(self.buffer)
        window = min(share.window, math.ceil(most_bytes / (self._message_size or 1)))
        return share._replace(window=window, limit=share.limit if spare_bytes > 0 else 0)

    def backlog(self, now: float) -> int:
        """Estimate how many batches could start now."""
        if self.next_flush(now) > now:
            return 0
        most = self.schedule.rules.max_batches - len(self.schedule.running)
        batches = len(self.schedule.searches) + len(self.buffer) // self.options.flush_every
        return int(min(max(batches, 1), most))

    def next_flush(self, now: float) -> float:
        due = self.schedule.next_flush()
        if due <= now and (bucket := self._bucket()) and (wait := bucket.expected_time(1)):
            due = now + wait
        return max(due, self.backoff.until)

    def next_event(self, now: float) -> float:
        """Return when the queue next needs a tick."""
        return min(self.schedule.next_event(), math.inf if self.claiming else self.next_flush(now))

    def take(self, now: float) -> tuple[Flush[Delivery], Search[Delivery] | None] | None:
        if self.next_flush(now) > now or ((bucket := self._bucket()) and not bucket.can_consume(1)):
            return None
        return self.schedule.take(now)

    def discard(self, delivery: Delivery) -> None:
        self.buffer.discard(delivery)
        self.failed.pop(delivery, None)
        self.uncounted.discard(delivery)

    def note_requeue(self, delivery: Delivery) -> None:
        requeues, _ = self.requeued.pop(delivery.id, (0, 0))
        self.requeued[delivery.id] = requeues + 1, delivery.crashes.alone if delivery.crashes else 0
        if len(self.requeued) > _MOST_REMEMBERED:
            self.requeued.popitem(last=False)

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
        #: Whether the broker takes back work that is not acked, and a copy of work that is.
        self.can_hand_back = self.can_copy = True

    def add(self, task: Any) -> Options:
        options = self.options[task.name] = Options.of(task)
        self[task.name], self.leases[task.name] = task, options.lease
        return options

    def grace(self, name: str) -> float | None:
        """Return how long a warm shutdown lets a run go on, if it may hand that back."""
        options = self.options[name]
        returns = self.can_hand_back and (self[name].acks_late or self.can_copy)
        return options.shutdown_grace if options.reschedule_on_shutdown and returns else None

    def needs_copies(self, name: str) -> bool:
        options = self.options[name]
        hands_back_acked = options.reschedule_on_shutdown and not self[name].acks_late
        always = options.lease or options.max_crashes or options.dead_letter_queue
        return bool(always or options.isolate_failures or hands_back_acked)
