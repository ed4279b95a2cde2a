"""The tasks that are ours, and their options as the engine needs them."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from celery.worker.request import Request
from kombu.utils.imports import symbol_by_name

from ..compat import TIMEOUT_REQUEUES
from ..compat.tasks import acks_on
from ..compat.types import Task
from ..core.buffer import Limits
from ..core.policy import Policy, Status
from ..core.registry import Delivery
from ..core.schedule import Rules
from ..core.task_queue import MOST_WAITING, Config, TaskQueue
from ..message import Parts
from ..options import LIVE, Options, own_value

#: Keys that may be filling at once, for each unit of ``worker_prefetch_multiplier``.
_KEYS = 8


def config_of(
    task: Task,
    options: Options,
    multiplier: int,
    longest_wait: float = math.inf,
    shares_queue: bool = False,
) -> Config:
    keys = _KEYS * (multiplier or 4) if options.flush_key or options.coalesce else 1
    limits = Limits(
        options.flush_every,
        min(options.flush_interval, longest_wait),
        options.flush_weight or math.inf,
        max(min(options.flush_every * keys, MOST_WAITING), options.flush_every),
        math.inf if options.debounce is None else options.debounce,
        options.flush_weight_padded,
    )
    most = options.max_batches or math.inf
    most_for_key = options.max_batches_per_key or math.inf
    rules = Rules(
        most if options.flush_key else min(most, most_for_key),
        most_for_key,
        keep_order=bool(options.max_batches_per_key or options.coalesce),
        isolate_failures=options.isolate_failures,
        max_crashes=options.max_crashes,
        max_outage=options.max_outage,
        key_interval=1 / options.key_rate_limit if options.key_rate_limit else 0,
        is_partitioned=bool(options.partitions),
    )
    return Config(limits, rules, policy_of(task, options), shares_queue or bool(options.flush_key))


def policy_of(task: Task, options: Options) -> Policy:
    return Policy(
        acks_late=options.acks_late,
        has_dead_letters=bool(options.dead_letter_queue),
        max_crashes=options.max_crashes,
        isolate_failures=options.isolate_failures,
        reruns_in_place=bool(options.max_batches_per_key),
        # One that is acked already has nothing but its published retry to outlast a crash.
        retries_in_place=options.max_batches_per_key == 1 and options.acks_late,
        acks_on_failure=acks_on(task, "failure"),
        acks_on_timeout=acks_on(task, "timeout"),
        requeues_on_timeout=TIMEOUT_REQUEUES,
        reject_on_worker_lost=bool(task.reject_on_worker_lost),
        retry_on_worker_lost=bool(getattr(task, "retry_on_worker_lost", False)),
    )


@dataclass(eq=False)
class BatchTask:
    """What the worker keeps for a batch task, beside the engine's ``TaskQueue``."""

    task: Task
    options: Options
    queue: TaskQueue
    #: Its class overrides ``flush``.
    own_flush: bool = False
    #: Other tasks are sent to its queue too.
    shares_queue: bool = False
    #: Requests that were delivered before, and any behind them, until the next tick.
    arrivals: dict[Delivery, Parts] = field(default_factory=dict)
    #: Its values for ``LIVE``, as they were when the options were read.
    live_values: list[Any] = field(default_factory=list)
    # For ``inspect batches``.
    reasons: Counter[str] = field(default_factory=Counter)
    outcomes: Counter[Status] = field(default_factory=Counter)
    flushed: int = 0
    longest_eta: float = 0
    #: When it is next said that its waiting requests have filled the buffer.
    next_full_warning: float = 0
    _warned: set[str] = field(default_factory=set)

    @property
    def name(self) -> str:
        return self.queue.name

    @property
    def request_class(self) -> Any:
        return symbol_by_name(self.task.Request)

    @property
    def shows_requests(self) -> bool:
        """Whether the task's own code sees a Celery ``Request`` for each message."""
        return self.own_flush or self.request_class is not Request

    def has_changed(self) -> bool:
        """Say whether a size, interval or limit was set on the task since this was last asked."""
        before = self.live_values
        self.live_values = [own_value(self.task, name) for name in LIVE]
        return self.live_values != before

    def first_time(self, warning: str) -> bool:
        is_new = warning not in self._warned
        self._warned.add(warning)
        return is_new


class TaskTable(dict[str, Task]):
    """The batch tasks and those with a mixin, by name."""

    def __init__(self) -> None:
        self.options: dict[str, Options] = {}
        self.leases: dict[str, float | None] = {}
        self.batches: dict[str, BatchTask] = {}

    def add(self, task: Task) -> Options:
        options = Options.of(task)
        self[task.name] = task
        self.options[task.name] = options
        self.leases[task.name] = options.lease
        return options

    def needs_copies(self, name: str) -> bool:
        options = self.options[name]
        hands_back_acked = options.reschedule_on_shutdown and not self[name].acks_late
        return bool(name in self.batches or options.lease or hands_back_acked)
