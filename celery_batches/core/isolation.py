"""The search for the requests that make a batch fail.

The batch is halved, and one part runs at a time. A request that fails alone is to blame only if
something else passes, for in an outage every part fails. So until then it is *kept*, and after a
number of failures the search *stalls*: it pauses, and tries a few requests alone after each pause.
"""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from typing import Generic, TypeVar

from .clock import Backoff
from .outage import Health

T = TypeVar("T")

#: The most requests of an ordered key that are tried between two pauses.
_MOST_TRIES = 8


class Search(Generic[T]):
    def __init__(
        self,
        size: int,
        key: Hashable = None,
        now: float = 0,
        max_outage: float | None = None,
        keep_order: bool = False,
    ) -> None:
        self.key = key
        self.since = now
        #: When it stops keeping what fails.
        self.deadline = now + max_outage if max_outage else math.inf
        self._keeps = bool(max_outage)
        self._keep_order = keep_order
        #: The requests that a suspect has replaced, which go with it.
        self.replaced: dict[T, list[T]] = {}
        self._parts: deque[list[T]] = deque()
        self._kept: list[T] = []
        self._passed = False
        self._failures = 0
        self._depth = size.bit_length()
        #: Halving ``n`` requests that all fail would take ``2n - 2`` runs, so it stops at this.
        self._patience = 4 * self._depth + 8
        self.stalls = 0
        self.is_stalled = False
        self._backoff = Backoff()

    def __bool__(self) -> bool:
        return bool(self._parts)

    def __len__(self) -> int:
        """Count the requests that wait in it."""
        return sum(map(len, self._parts)) + len(self._kept)

    def __iter__(self) -> Iterator[T]:
        return itertools.chain(self._kept, *self._parts)

    @property
    def keeps_failures(self) -> bool:
        return self._keeps and not self._passed

    @property
    def may_split(self) -> bool:
        """Whether the next part, if it fails, is split rather than failed."""
        return self._passed or self._keeps or self._failures < self._patience

    @property
    def needs_more(self) -> bool:
        """Whether it has run out of requests to compare its failures with."""
        return bool(self._kept and not self._parts and self._failures < self._patience)

    @property
    def not_before(self) -> float:
        return min(self._backoff.until, self.deadline) if self.is_stalled else -math.inf

    def take(self) -> list[T]:
        # Parts run in order of arrival. But a long streak may only mean that the bad requests
        # lie together, so then every other run tries the far end.
        streak = not self._passed and self._failures > self._depth
        if streak and self._failures % 2 and not (self._keep_order or self.stalls):
            return self._parts.pop()
        part = self._parts.popleft()
        if self.stalls and self.keeps_failures and len(part) > 1:
            self._parts.appendleft(part[1:])
            return part[:1]
        return part

    def add(self, part: list[T], front: bool = False) -> None:
        (self._parts.appendleft if front else self._parts.append)(part)

    def keep_only(self, wanted: Callable[[T], bool]) -> None:
        self._parts = deque(filter(None, (list(filter(wanted, part)) for part in self._parts)))
        self._kept = list(filter(wanted, self._kept))

    def record(self, health: Health, suspects: list[T], alone: bool = False) -> list[T]:
        """Count a run, and queue the halves of what it left without an outcome.

        Returns the requests that have now turned out to be bad.
        """
        self.is_stalled = False
        self._failures += health is Health.FAILED or (health is Health.UNKNOWN and not self._keeps)
        if alone and self.keeps_failures and health is Health.FAILED:
            self._kept += suspects
        else:
            middle = len(suspects) // 2
            self._parts.extendleft(part for part in (suspects[middle:], suspects[:middle]) if part)
        return self.on_pass() if health is Health.PASSED else []

    def on_pass(self) -> list[T]:
        """Learn that a run of its key has passed.

        An outage may have ended just then, so what was kept runs once more. Where order matters it
        cannot, for it has been overtaken, and it is returned as bad.
        """
        kept = self._kept
        self._kept = []
        self._passed = True
        self.is_stalled = False
        if self._keep_order:
            return kept
        self._parts.extendleft([item] for item in reversed(kept))
        return []

    def stall_if_stuck(self, now: float) -> bool:
        if not (self.keeps_failures and (self._parts or self._kept)):
            return False
        if self._parts and self._failures < self._patience:
            return False
        self.stalls += 1
        self.is_stalled = True
        self._backoff.record(now, failed=True)
        # In order, the first requests must be tried each time before any other may be.
        tries = min(self.stalls + 1, _MOST_TRIES) if self._keep_order else 1
        self._patience = self._failures + tries
        self._return_kept()
        return True

    def give_up(self) -> None:
        """Have each part run once more, and fail whole."""
        self._return_kept()
        self._keeps = self.is_stalled = False
        self._patience = 0
        self.deadline = math.inf

    def _return_kept(self) -> None:
        for item in reversed(self._kept) if self._keep_order else self._kept:
            self.add([item], front=self._keep_order)
        self._kept = []
