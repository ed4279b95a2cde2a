"""Whether messages come from Redis by BRPOP or by our script, and when the script runs.

What BRPOP pops is nowhere until the worker has recorded it, so a crash or a broken connection
can lose it. The script takes and records in one step, but cannot wait. So it runs when Redis
gives notice that a list has changed, and where Redis does not, it has to poll often.

Invariants:

* No poll is due while a command is open that could pop a message, which the poll would overtake.
* A worker that must always poll, or has stopped, starts no such command.
* Polls that find nothing come at least ``SHORTEST_PAUSE`` apart, and so do those that a
  notice calls for.
"""

import math
from collections.abc import Collection
from enum import Enum

#: Seconds without a message for our tasks after which BRPOP takes over.
LINGER = 1
#: The pause between polls grows from the first to the second while there is nothing to take.
SHORTEST_PAUSE = 0.01
LONGEST_PAUSE = 0.05
#: The pause while there are notices, which only makes up for one that was lost.
TRACKED_PAUSE = 1


class Mode(Enum):
    KOMBU = "kombu"  # no message has come for our tasks, so kombu is left to itself
    BRPOP = "brpop"
    POLL = "poll"
    STOPPED = "stopped"


class Command(Enum):
    """What the consumer's blocking connection is waiting in."""

    NONE = "none"
    KOMBU = "kombu"  # a BRPOP of kombu's own, which only its timeout ends
    BRPOP = "brpop"  # on the open queues, and on the wake key, a push to which ends it
    IDLE = "idle"  # on the wake key alone: kombu before 5.7 spins if an unused connection closes


class PollPolicy:
    def __init__(self, now: float) -> None:
        #: Whether the script can be used at all, and whether it must be, as for a lease.
        self.can_poll, self.must_poll = True, False
        #: Whether Redis gives notices, and how many messages in a row were found without one.
        self.is_tracked = False
        self.missed = 0
        self.command = Command.NONE
        self.next_poll = -math.inf
        self._stopped = self._interrupted = False
        self._listening: Collection[str] = ()
        self._polled: Collection[str] = ()
        self._backlog = self._expects_nothing = False
        self._last_message = self._last_empty = -math.inf
        self._last_taken = now

    def mode(self, now: float) -> Mode:
        if self._stopped:
            return Mode.STOPPED
        flowing = self._backlog or now < self._last_message + LINGER
        if self.can_poll and (self.must_poll or flowing):
            return Mode.POLL
        return Mode.BRPOP if self._last_message > -math.inf else Mode.KOMBU

    def stop(self) -> None:
        self._stopped = True

    def on_message(self, now: float) -> None:
        """Note that one came for our tasks, or would have if they had room."""
        self._last_message = now

    def on_connection(self, waiting: bool) -> None:
        """Note whether the blocking connection waits for a reply."""
        if not waiting:
            self.command = Command.NONE
        elif self.command is Command.NONE:
            self.command = Command.KOMBU

    def on_notice(self, now: float) -> None:
        """Note that a list has changed. Every worker hears that, and only one gets the message."""
        self._expects_nothing = False
        self.missed = 0
        self.next_poll = min(self.next_poll, max(now, self._last_empty + SHORTEST_PAUSE))

    def on_poll(self, now: float, queues: Collection[str], taken: bool, more: bool) -> None:
        self.missed += taken and self._expects_nothing and set(queues) <= set(self._polled)
        self._polled = queues
        self._backlog = more
        self._expects_nothing = self.is_tracked and not more
        if taken:
            self._last_taken = now
        else:
            self._last_empty = now
        pause = TRACKED_PAUSE if self.is_tracked else self._pause(now)
        self.next_poll = now if more else now + pause

    def on_closed(self, now: float) -> None:
        """Note that no queue may deliver, so that the first to open is polled at once."""
        self._polled = ()
        self.next_poll = now + self._pause(now)

    @property
    def may_pop(self) -> bool:
        return self.command in (Command.KOMBU, Command.BRPOP)

    def poll_is_due(self, now: float, queues: Collection[str]) -> bool:
        if self.mode(now) is not Mode.POLL or self.may_pop or not queues:
            return False
        return now >= self.next_poll or not set(queues) <= set(self._polled)

    def start_command(self, now: float, queues: Collection[str]) -> Command:
        """Choose what the connection, which is free, waits in next."""
        self.command = self._wanted(now)
        self._listening, self._interrupted = queues, False
        return self.command

    def should_interrupt(self, now: float, queues: Collection[str]) -> bool:
        """Say, once for a command, that the wake key is to end it."""
        if self._interrupted or self.command not in (Command.BRPOP, Command.IDLE):
            return False
        wanted = self._wanted(now)
        if self.command is Command.IDLE:
            self._interrupted = self._stopped or (wanted is Command.BRPOP and bool(queues))
        else:
            self._interrupted = wanted is not Command.BRPOP or not {*queues} <= {*self._listening}
        return self._interrupted

    def _pause(self, now: float) -> float:
        return min(max((now - self._last_taken) / 8, SHORTEST_PAUSE), LONGEST_PAUSE)

    def _wanted(self, now: float) -> Command:
        commands = {Mode.KOMBU: Command.KOMBU, Mode.BRPOP: Command.BRPOP, Mode.POLL: Command.IDLE}
        return commands.get(self.mode(now), Command.NONE)
