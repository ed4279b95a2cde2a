"""One batch task: its schedule, what is to fail without a run, and how much it may hold."""

import math
from collections.abc import Hashable
from dataclasses import dataclass

from .buffer import Limits
from .clock import Backoff
from .policy import Outcome, Policy
from .prefetch import Share
from .registry import Delivery
from .schedule import Rules, Schedule

#: Half of the largest AMQP prefetch, so that what only waits cannot use it all.
MOST_WAITING = 32_768


@dataclass(frozen=True)
class Config:
    """A task's options, as the core needs them."""

    limits: Limits
    rules: Rules = Rules()
    policy: Policy = Policy()
    #: Other keys or tasks may be behind its requests in the broker.
    in_the_way: bool = False


class TaskQueue:
    def __init__(self, name: str, config: Config) -> None:
        self.name = name
        self.config = config
        self.schedule = Schedule(config.limits, config.rules)
        self.buffer = self.schedule.buffer
        #: The requests that failed or expired before they could run, and whether some of them are
        #: being recorded now.
        self.failed: dict[Delivery, Outcome] = {}
        self.recording = False
        #: While outcomes cannot be recorded, requeued work would come straight back and run again.
        self.backoff = Backoff()
        self.failed_backoff = Backoff()
        #: The end of the wait for its rate limit.
        self.not_before = -math.inf
        #: It has asked for a pool slot.
        self.claiming = False
        #: At a shutdown: the keys of which something has gone back, and must not be overtaken.
        self.returned_keys: set[Hashable] = set()
        #: When it is next to be looked at, if nothing happens to it.
        self.timer = math.inf
        self._message_size = 1.0

    def configure(self, config: Config) -> None:
        self.config = config
        self.schedule.rules = config.rules
        self.buffer.set_limits(config.limits)

    @property
    def keeps_order(self) -> bool:
        return self.config.rules.keep_order

    def share(self, slots: int, ready_bytes: int, most_bytes: float, publishing: int) -> Share:
        if count := len(self.buffer):
            self._message_size = max(ready_bytes / count, 1)
        fit = math.ceil(min(most_bytes / self._message_size, 2**31))
        # What waits out an outage is best left in the broker, unless other work is behind it.
        most_paused = min(fit // 2, MOST_WAITING) if self.config.in_the_way else 0
        share = self.schedule.share(slots, most_paused)
        # Letters that the broker refuses take no room, but memory is not endless.
        limit = share.limit if publishing < min(fit, MOST_WAITING) else 0
        return share._replace(window=min(share.window, fit), limit=limit)

    def next_flush(self) -> float:
        return max(self.schedule.next_flush(), self.backoff.until, self.not_before)

    def next_record(self) -> float:
        return self.failed_backoff.until if self.failed and not self.recording else math.inf

    def backlog(self) -> int:
        """Estimate how many batches could start, given that one is due."""
        schedule = self.schedule
        batches = len(schedule.reruns) + len(self.buffer) // self.config.limits.size
        return int(min(max(batches, 1), schedule.rules.max_batches - len(schedule.running)))

    def discard(self, delivery: Delivery) -> None:
        self.buffer.discard(delivery)
        self.failed.pop(delivery, None)
