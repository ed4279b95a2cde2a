"""Notice that nothing passes, and keep the backlog from failing batch after batch.

After ``STREAK`` batches in a row have failed whole, one request runs alone as a *probe*. Each probe
that fails starts a longer pause, and any run that passes ends the outage.

A key is paused for its own batches. The whole task is paused when that many different keys have
failed in a row, or an outage would burn a few batches of each of ten thousand keys.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import Enum

from .clock import Backoff

STREAK = 3
#: Beyond this, the key whose streak is oldest is forgotten.
_MOST_KEYS = 10_000


class Health(Enum):
    """What a run says about whatever the body depends on."""

    PASSED = "passed"
    FAILED = "failed"
    UNKNOWN = "unknown"  # as when it raised an error in ``throws``


@dataclass(eq=False)
class Streak:
    #: When its first failure came.
    since: float
    failures: int = 0
    backoff: Backoff = field(default_factory=Backoff)
    #: The run that is probing it.
    probe: object = None

    @property
    def is_outage(self) -> bool:
        return self.failures >= STREAK

    @property
    def not_before(self) -> float:
        return math.inf if self.probe else self.backoff.until


class Outages:
    """One task's streaks of failures."""

    def __init__(self) -> None:
        self._keys: dict[Hashable, Streak] = {}
        self._paused: dict[Hashable, Streak] = {}
        self._task: Streak | None = None

    def __bool__(self) -> bool:
        return bool(self._paused or self.task_is_paused)

    def __contains__(self, key: Hashable) -> bool:
        """Say whether a key runs only probes."""
        return key in self._paused or self.task_is_paused

    @property
    def task_is_paused(self) -> bool:
        return bool(self._task and self._task.is_outage)

    def paused_keys(self) -> dict[Hashable, float]:
        """Return each key that is paused by itself, with the time of its next probe."""
        return {key: streak.not_before for key, streak in self._paused.items()}

    def failing_keys(self) -> set[Hashable]:
        return set(self._keys)

    def task_not_before(self) -> float:
        return self._task.not_before if self._task else -math.inf

    def not_before(self, key: Hashable) -> float:
        own = self._paused.get(key)
        return max(self.task_not_before(), own.not_before if own else -math.inf)

    def start_probe(self, key: Hashable, run: object) -> None:
        for streak in self._task, self._paused.get(key):
            if streak and streak.is_outage:
                streak.probe = run

    def end_probe(self, key: Hashable, run: object) -> None:
        for streak in self._task, self._paused.get(key):
            if streak and streak.probe is run:
                streak.probe = None

    def passed(self, key: Hashable, began: float) -> None:
        """A run that began before the first failure may just have been ahead of the outage."""
        if key in self._keys and began >= self._keys[key].since:
            self._forget(key)
        if self._task and began >= self._task.since:
            self._task = None

    def failed(self, key: Hashable, now: float, probe: bool) -> None:
        streaks = []
        if key not in self._keys:  # one that was failing already says nothing about the others
            if len(self._keys) >= _MOST_KEYS:
                self._forget(next(iter(self._keys)))
            self._keys[key] = Streak(now)
            self._task = self._task or Streak(now)
            streaks.append(self._task)
        for streak in *streaks, self._keys[key]:
            if probe and streak.is_outage:
                streak.backoff.record(now, failed=True)
            streak.failures += 1
        if self._keys[key].is_outage:
            self._paused[key] = self._keys[key]

    def _forget(self, key: Hashable) -> None:
        del self._keys[key]
        self._paused.pop(key, None)
