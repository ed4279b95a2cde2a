"""The time as the core knows it, and how long it waits before it tries something again."""

import math
from dataclasses import dataclass


@dataclass
class Clock:
    """It stands still until whoever drives the engine moves it."""

    now: float = 0
    #: For what other workers read.
    wall: float = 0


class Backoff:
    """One second at first, and twice as long after each further failure."""

    LONGEST = 30

    def __init__(self) -> None:
        self._seconds = 0.0
        self.until = -math.inf

    def record(self, now: float, failed: bool) -> None:
        self._seconds = min(2 * self._seconds or 1, self.LONGEST) if failed else 0
        self.until = now + self._seconds if failed else -math.inf
