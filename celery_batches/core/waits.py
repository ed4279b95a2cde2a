"""The waits of a task's keys, in the form in which they pass from one worker to another.

A key may be any object, and its wait may be known before any of its requests is. So here a key is
known by a *name*, which is a digest of its text.
"""

import hashlib
import heapq
import math
from collections.abc import Hashable, Iterable, Mapping

from .clock import Clock
from .flush import members
from .history import History
from .partitions import BRIEF
from .schedule import Schedule

#: The name that stands for the whole task.
ALL = "*"
#: Where the broker drops old notes, so many of the longest waits are shared again this often.
_MOST_REPEATED = 1000
_REPEAT_EVERY = 5
#: Seconds between two looks at whether a pause by hand still holds.
_CHECK_EVERY = 15


def name_of(key: object) -> str:
    return hashlib.blake2b(str(key).encode(errors="replace"), digest_size=10).hexdigest()


class Waits:
    def __init__(self, task: str, schedule: Schedule, clock: Clock, history: History) -> None:
        self._task = task
        self._schedule = schedule
        self._buffer = schedule.buffer
        self._clock = clock
        self._history = history
        #: When each wait ends, by name.
        self.named: dict[str, float] = {}
        #: The names that bear on this worker. The rest are other workers' to repeat.
        self._own: set[str] = set()
        self._next_repeat = clock.now + _REPEAT_EVERY
        self._next_check = clock.now + _CHECK_EVERY

    def hold(self, key: Hashable, seconds: float, shared: bool = True) -> None:
        """Let no batch of a key begin for this long."""
        until = self._clock.now + seconds
        self._buffer.hold(key, until)
        if shared and seconds > BRIEF and until > self.named.get(name := name_of(key), -math.inf):
            self.named[name] = until
            self._own.add(name)
            self._share({name: until})

    def on_arrival(self, key: Hashable) -> None:
        if key not in self._buffer.held:
            until = self.named.get(name := name_of(key), -math.inf)
            if until > self._clock.now:
                self._own.add(name)
                self._buffer.hold(key, until)

    def pause(self, name: str) -> None:
        self._apply({name: math.inf})
        self._share({name: math.inf})

    def resume(self, name: str) -> None:
        """End a key's wait, or with ``ALL``, the task's and those of all its keys."""
        ended = {name, *self.named} if name == ALL else {name}
        self._end(ended)
        self._history.share_waits(self._task, dict.fromkeys(ended))
        for key in list(self._buffer.held) if name == ALL else ():
            self._buffer.release(key)

    def learn(self, waits: Mapping[str, float | None], is_all: bool = False) -> None:
        """Take up the broker's waits, whose ends are on the wall clock. ``None`` was resumed.

        If that ``is_all`` that the broker has been told, a pause that it lacks was resumed too.
        """
        now = self._clock.now
        offset = now - self._clock.wall
        self._end({name for name in self._paused() if not waits.get(name, not is_all)})
        ends = {name: end + offset for name, end in waits.items() if end}
        self._apply({name: until for name, until in ends.items() if until > now})
        # Only now, for a pause that was repeated unread would undo a resume that we have missed.
        if now >= self._next_check:
            self._next_check = now + _CHECK_EVERY
            self._share(
                dict.fromkeys(self._paused() if self._history.is_forgetful else (), math.inf)
            )

    def review(self) -> bool:
        """Say whether it is time to ``learn`` if the pauses still hold."""
        if self._clock.now < self._next_repeat:
            return False
        self.repeat()
        return self._clock.now >= self._next_check and bool(self._paused())

    def _paused(self) -> list[str]:
        return [name for name, until in self.named.items() if until == math.inf]

    def repeat(self) -> None:
        """Forget the waits that are over, and see that the broker still has the others."""
        now = self._clock.now
        self._next_repeat = now + _REPEAT_EVERY
        self.named = {name: until for name, until in self.named.items() if until > now}
        self._own = {name for name in self._own if self.named.get(name, math.inf) < math.inf}
        if self._history.is_forgetful:
            longest = heapq.nlargest(_MOST_REPEATED, self._own, self.named.__getitem__)
            self._share({name: self.named[name] for name in longest})
            retried = (d for run in self._schedule.reruns for d in members(run.flush) if d.retries)
            self._history.remember(each for each in retried if each.claimed)

    def _end(self, names: set[str]) -> None:
        for name in names:
            self.named.pop(name, None)
        self._schedule.not_before = self.named.get(ALL, -math.inf)
        for key in list(self._buffer.held) if names else ():
            if name_of(key) in names:
                self._buffer.release(key)

    def _apply(self, waits: Mapping[str, float]) -> None:
        for name, until in waits.items():
            self.named[name] = max(until, self.named.get(name, until))
        self._schedule.not_before = self.named.get(ALL, -math.inf)
        for key in self._keys() if waits else ():
            if (name := name_of(key)) in waits:
                self._own.add(name)
                self._buffer.hold(key, waits[name])

    def _keys(self) -> Iterable[Hashable]:
        """``None`` is the key of a task that has no keys, whose requests are not looked at."""
        outside = [each.key for each in self._schedule.suspects()]
        outside += [run.key for run in self._schedule.running]
        return {None, *self._buffer.keys(), *outside, *self._buffer.held}

    def _share(self, waits: Mapping[str, float]) -> None:
        offset = self._clock.wall - self._clock.now
        self._history.share_waits(self._task, {name: end + offset for name, end in waits.items()})
