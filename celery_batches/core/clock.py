"""The time as the core knows it, and how long it waits before it tries something again."""

import math
from dataclasses import dataclass
from typing import Protocol


class Clock(Protocol):
    @property
    def now(self) -> float:
        """Seconds that never go back."""

    @property
    def wall(self) -> float:
        """Seconds since the epoch, for what other workers read."""


@dataclass
class ManualClock:
    """It stands still until it is moved."""

    now: float = 0
    wall: float = 0


class Backoff:
    """One second at first, and twice as long after each further failure."""

    LONGEST = 30

    def __init__(self) -> None:
        self._seconds = 0.0
        self.until = -math.inf

    def record(self, now: float, failed: bool, longest: float | None = None) -> None:
        self._seconds = min(2 * self._seconds or 1, longest or self.LONGEST) if failed else 0
        self.until = now + self._seconds if failed else -math.inf
