"""The search for the requests that make a batch fail."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class Search(Generic[T]):
    """The parts of one failed batch that are still to run. One part runs at a time.

    Halving ``n`` requests that all fail, as in an outage, would take ``2n - 2`` runs. So the
    search stops splitting after ``patience`` failures, unless some part has passed.
    """

    def __init__(self, size: int, key: Hashable = None) -> None:
        self.key = key
        #: The requests that a suspect has replaced, which go with it.
        self.replaced: dict[T, list[T]] = {}
        self._depth = size.bit_length()
        self.patience = 4 * self._depth + 8
        self._failures = 0
        self._passed = False
        self._parts: deque[list[T]] = deque()

    def __bool__(self) -> bool:
        return bool(self._parts)

    @property
    def may_split(self) -> bool:
        """Whether the next part, if it fails, is split rather than failed."""
        return self._passed or self._failures < self.patience

    def take(self, keep_order: bool = False) -> list[T]:
        # Parts run in order of arrival. But a long streak may only mean that the bad requests
        # lie together, so then every other run tries the far end.
        streak = not self._passed and self._failures > self._depth
        if streak and self._failures % 2 and not keep_order:
            return self._parts.pop()
        return self._parts.popleft()

    def put_back(self, part: list[T]) -> None:
        self._parts.appendleft(part)

    def record(self, failed: bool, suspects: list[T]) -> None:
        """Count a run, and queue the halves of what a failed one left without an outcome."""
        if not failed:
            self._passed = True
            return
        self._failures += 1
        middle = len(suspects) // 2
        self._parts.extendleft(part for part in (suspects[middle:], suspects[:middle]) if part)
