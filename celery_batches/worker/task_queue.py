"""The tasks that are ours, and for each batch task, what the worker keeps beside its schedule."""

import logging
import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import replace
from numbers import Real
from operator import length_hint
from typing import Any, NamedTuple

from celery.worker.request import Request
from kombu.utils.imports import symbol_by_name

from ..compat import TIMEOUT_REQUEUES
from ..compat.tasks import acks_on
from ..core.clock import Backoff
from ..core.buffer import Limits
from ..core.policy import Policy
from ..core.prefetch import Share
from ..core.registry import Delivery
from ..core.schedule import Condition, Rules, Run, Schedule
from ..core.versions import Version
from ..message import Parts
from ..options import LIVE, Options
from ..request import RESENT, Outcome, Status

logger = logging.getLogger(__name__)

#: Keys that may be filling at once, for each unit of ``worker_prefetch_multiplier``.
_KEYS = 8
#: Half of the largest AMQP prefetch, so that part-filled keys cannot use it all.
_MOST_READY = 32_768

#: A request's key, weight and version.
Place = tuple[Hashable, float, Version | None]


class Arrival(NamedTuple):
    """A request that has been read, but has no place yet."""

    delivery: Delivery
    parts: Parts
    #: On the monotonic clock, if it is still to come.
    eta: float | None


def limits_of(options: Options, multiplier: int, longest_wait: float = math.inf) -> Limits:
    size = options.flush_every
    keys = _KEYS * (multiplier or 4) if options.flush_key or options.coalesce else 1
    return Limits(
        size,
        min(options.flush_interval, longest_wait),
        options.flush_weight or math.inf,
        max(min(size * keys, _MOST_READY), size),
        math.inf if options.debounce is None else options.debounce,
        options.flush_weight_padded,
    )


def rules_of(options: Options) -> Rules:
    most, for_key = options.max_batches or math.inf, options.max_batches_per_key or math.inf
    return Rules(
        most if options.flush_key else min(most, for_key),
        for_key,
        keep_order=bool(options.max_batches_per_key or options.coalesce),
        isolate_failures=options.isolate_failures,
        max_crashes=options.max_crashes,
        max_outage=options.max_outage,
    )


def policy_of(task: Any, options: Options) -> Policy:
    return Policy(
        acks_late=options.acks_late,
        has_dead_letters=bool(options.dead_letter_queue),
        max_crashes=options.max_crashes,
        isolate_failures=options.isolate_failures,
        reruns_in_place=bool(options.max_batches_per_key),
        acks_on_failure=acks_on(task, "failure"),
        acks_on_timeout=acks_on(task, "timeout"),
        requeues_on_timeout=TIMEOUT_REQUEUES,
        reject_on_worker_lost=bool(task.reject_on_worker_lost),
        retry_on_worker_lost=bool(getattr(task, "retry_on_worker_lost", False)),
    )


def reads_requests(options: Options) -> bool:
    """Say whether ``classify`` needs the request."""
    return bool(options.flush_key or options.coalesce or (options.flush_weight and options.weigh))


def classify(options: Options, request: Any, arrival: Arrival) -> Place:
    """Call the user's functions, and return the request's key, weight and version."""
    if request and request._invalid:
        raise request._invalid
    key = options.flush_key(request) if options.flush_key else None
    version = _version(options.coalesce(request), request, arrival) if options.coalesce else None
    hash((key, version))
    if not options.flush_weight:
        return key, 0, version
    weight = options.weigh(request) if options.weigh else length_hint(arrival.parts.body)
    if not (isinstance(weight, Real) and 0 <= float(weight) < math.inf):
        raise ValueError(f"weigh must return a number, 0 or more, not {weight!r}")
    return key, float(weight), version


def _version(value: Hashable, request: Any, arrival: Arrival) -> Version:
    delivery, parts, eta = arrival
    has_come_back = request.retries or request.redelivered or RESENT in parts.headers
    # RabbitMQ's delayed delivery leaves this header.
    delayed = "x-death" in parts.headers or (request.eta and eta is None)
    lane = delivery.queue, str(request.delivery_info.get("priority") or 0)
    position: float = delivery.serial
    sqs = parts.delivery_info.get("sqs_message", {}).get("Attributes", {})
    if "SentTimestamp" in sqs and not (delivery.queue or "").endswith(".fifo"):  # it keeps no order
        position = float(sqs["SentTimestamp"])
    return Version(value, position, lane, bool(has_come_back), request.retries, bool(delayed))


class TaskQueue:
    def __init__(self, consumer: Any, task: Any) -> None:
        self._consumer, self.name = consumer, task.name
        self.schedule = Schedule(Limits(1, 0), Rules())
        self.buffer = self.schedule.buffer
        #: The requests that failed or expired before they could run.
        self.failed: dict[Delivery, Outcome] = {}
        #: Requests that were delivered before, and any behind them, until the next tick.
        self.arrivals: list[Arrival] = []
        self.unsent_letters = 0
        #: Other tasks are sent to its queue too.
        self.shares_queue = False
        #: For batches and for failures, while outcomes cannot be recorded. The work would spin.
        self.backoff, self.failed_backoff = Backoff(), Backoff()
        #: A claim for a slot is under way.
        self.claiming = False
        self.own_flush = False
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
        self.policy = policy_of(task, options)
        #: The same for requests that cannot stay here.
        self.policy_to_leave = replace(self.policy, reruns_in_place=False)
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
        if len(self.buffer):
            self._message_size = held_bytes / len(self.buffer)
        fit = math.ceil(most_bytes / (self._message_size or 1))
        # What waits out an outage is best left in the broker, unless other work is behind it.
        in_the_way = self.shares_queue or self.options.flush_key
        share = self.schedule.share(slots, min(fit // 2, _MOST_READY) if in_the_way else 0)
        has_room = spare_bytes > 0 and self.unsent_letters < min(fit, _MOST_READY)
        return share._replace(window=min(share.window, fit), limit=share.limit if has_room else 0)

    def backlog(self, now: float) -> int:
        """Estimate how many batches could start now."""
        if self.next_flush(now) > now:
            return 0
        most = self.schedule.rules.max_batches - len(self.schedule.running)
        batches = len(self.schedule.reruns) + len(self.buffer) // self.options.flush_every
        return int(min(max(batches, 1), most))

    def next_flush(self, now: float) -> float:
        due = self.schedule.next_flush()
        if due <= now and (bucket := self._bucket()) and (wait := bucket.expected_time(1)):
            due = now + wait
        return max(due, self.backoff.until)

    def next_event(self, now: float) -> float:
        """Return when the queue next needs a tick."""
        return min(self.schedule.next_event(), math.inf if self.claiming else self.next_flush(now))

    def take(self, now: float) -> Run | None:
        if self.next_flush(now) > now or ((bucket := self._bucket()) and not bucket.can_consume(1)):
            return None
        return self.schedule.take(now)

    def discard(self, delivery: Delivery) -> None:
        self.buffer.discard(delivery)
        self.failed.pop(delivery, None)

    def log_outage(self, key: Hashable, before: Condition, cause: str | None) -> None:
        """Say what the latest run has changed. The key is left out, for it is an argument."""
        after = self.schedule.condition(key)
        who = (
            self.name
            if key is None or Condition.TASK_PAUSED in (before, after)
            else f"A key of {self.name}"
        )
        if after > before and after is Condition.KEPT:
            text = "%s: nothing of a batch passes, so it is kept for up to %gs. The cause is %s"
            logger.warning(text, who, self.options.max_outage, cause)
        elif after > before:
            text = "%s has an outage, and is paused until one request passes. The cause is %s"
            logger.warning(text, who, cause)
        elif after < before:
            logger.warning("%s: the outage is over", who)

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
        return bool(name in self.queues or options.lease or hands_back_acked)
