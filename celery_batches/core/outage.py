"""Notice that nothing passes, and keep the backlog from failing batch after batch.

After ``STREAK`` batches in a row have failed whole, one request runs alone as a *probe*. Each probe
that fails starts a longer pause, and any run that passes ends the outage.

A key is paused for its own batches. But an outage must not burn a few batches of each of ten
thousand keys, so the task has a streak too, of keys that *begin* to fail. To keep that from holding
up healthy keys:

* A *proven* key, whose last run passed, waits only once that many proven keys have failed.
* A *doubtful* key, whose last run failed, probes only if no other can, and none waits for it.
* Probes come from all over the line of keys, for those that are down may stand together.
"""

import itertools
import math
from collections import OrderedDict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from enum import Enum

from .clock import Backoff

STREAK = 3
#: Beyond this, the key that has been known for longest is forgotten.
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
        #: The part of the task's streak that proven keys have made.
        self._proven: Streak | None = None
        #: Whether each key's last run passed.
        self._has_passed: OrderedDict[Hashable, bool] = OrderedDict()
        self._failed_probes = 0

    def __bool__(self) -> bool:
        return bool(self._paused or self.task_is_paused)

    def __contains__(self, key: Hashable) -> bool:
        """Say whether a key runs only probes."""
        shared = self._proven if self._has_passed.get(key) else self._task
        return key in self._paused or bool(shared and shared.is_outage)

    @property
    def task_is_paused(self) -> bool:
        return bool(self._task and self._task.is_outage)

    def paused_keys(self) -> dict[Hashable, float]:
        """Return each key that is paused by itself, with the time of its next probe."""
        return {key: streak.not_before for key, streak in self._paused.items()}

    def unproven(self, keys: Iterable[Hashable]) -> set[Hashable]:
        return set(itertools.filterfalse(self._has_passed.get, keys))

    def is_doubtful(self, key: Hashable) -> bool:
        return self._has_passed.get(key) is False

    def probe_place(self) -> float:
        """Return how far down the line of keys the next to run stands, from 0 to 1.

        Every other probe takes the newest key. The golden ratio spreads the rest evenly.
        """
        if not self.task_is_paused:
            return 0
        pairs, is_odd = divmod(self._failed_probes, 2)
        return 1 if is_odd else 1 - pairs * 0.618 % 1

    def task_not_before(self, proven: bool = False) -> float:
        shared = self._proven if proven else self._task
        return shared.not_before if shared else -math.inf

    def not_before(self, key: Hashable) -> float:
        own = self._paused.get(key)
        shared = self.task_not_before(self._has_passed.get(key, False))
        return max(shared, own.not_before if own else -math.inf)

    def start_probe(self, key: Hashable, run: object) -> None:
        if own := self._keys.get(key):  # or all its requests could probe at once
            own.failures = max(own.failures, STREAK)
            self._paused[key] = own
        task = None if self.is_doubtful(key) else self._task
        proven = self._proven if self._has_passed.get(key) else None
        for streak in task, proven, own:
            if streak and streak.is_outage:
                streak.probe = run

    def end_probe(self, key: Hashable, run: object) -> None:
        for streak in self._task, self._proven, self._paused.get(key):
            if streak and streak.probe is run:
                streak.probe = None

    def passed(self, key: Hashable, began: float) -> None:
        """A run that began before the first failure may just have been ahead of the outage."""
        if key in self._keys and began >= self._keys[key].since:
            self._forget(key)
        if self._task and began >= self._task.since:
            self._task = self._proven = None
        self.note(key, passed=key not in self._keys)

    def failed(self, key: Hashable, now: float, probe: bool) -> None:
        streaks = []
        if key not in self._keys:  # one that was failing already says nothing about the others
            if len(self._keys) >= _MOST_KEYS:
                self._forget(next(iter(self._keys)))
            self._keys[key] = Streak(now)
            self._task = self._task or Streak(now)
            streaks.append(self._task)
            self._failed_probes += probe
            if self._has_passed.get(key):
                self._proven = self._proven or Streak(now)
                streaks.append(self._proven)
        self.note(key, passed=False)
        for streak in *streaks, self._keys[key]:
            if probe and streak.is_outage:
                streak.backoff.record(now, failed=True)
            streak.failures += 1
        if self._keys[key].is_outage:
            self._paused[key] = self._keys[key]

    def note(self, key: Hashable, passed: bool) -> None:
        """Make a key proven or doubtful, with no effect on any streak."""
        self._has_passed[key] = passed
        self._has_passed.move_to_end(key)
        if len(self._has_passed) > _MOST_KEYS:
            self._has_passed.popitem(last=False)

    def _forget(self, key: Hashable) -> None:
        del self._keys[key]
        self._paused.pop(key, None)
