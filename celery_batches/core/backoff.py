"""How long to wait before trying again what keeps failing."""

import math


class Backoff:
    """One second at first, and twice as long after each further failure."""

    LONGEST = 30

    def __init__(self) -> None:
        self._seconds = 0.0
        self.until = -math.inf

    def record(self, now: float, failed: bool) -> None:
        self._seconds = min(2 * self._seconds or 1, self.LONGEST) if failed else 0
        self.until = now + self._seconds
