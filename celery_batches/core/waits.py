"""The waits of a task's keys, in the form in which they pass from one worker to another.

A key may be any object, and its wait may be known before any of its requests is. So here a key is
known by a *name*, which is a digest of its text.
"""

import hashlib
import heapq
import math
from collections.abc import Hashable, Iterable, Mapping

from .clock import Clock
from .history import History
from .partitions import BRIEF
from .schedule import Schedule

#: The name that stands for the whole task.
ALL = "*"
#: So many of the longest waits are shared again at this interval, for a broker drops old notes.
_MOST_REPEATED = 1000
_REPEAT_EVERY = 60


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
        self._next_repeat = clock.now + _REPEAT_EVERY

    def hold(self, key: Hashable, seconds: float, shared: bool = True) -> None:
        """Let no batch of a key begin for this long."""
        until = self._clock.now + seconds
        self._buffer.hold(key, until)
        if shared and seconds > BRIEF and until > self.named.get(name := name_of(key), -math.inf):
            self.named[name] = until
            self._share({name: until})

    def on_arrival(self, key: Hashable) -> None:
        if key not in self._buffer.held:
            until = self.named.get(name_of(key), -math.inf)
            if until > self._clock.now:
                self._buffer.hold(key, until)

    def pause(self, name: str) -> None:
        self._apply({name: math.inf})
        self._share({name: math.inf})

    def resume(self, name: str) -> None:
        """End a key's wait, or with ``ALL``, the task's and those of all its keys."""
        ended = {name, *self.named} if name == ALL else {name}
        for each in ended:
            self.named.pop(each, None)
        self._history.share_waits(self._task, dict.fromkeys(ended))
        if name == ALL:
            self._schedule.not_before = -math.inf
        for key in list(self._buffer.held):
            if name in (ALL, name_of(key)):
                self._buffer.release(key)

    def learn(self, waits: Mapping[str, float]) -> None:
        """Take up the waits that the broker has, whose ends are on the wall clock."""
        now = self._clock.now
        offset = now - self._clock.wall
        self._apply({name: end + offset for name, end in waits.items() if end + offset > now})

    def review(self) -> None:
        now = self._clock.now
        if now >= self._next_repeat:
            self._next_repeat = now + _REPEAT_EVERY
            self.named = {name: until for name, until in self.named.items() if until > now}
            longest = heapq.nlargest(_MOST_REPEATED, self.named, self.named.__getitem__)
            self._share({name: self.named[name] for name in longest})

    def _apply(self, waits: Mapping[str, float]) -> None:
        for name, until in waits.items():
            self.named[name] = max(until, self.named.get(name, until))
        self._schedule.not_before = self.named.get(ALL, -math.inf)
        for key in self._keys() if waits else ():
            if (name := name_of(key)) in waits:
                self._buffer.hold(key, waits[name])

    def _keys(self) -> Iterable[Hashable]:
        """``None`` is the key of a task that has no keys, whose requests are not looked at."""
        outside = [each.key for each in self._schedule.suspects()]
        outside += [run.key for run in self._schedule.running]
        return {None, *self._buffer.keys(), *outside, *self._buffer.held}

    def _share(self, waits: Mapping[str, float]) -> None:
        offset = self._clock.wall - self._clock.now
        self._history.share_waits(self._task, {name: end + offset for name, end in waits.items()})
