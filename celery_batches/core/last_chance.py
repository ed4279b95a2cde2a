"""Give the worker to one request alone, for the run that decides whether it is a killer."""

import math
from collections.abc import Callable

from .clock import Clock
from .history import History
from .schedule import Run, is_on_trial
from .settlement import Settlement
from .task_queue import TaskQueue

#: Seconds for which new work is held up while running work ends.
_LONGEST_WAIT = 30
#: Seconds until the next attempt. That doubles, or a very long task would idle the worker.
_FIRST_PAUSE = 120
_LONGEST_PAUSE = 900
#: Seconds for which a copy that is on trial is waited for. Another worker may have it.
_TRIAL_WAIT = 2


class LastChances:
    def __init__(self, clock: Clock, history: History, settlement: Settlement) -> None:
        self._clock = clock
        self._history = history
        self._settlement = settlement
        #: The tasks that have a request which waits for its last chance.
        self.queues: set[TaskQueue] = set()
        #: While this is true, no other work may begin.
        self.reserved = False
        self._running: TaskQueue | None = None
        self._waiting_since = math.inf
        self._trial_until = -math.inf
        self._pause = _FIRST_PAUSE

    def advance(self, is_idle: Callable[[], bool]) -> tuple[TaskQueue, Run] | None:
        """Return the run that is to begin now, if any."""
        now = self._clock.now
        # While the worker is reserved, no other run of that task can have begun.
        if self._running and self._running.schedule.running:
            return None
        self._running = None
        due = [(queue, run) for queue in self.queues if (run := queue.schedule.last_chance(now))]
        self.reserved = bool(due) or now < self._trial_until
        self._waiting_since = min(self._waiting_since, now) if due else math.inf
        if due and is_idle():
            self._waiting_since = math.inf
            return self._begin(*min(due, key=lambda pair: not is_on_trial(pair[1].flush.items[0])))
        if now > self._waiting_since + _LONGEST_WAIT:
            self._put_off()
        return None

    def _begin(self, queue: TaskQueue, run: Run) -> tuple[TaskQueue, Run] | None:
        (delivery,) = run.flush.items
        now = self._clock.now
        is_counted = queue.name in self._history.shared or is_on_trial(delivery)
        # Where the broker keeps no notes, only a copy can say that this run has begun.
        if not is_counted and self._settlement.traits.takes_copies:
            if now >= self._trial_until:
                self._trial_until = now + _TRIAL_WAIT
                self._settlement.set_on_trial([delivery], True)
            return None
        if self._end_trials(but=delivery):
            return None
        self._trial_until = -math.inf
        self._pause = _FIRST_PAUSE
        self._running = queue
        queue.schedule.start(run, now)
        return queue, run

    def _put_off(self) -> None:
        self._end_trials()
        for queue in self.queues:
            for run in queue.schedule.reruns:
                if run.last_chance:
                    run.not_before = self._clock.now + self._pause
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)

    def _end_trials(self, but: object = None) -> bool:
        """A copy that is on trial while it waits would be blamed for another's crash."""
        suspects = (each for queue in self.queues for each in queue.schedule.suspects())
        others = [each for each in suspects if is_on_trial(each) and each is not but]
        self._settlement.set_on_trial(others, False)
        return bool(others)
