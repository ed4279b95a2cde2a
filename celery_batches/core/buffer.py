"""Which requests form the next batch, and when.

Requests wait in a group for each key. A key is *due* when it is full, when its oldest request has
waited for the interval, when it has been quiet for the debounce, or when it is flushed by hand.
Keys that are due take turns. The caller names the keys that are *blocked*, which keep their place.
A key that is *held* until some time is not due, whatever it has, and takes no room.
A request that replaces another takes its place too, or a value that keeps coming would never go.
"""

import heapq
import itertools
import math
from collections import OrderedDict
from collections.abc import Container, Hashable, Iterable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Generic, TypeVar

from .flush import Flush, Reason
from .versions import Version

T = TypeVar("T", bound=Hashable)


@dataclass(frozen=True)
class Limits:
    size: int
    interval: float
    weight: float = math.inf
    #: How many requests may be ready, over all keys, before the oldest key goes unfilled.
    room: float = math.inf
    debounce: float = math.inf
    #: A batch weighs its count times its heaviest request, and not their sum.
    padded: bool = False


@dataclass(slots=True, eq=False)
class _Entry(Generic[T]):
    """A request that is to reach the body."""

    item: T
    weight: float
    #: Its place in the order of arrival.
    number: int
    since: float
    key: Hashable
    #: Its key among the entries, which stays when the request is replaced.
    token: int
    version: Version | None = None
    #: Those that it replaces, oldest first, with their weights, numbers and versions.
    older: dict[T, tuple[float, int, Version | None]] | None = None

    @property
    def oldest_version(self) -> Version | None:
        return next(iter(self.older.values()))[2] if self.older else self.version


@dataclass(slots=True, eq=False)
class _Group(Generic[T]):
    key: Hashable
    last_arrival: float
    entries: OrderedDict[int, _Entry[T]] = field(default_factory=OrderedDict)
    #: The entries with each ``coalesce`` value. There are several where their order is in doubt.
    alike: dict[Hashable, list[_Entry[T]]] = field(default_factory=dict)
    weight: float = 0
    heaviest: float = 0
    #: How many entries are to go without waiting, and why.
    forced: int = 0
    reason: Reason = Reason.CONTROL
    #: The number of its timer that counts.
    timer: int | None = None
    #: How many requests it has, with those that have been replaced.
    size: int = 0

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
        #: Until when each key is held, and how many requests those keys have.
        self.held: dict[Hashable, float] = {}
        self.on_hold = 0
        self._holds: list[tuple[float, int, Hashable]] = []
        self._ready: dict[T, _Entry[T]] = {}
        self._groups: OrderedDict[Hashable, _Group[T]] = OrderedDict()
        self._due: OrderedDict[Hashable, None] = OrderedDict()
        self._full: set[Hashable] = set()
        #: When to look again at each group that is not due. Its time may have moved later since.
        self._timers: list[tuple[float, int, _Group[T]]] = []
        self._scheduled: dict[T, tuple[Hashable, float, Version | None]] = {}
        self._etas: list[tuple[float, int, T]] = []
        self._numbers = itertools.count()

    def __len__(self) -> int:
        """Count the ready requests."""
        return len(self._ready)

    def waiting_keys(self) -> list[Hashable]:
        return list(self._groups)

    def keys(self) -> set[Hashable]:
        """Return the waiting keys, and those of the requests that have an ETA."""
        return {*self._groups, *(place[0] for place in self._scheduled.values())}

    def is_due(self, key: Hashable) -> bool:
        return key in self._due

    def count(self, keys: Iterable[Hashable]) -> int:
        return sum(self._groups[key].size for key in keys if key in self._groups)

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
        self,
        item: T,
        now: float,
        key: Hashable = None,
        weight: float = 0,
        version: Version | None = None,
    ) -> bool:
        """Add a ready request, and say whether that may have brought the next flush forward."""
        group = self._groups.get(key)
        if group is None:
            group = self._groups[key] = _Group(key, now)
        number = next(self._numbers)
        entry = _Entry(item, weight, number, now, key, number, version)
        if version is None or not self._coalesce(group, entry, version):
            self._ready[item] = group.entries[number] = entry
            group.weight += weight
            if version is not None:
                self._put_in_order(group, entry, version)
        if weight > group.heaviest:
            group.heaviest = weight
        group.last_arrival = now
        group.size += 1
        if self.held and key in self.held:
            self.on_hold += 1
            return False
        limits = self.limits
        full = len(group.entries) >= limits.size or (group.weight > 0 and self._is_heavy(group))
        if full != (key in self._full) or (group.timer is None and key not in self._due):
            self._review(group)
            due = key in self._due
            return due or self._timers[0][2] is group or len(self._ready) >= limits.room
        return len(self._ready) == limits.room + self.extra_room

    def _coalesce(self, group: _Group[T], new: _Entry[T], version: Version) -> bool:
        """Have a request replace another, or be replaced, if it is certain which is the newer."""
        for entry in reversed(group.alike.get(version.value, ())):
            if entry.version and version.replaces(entry.version):
                entry.older = entry.older or {}
                entry.older[entry.item] = entry.weight, entry.number, entry.version
                group.weight += new.weight - entry.weight
                entry.item = new.item
                entry.weight = new.weight
                entry.number = new.number
                entry.version = version
                alike = group.alike[version.value]
                if entry is not alike[-1]:  # it is now newer than the others
                    alike.remove(entry)
                    group.entries.move_to_end(entry.token)
                    self._put_in_order(group, entry, version)
            elif (oldest := entry.oldest_version) and oldest.replaces(version):  # it had an ETA
                entry.older = {new.item: (new.weight, new.number, version), **(entry.older or {})}
            else:
                continue
            self._ready[new.item] = entry
            return True
        return False

    def _put_in_order(self, group: _Group[T], entry: _Entry[T], version: Version) -> None:
        """Have this request run before those with its value that are likely to be newer.

        It goes to the front, for if they moved back, later requests of their key would pass them.
        """
        alike = group.alike.setdefault(version.value, [])
        place = len(alike)
        while (
            place
            and (before := alike[place - 1].version)
            and before.likely_order > version.likely_order
        ):
            place -= 1
        alike.insert(place, entry)
        if entry is not alike[-1]:
            for older in reversed(alike[: place + 1]):
                older.since = min(older.since, group.since())
                older.number = -next(self._numbers)
                group.entries.move_to_end(older.token, last=False)

    def schedule(
        self,
        item: T,
        eta: float,
        key: Hashable = None,
        weight: float = 0,
        version: Version | None = None,
    ) -> None:
        self._scheduled[item] = key, weight, version
        heapq.heappush(self._etas, (eta, next(self._numbers), item))

    def advance(self, now: float) -> list[T]:
        """Let time pass. Returns the requests whose ETA has come, which are ready now."""
        arrived = []
        while self._etas and self._etas[0][0] <= now:
            item = heapq.heappop(self._etas)[2]
            if place := self._scheduled.pop(item, None):
                self.add(item, now, *place)
                arrived.append(item)
        while self._holds and self._holds[0][0] <= now:
            until, _, key = heapq.heappop(self._holds)
            if self.held.get(key) == until:
                self.release(key)
        self.fire_timers(now)
        return arrived

    def hold(self, key: Hashable, until: float) -> None:
        """Keep a key back until this time, or until a later one that it has already."""
        if until <= self.held.get(key, -math.inf):
            return
        if key not in self.held:
            self.on_hold += self.count([key])
        self.held[key] = until
        if until < math.inf:
            heapq.heappush(self._holds, (until, next(self._numbers), key))
        if group := self._groups.get(key):
            self._review(group)

    def release(self, key: Hashable) -> None:
        del self.held[key]
        if group := self._groups.get(key):
            self.on_hold -= group.size
            self._review(group)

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
            group.size -= 1
            self.on_hold -= entry.key in self.held
            if entry.older and item in entry.older:
                del entry.older[item]
                return
            group.weight -= entry.weight
            if entry.older:
                entry.item, (entry.weight, entry.number, entry.version) = entry.older.popitem()
                group.weight += entry.weight
            else:
                self._remove(group, entry)
                group.forced = min(group.forced, len(group.entries))
            self._review(group)
        elif self._scheduled.pop(item, None) and len(self._etas) > 2 * len(self._scheduled):
            self._etas = [eta for eta in self._etas if eta[2] in self._scheduled]
            heapq.heapify(self._etas)

    def oldest(self) -> float:
        """When the oldest ready request became ready."""
        return next(iter(self._ready.values())).since if self._ready else math.inf

    def next_event(self) -> float:
        """Return when the next ETA comes, or the next hold ends."""
        return min((heap[0][0] for heap in (self._etas, self._holds) if heap), default=math.inf)

    def next_flush(self, blocked: Container[Hashable] = ()) -> float:
        """Return a time before which ``take`` has no batch, unless something is added."""
        if self._next_group(blocked):
            return -math.inf
        while self._timers and self._timers[0][2].timer != self._timers[0][1]:
            heapq.heappop(self._timers)
        return self._timers[0][0] if self._timers else math.inf

    def take(
        self, now: float, blocked: Container[Hashable] = (), place: float = 0
    ) -> Flush[T] | None:
        """Remove and return a batch, if one is due: at ``place`` 0 the next, and at 1 the last."""
        self.fire_timers(now)
        group = self._next_group(blocked, place)
        if group is None:
            return None
        taken: list[_Entry[T]] = []
        total = heaviest = 0.0
        since = group.since()
        padded = self.limits.padded
        for entry in itertools.islice(group.entries.values(), self.limits.size):
            if padded:
                heaviest = max(heaviest, entry.weight)
                total = heaviest * (len(taken) + 1)
            else:
                total += entry.weight
            if taken and total > self.limits.weight:
                break
            taken.append(entry)
        taken.sort(key=attrgetter("number"))
        reason = self._reason(group, len(taken), now >= since + self.limits.interval)
        flush = Flush([entry.item for entry in taken], reason, now - since)
        for entry in taken:
            group.weight -= entry.weight
            self._remove(group, entry)
            del self._ready[entry.item]
            if entry.older:
                group.size -= len(entry.older)
                flush.replaced[entry.item] = list(entry.older)
                for item in entry.older:
                    del self._ready[item]
        group.size -= len(taken)
        group.forced = max(group.forced - len(taken), 0)
        self._due.pop(group.key, None)
        self._groups.move_to_end(group.key)
        self._review(group)
        return flush

    def _remove(self, group: _Group[T], entry: _Entry[T]) -> None:
        del group.entries[entry.token]
        if entry.version is not None:
            group.alike[entry.version.value].remove(entry)
            if not group.alike[entry.version.value]:
                del group.alike[entry.version.value]

    def _is_heavy(self, group: _Group[T]) -> bool:
        weight = group.heaviest * len(group.entries) if self.limits.padded else group.weight
        return weight >= self.limits.weight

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

    def _next_group(self, blocked: Container[Hashable], place: float = 0) -> _Group[T] | None:
        pressed = self.pressure or len(self._ready) >= self.limits.room + self.extra_room
        keys = itertools.chain(self._due, self._groups if pressed else ())
        free = (key for key in keys if key not in blocked and key not in self.held)
        line = list(free if place else itertools.islice(free, 1))
        return self._groups[line[round(place * (len(line) - 1))]] if line else None

    def _deadline(self, group: _Group[T]) -> float:
        return min(group.since() + self.limits.interval, group.last_arrival + self.limits.debounce)

    def fire_timers(self, now: float) -> None:
        """Make due the keys whose time has come. Until then ``next_flush`` may be too early."""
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
        if self.limits.padded and count < self.limits.size:
            group.heaviest = max((entry.weight for entry in group.entries.values()), default=0)
        if count and key in self.held:
            group.timer = None
            self._full.discard(key)
            self._due.pop(key, None)
            return
        full = count >= self.limits.size or (count and self._is_heavy(group))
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
