"""When the script that takes messages from Redis runs.

The script takes and records a message in one step, but cannot wait for one. So it runs when Redis
gives notice that a list has changed, and where Redis gives no notices, it has to poll often.

Polls that find nothing come at least ``SHORTEST_PAUSE`` apart, however many notices there are.
The exception is just after an ack, when a caller that now has its result may well call again.
"""

import math
from collections.abc import Collection

#: The pause between polls grows from the first to the second while there is nothing to take.
SHORTEST_PAUSE = 0.01
LONGEST_PAUSE = 0.05
#: The pause while there are notices, which only makes up for one that was lost.
TRACKED_PAUSE = 1
#: The empty polls after an ack that cause no pause: one for the notice of this worker's own take,
#: and one for a queue that the ack has opened.
_FREE_POLLS = 2


class PollPolicy:
    def __init__(self, now: float) -> None:
        #: Whether Redis gives notices.
        self.is_tracked = False
        #: How many polls in a row have found a message that no notice had announced.
        self.missed = 0
        self.next_poll = -math.inf
        self._polled: frozenset[str] = frozenset()
        self._expects_nothing = False
        self._last_empty = -math.inf
        self._last_taken = now
        self._free_polls = 0

    def is_due(self, now: float, queues: Collection[str]) -> bool:
        """A queue that has just opened is polled at once, for no notice would tell of it."""
        return bool(queues) and (now >= self.next_poll or not self._polled.issuperset(queues))

    def on_notice(self, now: float) -> None:
        """Note that a list has changed. Every worker hears that, and only one gets the message."""
        self._expects_nothing = False
        self.missed = 0
        self.next_poll = min(self.next_poll, max(now, self._last_empty + SHORTEST_PAUSE))

    def on_poll(self, now: float, queues: Collection[str], taken: bool, more: bool) -> None:
        self.missed += taken and self._expects_nothing and self._polled.issuperset(queues)
        self._polled = frozenset(queues)
        self._expects_nothing = self.is_tracked and not more
        if taken:
            self._last_taken = now
        elif self._free_polls:
            self._free_polls -= 1
        else:
            self._last_empty = now
        pause = TRACKED_PAUSE if self.is_tracked else self._pause(now)
        self.next_poll = now if more else now + pause

    def on_ack(self, now: float) -> None:
        self._free_polls = _FREE_POLLS
        self._last_empty = -math.inf
        if self.is_tracked and not self._expects_nothing:  # A notice is waiting out the pause.
            self.next_poll = min(self.next_poll, now)

    def on_closed(self, now: float) -> None:
        """Note that no queue may deliver."""
        self._polled = frozenset()
        self.next_poll = now + self._pause(now)

    def _pause(self, now: float) -> float:
        return min(max((now - self._last_taken) / 8, SHORTEST_PAUSE), LONGEST_PAUSE)
