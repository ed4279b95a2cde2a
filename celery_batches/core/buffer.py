"""Which requests form the next batch, and when."""

from __future__ import annotations

import heapq
import itertools
import math
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import Enum
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


class Reason(str, Enum):
    """Why a batch was flushed."""

    SIZE = "size"
    WEIGHT = "weight"
    INTERVAL = "interval"
    CROWDED = "crowded"  # part-filled keys took all the room
    ISOLATION = "isolation"


@dataclass(frozen=True)
class Limits:
    size: int
    interval: float
    weight: float = math.inf
    #: How many requests may be ready, over all keys, before the oldest key goes unfilled.
    room: float = math.inf


@dataclass
class Flush(Generic[T]):
    items: list[T]
    reason: Reason
    #: How long the oldest of them was ready.
    wait: float


@dataclass(slots=True)
class _Group(Generic[T]):
    """The ready requests of one key, with their weights."""

    items: OrderedDict[T, float] = field(default_factory=OrderedDict)
    weight: float = 0


class Buffer(Generic[T]):
    """Holds one task's requests. Nothing here takes longer for there being more of them."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self._ready: OrderedDict[T, tuple[float, Hashable]] = OrderedDict()
        self._groups: dict[Hashable, _Group[T]] = {}
        self._full: OrderedDict[Hashable, None] = OrderedDict()
        self._scheduled: dict[T, tuple[Hashable, float]] = {}
        self._etas: list[tuple[float, int, T]] = []
        self._tiebreak = itertools.count()

    def __len__(self) -> int:
        """Count the ready requests."""
        return len(self._ready)

    def set_limits(self, limits: Limits) -> None:
        self.limits = limits
        self._full = OrderedDict.fromkeys(k for k, g in self._groups.items() if self._filled(g))

    def add(self, item: T, now: float, key: Hashable = None, weight: float = 0) -> bool:
        """Add a ready request, and say whether that may have brought the next flush forward."""
        group = self._groups.get(key)
        if group is None:
            group = self._groups[key] = _Group()
        group.items[item] = weight
        group.weight += weight
        self._ready[item] = now, key
        if self._filled(group) and key not in self._full:
            self._full[key] = None
            return True
        return len(self._ready) in (1, self.limits.room)

    def schedule(self, item: T, eta: float, key: Hashable = None, weight: float = 0) -> None:
        self._scheduled[item] = key, weight
        heapq.heappush(self._etas, (eta, next(self._tiebreak), item))

    def advance(self, now: float) -> list[T]:
        """Make ready, and return, the requests whose ETA has come."""
        due = []
        while self._etas and self._etas[0][0] <= now:
            item = heapq.heappop(self._etas)[2]
            if entry := self._scheduled.pop(item, None):
                self.add(item, now, *entry)
                due.append(item)
        return due

    def discard(self, item: T) -> None:
        if item in self._ready:
            self._remove([item], self._ready[item][1])
        elif self._scheduled.pop(item, None) and len(self._etas) > 2 * len(self._scheduled):
            self._etas = [entry for entry in self._etas if entry[2] in self._scheduled]
            heapq.heapify(self._etas)

    def oldest(self) -> float:
        """When the oldest ready request became ready."""
        return next(iter(self._ready.values()))[0] if self._ready else math.inf

    def next_eta(self) -> float:
        return self._etas[0][0] if self._etas else math.inf

    def next_flush(self) -> float:
        """When ``take`` will have a batch, if nothing is added."""
        if self._full or len(self._ready) >= self.limits.room:
            return -math.inf
        return self.oldest() + self.limits.interval

    def take(self, now: float) -> Flush[T] | None:
        """Remove and return the next batch, if one is due."""
        if now < self.next_flush():
            return None
        since, key = next(iter(self._ready.values()))
        # An overdue key goes before full ones, or a busy key could starve it.
        overdue = now >= since + self.limits.interval
        if self._full and not overdue:
            key = next(iter(self._full))
        group = self._groups[key]
        items: list[T] = []
        total = 0.0
        for item, weight in itertools.islice(group.items.items(), self.limits.size):
            total += weight
            if items and total > self.limits.weight:
                break
            items.append(item)
        if len(items) == self.limits.size:
            reason = Reason.SIZE
        elif key in self._full:
            reason = Reason.WEIGHT
        else:
            reason = Reason.INTERVAL if overdue else Reason.CROWDED
        flush = Flush(items, reason, now - self._ready[items[0]][0])
        self._remove(items, key)
        if key in self._full:
            self._full.move_to_end(key)
        return flush

    def _filled(self, group: _Group[T]) -> bool:
        return len(group.items) >= self.limits.size or group.weight >= self.limits.weight

    def _remove(self, items: list[T], key: Hashable) -> None:
        group = self._groups[key]
        for item in items:
            group.weight -= group.items.pop(item)
            del self._ready[item]
        if not group.items:
            del self._groups[key]
        if not (group.items and self._filled(group)):
            self._full.pop(key, None)
