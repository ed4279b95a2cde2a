"""Which requests form the next batch, and when.

Requests wait in a group for each key. A key is *due* when it is full, when its oldest request has
waited for the interval, when it has been quiet for the debounce, or when it is flushed by hand.
Keys that are due take turns. The caller names the keys that are *blocked*, which keep their place.
A request that replaces another takes its place too, or a value that keeps coming would never go.
"""

import heapq
import itertools
import math
from collections import OrderedDict
from collections.abc import Container, Hashable, Iterable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Generic, TypeVar

from .flush import Flush, Reason

T = TypeVar("T", bound=Hashable)

#: The value of a request that is not coalesced.
DISTINCT: Any = object()


@dataclass(frozen=True)
class Limits:
    size: int
    interval: float
    weight: float = math.inf
    #: How many requests may be ready, over all keys, before the oldest key goes unfilled.
    room: float = math.inf
    debounce: float = math.inf


@dataclass(slots=True, eq=False)
class _Entry(Generic[T]):
    """The newest request with one value."""

    item: T
    weight: float
    #: Its place in the order of arrival.
    number: int
    since: float
    key: Hashable
    token: Hashable
    #: The others, with their weights and numbers.
    older: dict[T, tuple[float, int]] | None = None


@dataclass(slots=True, eq=False)
class _Group(Generic[T]):
    key: Hashable
    last_arrival: float
    entries: OrderedDict[Hashable, _Entry[T]] = field(default_factory=OrderedDict)
    weight: float = 0
    #: How many entries are to go without waiting, and why.
    forced: int = 0
    reason: Reason = Reason.CONTROL
    #: The number of its timer that counts.
    timer: int | None = None

    def since(self) -> float:
        return next(iter(self.entries.values())).since


class Buffer(Generic[T]):
    """Holds one task's requests. Adding and taking cost no more for there being many keys."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        #: While this is set, the oldest key goes though it is not due.
        self.pressure: Reason | None = None
        #: How many of the ready requests take none of ``limits.room``.
        self.extra_room = 0
        self._ready: dict[T, _Entry[T]] = {}
        self._groups: OrderedDict[Hashable, _Group[T]] = OrderedDict()
        self._due: OrderedDict[Hashable, None] = OrderedDict()
        self._full: set[Hashable] = set()
        #: When to look again at each group that is not due. Its time may have moved later since.
        self._timers: list[tuple[float, int, _Group[T]]] = []
        self._scheduled: dict[T, tuple[Hashable, float, Hashable]] = {}
        self._etas: list[tuple[float, int, T]] = []
        self._numbers = itertools.count()

    def __len__(self) -> int:
        """Count the ready requests."""
        return len(self._ready)

    def waiting_keys(self) -> list[Hashable]:
        return list(self._groups)

    def is_due(self, key: Hashable) -> bool:
        return key in self._due

    def count(self, keys: Iterable[Hashable]) -> int:
        return sum(len(self._groups[key].entries) for key in keys if key in self._groups)

    def count_replaced(self) -> int:
        return len(self._ready) - sum(len(group.entries) for group in self._groups.values())

    def count_full(self, blocked: Container[Hashable] = ()) -> int:
        """Count the requests in the full batches of keys that are not blocked."""
        counts = (len(self._groups[key].entries) for key in self._full if key not in blocked)
        return sum(count - count % self.limits.size or count for count in counts)

    def set_limits(self, limits: Limits) -> None:
        if limits != self.limits:
            self.limits = limits
            for group in list(self._groups.values()):
                group.timer = None
                self._review(group)

    def add(
        self, item: T, now: float, key: Hashable = None, weight: float = 0, value: Any = DISTINCT
    ) -> bool:
        """Add a ready request, and say whether that may have brought the next flush forward."""
        group = self._groups.get(key)
        if group is None:
            group = self._groups[key] = _Group(key, now)
        token, entries = item if value is DISTINCT else (value,), group.entries
        if value is not DISTINCT and (entry := entries.get(token)):
            entry.older = entry.older or {}
            entry.older[entry.item] = entry.weight, entry.number
            group.weight -= entry.weight
            entry.item, entry.weight, entry.number = item, weight, next(self._numbers)
        else:
            entry = entries[token] = _Entry(item, weight, next(self._numbers), now, key, token)
        self._ready[item] = entry
        group.weight += weight
        group.last_arrival = now
        limits = self.limits
        full = len(entries) >= limits.size or group.weight >= limits.weight
        if full != (key in self._full) or (group.timer is None and key not in self._due):
            self._review(group)
            due = key in self._due
            return due or self._timers[0][2] is group or len(self._ready) >= limits.room
        return len(self._ready) == limits.room + self.extra_room

    def schedule(
        self, item: T, eta: float, key: Hashable = None, weight: float = 0, value: Any = DISTINCT
    ) -> None:
        self._scheduled[item] = key, weight, value
        heapq.heappush(self._etas, (eta, next(self._numbers), item))

    def advance(self, now: float) -> list[T]:
        """Let time pass. Returns the requests whose ETA has come, which are ready now."""
        arrived = []
        while self._etas and self._etas[0][0] <= now:
            item = heapq.heappop(self._etas)[2]
            if place := self._scheduled.pop(item, None):
                self.add(item, now, *place)
                arrived.append(item)
        self._fire_timers(now)
        return arrived

    def force(self, keys: Iterable[Hashable], reason: Reason) -> int:
        """Make due, and count, the requests that these keys have now."""
        groups = [self._groups[key] for key in keys]
        for group in groups:
            group.forced, group.reason = len(group.entries), reason
            self._review(group)
        return sum(group.forced for group in groups)

    def discard(self, item: T) -> None:
        if entry := self._ready.pop(item, None):
            group = self._groups[entry.key]
            if entry.older and item in entry.older:
                del entry.older[item]
                return
            group.weight -= entry.weight
            if entry.older:
                entry.item, (entry.weight, entry.number) = entry.older.popitem()
                group.weight += entry.weight
            else:
                del group.entries[entry.token]
                group.forced = min(group.forced, len(group.entries))
            self._review(group)
        elif self._scheduled.pop(item, None) and len(self._etas) > 2 * len(self._scheduled):
            self._etas = [eta for eta in self._etas if eta[2] in self._scheduled]
            heapq.heapify(self._etas)

    def oldest(self) -> float:
        """When the oldest ready request became ready."""
        return next(iter(self._ready.values())).since if self._ready else math.inf

    def next_eta(self) -> float:
        return self._etas[0][0] if self._etas else math.inf

    def next_flush(self, blocked: Container[Hashable] = ()) -> float:
        """Return a time before which ``take`` has no batch, unless something is added."""
        if self._next_group(blocked):
            return -math.inf
        while self._timers and self._timers[0][2].timer != self._timers[0][1]:
            heapq.heappop(self._timers)
        return self._timers[0][0] if self._timers else math.inf

    def take(self, now: float, blocked: Container[Hashable] = ()) -> Flush[T] | None:
        """Remove and return the next batch, if one is due."""
        self._fire_timers(now)
        group = self._next_group(blocked)
        if group is None:
            return None
        taken: list[_Entry[T]] = []
        total, since = 0.0, group.since()
        for entry in itertools.islice(group.entries.values(), self.limits.size):
            total += entry.weight
            if taken and total > self.limits.weight:
                break
            taken.append(entry)
        taken.sort(key=attrgetter("number"))
        reason = self._reason(group, len(taken), now >= since + self.limits.interval)
        flush = Flush([entry.item for entry in taken], reason, now - since)
        for entry in taken:
            group.weight -= entry.weight
            del group.entries[entry.token], self._ready[entry.item]
            if entry.older:
                flush.replaced[entry.item] = list(entry.older)
                for item in entry.older:
                    del self._ready[item]
        group.forced = max(group.forced - len(taken), 0)
        self._due.pop(group.key, None)
        self._groups.move_to_end(group.key)
        self._review(group)
        return flush

    def _reason(self, group: _Group[T], size: int, overdue: bool) -> Reason:
        if size == self.limits.size:
            return Reason.SIZE
        if group.key in self._full:
            return Reason.WEIGHT
        if overdue:
            return Reason.INTERVAL
        if group.key in self._due:
            return group.reason if group.forced else Reason.DEBOUNCE
        return self.pressure or Reason.CROWDED

    def _next_group(self, blocked: Container[Hashable]) -> _Group[T] | None:
        pressed = self.pressure or len(self._ready) >= self.limits.room + self.extra_room
        for key in itertools.chain(self._due, self._groups if pressed else ()):
            if key not in blocked:
                return self._groups[key]
        return None

    def _deadline(self, group: _Group[T]) -> float:
        return min(group.since() + self.limits.interval, group.last_arrival + self.limits.debounce)

    def _fire_timers(self, now: float) -> None:
        while self._timers and self._timers[0][0] <= now:
            _, number, group = heapq.heappop(self._timers)
            if group.timer != number:
                continue
            if self._deadline(group) <= now:
                group.timer = self._due[group.key] = None
            else:
                self._set_timer(group)

    def _review(self, group: _Group[T]) -> None:
        """Put a group that has changed among the full, the due or the timed, or drop it."""
        key, count = group.key, len(group.entries)
        full = count >= self.limits.size or (count and group.weight >= self.limits.weight)
        (self._full.add if full else self._full.discard)(key)
        if full or group.forced:
            group.timer = self._due[key] = None
            return
        self._due.pop(key, None)
        if not count:
            group.timer = None
            del self._groups[key]
        elif group.timer is None:
            self._set_timer(group)

    def _set_timer(self, group: _Group[T]) -> None:
        if len(self._timers) > 2 * len(self._groups) + 16:
            self._timers = [timer for timer in self._timers if timer[2].timer == timer[1]]
            heapq.heapify(self._timers)
        group.timer = next(self._numbers)
        heapq.heappush(self._timers, (self._deadline(group), group.timer, group))
