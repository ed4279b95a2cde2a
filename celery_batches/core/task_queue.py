"""One batch task: its schedule, what is to fail without a run, and how much it may hold."""

import math
from collections.abc import Hashable
from dataclasses import dataclass

from .buffer import Limits
from .clock import Backoff, Clock
from .history import History
from .policy import Outcome, Policy
from .prefetch import Share
from .registry import Delivery
from .schedule import Rules, Schedule
from .waits import Waits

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
    def __init__(self, name: str, config: Config, clock: Clock, history: History) -> None:
        self._clock = clock
        self.name = name
        self.config = config
        self.schedule = Schedule(config.limits, config.rules)
        self.buffer = self.schedule.buffer
        self.waits = Waits(name, self.schedule, clock, history)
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
        #: Whether what waits may take more memory, and whether a slot is idle because it may not.
        self.has_spare = False
        self.is_full = False
        self._message_size = 1.0

    def configure(self, config: Config) -> None:
        self.config = config
        self.schedule.rules = config.rules
        self.buffer.set_limits(config.limits)

    @property
    def keeps_order(self) -> bool:
        return self.config.rules.keep_order

    def note_size(self, size: int) -> None:
        """Learn how large its messages are, though none may ever be in the buffer."""
        self._message_size = max(size, 1)

    def share(self, slots: int, ready_bytes: int, most_bytes: float, publishing: int) -> Share:
        if count := len(self.buffer):
            self._message_size = max(ready_bytes / count, 1)
        fit = math.ceil(min(most_bytes / self._message_size, 2**31))
        # What waits out an outage is best left in the broker, unless other work is behind it.
        most_paused = min(fit // 2, MOST_WAITING) if self.config.in_the_way else 0
        share = self.schedule.share(slots, most_paused)
        # Letters that the broker refuses take no room, but memory is not endless.
        limit = share.limit if publishing < min(fit, MOST_WAITING) else 0
        return Share(limit, min(share.window, fit), min(share.most, fit), share.backlog)

    def past_waiting(self, share: Share, slots: int, used: int, spare_bytes: float) -> Share:
        """Widen a share, so that what has to wait keeps nothing behind it from being fetched."""
        schedule = self.schedule
        buffer = self.buffer
        debounces = buffer.limits.debounce < math.inf
        self.has_spare = self.is_full = False
        may_widen = share.limit and (self.config.in_the_way or debounces)
        if not (may_widen and schedule.has_use_for_more):
            return share
        spare = math.ceil(min(spare_bytes / self._message_size, share.window))
        on_hold = schedule.count_on_hold()
        is_waiting = on_hold or buffer.extra_room or (debounces and len(buffer))
        if debounces and spare > 0:  # a key that went early would have to run again
            buffer.extra_room = len(buffer)
        buffer.fire_timers(self._clock.now)
        is_idle = len(schedule.running) < min(slots, schedule.rules.max_batches)
        is_starved = bool(is_waiting and is_idle and schedule.next_flush() > self._clock.now)
        if spare <= 0:
            self.is_full = is_starved
            return share
        self.has_spare = True
        if is_starved:
            return share._replace(limit=max(share.limit, used + spare), backlog=False)
        return share._replace(limit=max(share.limit, min(share.limit, share.window) + on_hold))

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
