"""Which of two requests with the same ``coalesce`` value is the newer.

A message does not say when it was sent. But a queue gives out its messages in order, so a request
that comes for the first time is newer than any that came before it from the same queue and
priority. Nothing is known of one that has come back, by whatever way, so it replaces no other.
"""

from collections.abc import Hashable
from typing import NamedTuple


class Version(NamedTuple):
    value: Hashable
    #: Its place in the order of arrival, or when it was sent, if the broker tells.
    position: float
    #: Within this, such as a queue and a priority, that order is the order of sending.
    lane: Hashable = None
    has_come_back: bool = False
    retries: int = 0
    #: The broker may have held it back until its ETA, and let later ones pass.
    may_be_delayed: bool = False

    def replaces(self, other: "Version") -> bool:
        in_place = not (self.has_come_back or self.may_be_delayed)
        return in_place and self.lane == other.lane and self.position > other.position

    @property
    def likely_order(self) -> tuple[bool, int, float]:
        """Where both must run, what has been round more often is taken to be the older."""
        return not self.has_come_back, -self.retries, self.position
