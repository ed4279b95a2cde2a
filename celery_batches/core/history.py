"""What a worker must know of a request's earlier runs: that they died, or that one completed.

It is kept as a note for each request, in this worker's memory, and for the other workers in the
broker, where that has a place for notes. Only a request that has come back is ever looked up.
The waits of keys are shared in the same way.
"""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from .clock import Clock
from .crashes import Crashes
from .registry import Delivery

MOST_NOTES = 50_000
#: Begins the name of a note that is no request's, but the time at which a key's wait ends.
WAIT = "wait:"
#: Seconds for which a completed run ends its redelivery. Later, that may be a new call.
_COMPLETED_FOR = 600
#: An ack that was sent this many seconds before a connection broke may not have arrived.
_ACK_IN_DOUBT = 10


class Note(NamedTuple):
    held: int = 0
    alone: int = 0
    #: When a run completed whose ack the broker did not get, on the wall clock.
    completed: float = 0
    #: The error of that run, if its dead letter is still to be published.
    error: str | None = None
    retries: int = 0


class History:
    def __init__(self, clock: Clock, fingerprint: Callable[[Delivery], str]) -> None:
        self._clock = clock
        self._fingerprint = fingerprint
        self._own: OrderedDict[str, Note] = OrderedDict()
        self._acked: deque[tuple[float, str, list[str]]] = deque()
        #: The tasks whose notes the broker keeps.
        self.shared: set[str] = set()
        #: Whether it drops old notes for new ones, so that what still counts must be said again.
        self.is_forgetful = False
        #: What it has yet to be told, by task and fingerprint. ``None`` erases a note.
        self.unsent: dict[str, dict[str, Note | float | None]] = {}

    def key(self, delivery: Delivery) -> str:
        delivery.fingerprint = delivery.fingerprint or self._fingerprint(delivery)
        return delivery.fingerprint

    def look_up(self, delivery: Delivery, in_broker: Mapping[str, Any]) -> Note | None:
        own = self._own.get(self.key(delivery))
        theirs = in_broker.get(self.key(delivery))
        return Note(*theirs[:5]) if theirs and not self.is_complete(own) else own

    def is_complete(self, note: Note | None) -> bool:
        return bool(note and note.completed and self._clock.wall < note.completed + _COMPLETED_FOR)

    def write_ahead(
        self, deliveries: Iterable[Delivery], alone: bool, short_of: int | None = None
    ) -> None:
        """Note what will be true if the worker dies now. ``remember`` takes it back."""
        for delivery in deliveries:
            if delivery.crashes and delivery.claimed:
                crashes = delivery.crashes.after_crash(alone, short_of)
                note = Note(crashes.held, crashes.alone, retries=delivery.retries)
                self._share(delivery.task, self.key(delivery), note)

    def remember(self, deliveries: Iterable[Delivery]) -> None:
        """Note their crashes and retries as they are, for whoever gets them next."""
        for delivery in deliveries:
            crashes = delivery.crashes or Crashes()
            note = Note(crashes.held, crashes.alone, retries=delivery.retries)
            self._keep(self.key(delivery), note)
            if delivery.crashes:
                self._share(delivery.task, self.key(delivery), note if any(note) else None)

    def share_waits(self, task: str, ends: Mapping[str, float | None]) -> None:
        for name, end in ends.items():
            self._share(task, WAIT + name, end)

    def erase(self, deliveries: Iterable[Delivery]) -> None:
        for delivery in deliveries:
            if delivery.fingerprint:
                self._own.pop(delivery.fingerprint, None)
                self._share(delivery.task, delivery.fingerprint, None)

    def complete(self, delivery: Delivery, error: str | None = None) -> None:
        """Note that a run has ended a request, though the broker will deliver it again."""
        self._complete(delivery.task, self.key(delivery), error)

    def acked(self, deliveries: Sequence[Delivery]) -> None:
        """Keep in mind for a moment one task's acks, which get no answer."""
        self._forget_old_acks()
        self._acked.append((self._clock.now, deliveries[0].task, list(map(self.key, deliveries))))

    def doubt_acks(self) -> None:
        self._forget_old_acks()
        for _, task, keys in self._acked:
            for key in keys:
                self._complete(task, key, None)
        self._acked.clear()

    def _forget_old_acks(self) -> None:
        while self._acked and self._acked[0][0] < self._clock.now - _ACK_IN_DOUBT:
            self._acked.popleft()

    def _complete(self, task: str, key: str, error: str | None) -> None:
        note = Note(completed=self._clock.wall, error=error)
        self._keep(key, note)
        self._share(task, key, note)

    def _keep(self, key: str, note: Note) -> None:
        self._own[key] = note
        self._own.move_to_end(key)
        if len(self._own) > MOST_NOTES:
            self._own.popitem(last=False)

    def _share(self, task: str, key: str, note: Note | float | None) -> None:
        if task in self.shared:
            self.unsent.setdefault(task, {})[key] = note


def waits_in(notes: Mapping[str, Any]) -> dict[str, float | None]:
    return {key[len(WAIT) :]: end for key, end in notes.items() if key.startswith(WAIT)}
