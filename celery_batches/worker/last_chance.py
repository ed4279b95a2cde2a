"""Give the worker to one request alone, for the run that decides whether it is a killer."""

import logging
import math
from collections.abc import Callable, Collection

from ..core.schedule import Run, is_on_trial
from .pool import Pool
from .task_queue import TaskQueue

logger = logging.getLogger(__name__)

#: Seconds for which new work is held up while running work ends, and before the next attempt.
#: That doubles each time, so that a task which runs for hours is not made to idle the worker.
_LONGEST_WAIT = 30
_FIRST_PAUSE = 120
_LONGEST_PAUSE = 900
#: Seconds for which a copy that is on trial is waited for. Another worker may have it.
_TRIAL_WAIT = 2


class LastChances:
    def __init__(self, pool: Pool, launch: Callable[[TaskQueue, Run], object]) -> None:
        self._pool = pool
        self._settler = pool.settler
        self._launch = launch
        self._pause = _FIRST_PAUSE
        self._running: TaskQueue | None = None
        self._waiting_since = math.inf
        self._trial_until = -math.inf

    def advance(self, queues: Collection[TaskQueue], now: float) -> None:
        # While the pool is reserved, no other run of the task can have begun.
        if self._running and self._running.schedule.running:
            self._pool.reserve()  # a reconnect ends the reservation
            return
        self._running = None
        due = [
            (q, run) for q in queues if q.schedule.reruns and (run := q.schedule.last_chance(now))
        ]
        if not due:
            self._waiting_since = math.inf
            if now >= self._trial_until:
                self._pool.end_reservation()
            return
        self._pool.reserve()
        self._waiting_since = min(self._waiting_since, now)
        if self._pool.is_idle():
            self._waiting_since = math.inf
            self._begin(queues, *min(due, key=lambda pair: not _is_on_trial(pair[1])), now)
        elif now > self._waiting_since + _LONGEST_WAIT:
            self._put_off(queues, now)

    def _begin(self, queues: Collection[TaskQueue], queue: TaskQueue, run: Run, now: float) -> None:
        (delivery,) = run.flush.items
        # Where the broker keeps no notes, only a copy can say that this run has begun.
        if not (self._settler.history.is_shared(queue.name) or is_on_trial(delivery)):
            if now < self._trial_until:
                return
            if self._settler.set_on_trial([delivery], True):
                self._trial_until = now + _TRIAL_WAIT
                return
        self._trial_until = -math.inf
        queue.schedule.start(run, now)
        self._end_trials(queues)
        logger.warning("%s[%s] may have killed its worker, and runs alone", queue.name, delivery.id)
        self._running = queue
        self._pause = _FIRST_PAUSE
        self._launch(queue, run)
        self._settler.loop.wake()

    def _put_off(self, queues: Collection[TaskQueue], now: float) -> None:
        self._end_trials(queues)
        for queue in queues:
            for run in queue.schedule.reruns:
                if run.last_chance:
                    run.not_before = now + self._pause
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)

    def _end_trials(self, queues: Collection[TaskQueue]) -> None:
        """A copy that is on trial while it waits would be blamed for another's crash."""
        waiting = [d for queue in queues for d in queue.schedule.suspects() if is_on_trial(d)]
        self._settler.set_on_trial(waiting, False)


def _is_on_trial(run: Run) -> bool:
    return is_on_trial(run.flush.items[0])
