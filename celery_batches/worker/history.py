"""What a worker must know of a request's earlier runs: that they died, or that one completed.

It is kept as a note for each request, in this worker's memory, and for the other workers in the
broker where that has a ``crash_log``. Only a request that has come back is ever looked up.
"""

import hashlib
import logging
import time
from collections import OrderedDict, deque
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ..brokers import Connector, NotesRefused
from ..compat.check import warn_once
from ..core.clock import Backoff
from ..core.crashes import Crashes
from ..core.registry import Delivery
from ..request import REPLAYS

logger = logging.getLogger(__name__)

_MOST_REMEMBERED = 50_000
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

    @property
    def is_complete(self) -> bool:
        return time.time() < self.completed + _COMPLETED_FOR


def fingerprint(delivery: Delivery) -> str:
    """An id is not enough: a retry and a replay have the same, and a caller may use one twice."""
    if delivery.fingerprint is None:
        parts = delivery.message.readable_parts(delivery.task, delivery.id)
        counts = parts.headers.get("retries"), parts.headers.get(REPLAYS)
        call = repr((delivery.task, delivery.id, counts)).encode()
        # py-amqp turns a body into text where our own reader does not.
        body = (
            parts.body
            if isinstance(parts.body, bytes)
            else str(parts.body).encode(errors="replace")
        )
        delivery.fingerprint = hashlib.blake2b(call + body, digest_size=10).hexdigest()
    return delivery.fingerprint


class History:
    def __init__(self, connector: Connector) -> None:
        self._connector = connector
        self._own: OrderedDict[str, Note] = OrderedDict()
        #: What the broker has yet to be told, by task. ``None`` erases a note.
        self._unsent: dict[str, dict[str, Note | None]] = {}
        self._acked: deque[tuple[float, str, list[str]]] = deque()
        self._backoff = Backoff()
        self._refused: set[str] = set()

    def is_shared(self, task: str) -> bool:
        broker = self._connector.latest
        return bool(broker and broker.has_crash_log) and task not in self._refused

    def read(self, task: str, deliveries: Sequence[Delivery]) -> dict[Delivery, Note]:
        self.flush()
        shared = self._call(task, "read", [fingerprint(each) for each in deliveries]) or {}
        notes = {}
        for delivery in deliveries:
            note = self._own.get(fingerprint(delivery))
            if (theirs := shared.get(fingerprint(delivery))) and not (note and note.is_complete):
                note = Note(*theirs[:4])
            if note:
                notes[delivery] = note
        return notes

    def write_ahead(
        self, deliveries: Iterable[Delivery], alone: bool, short_of: int | None
    ) -> None:
        """Tell the broker now what will be true if the worker dies. ``remember`` takes it back."""
        for delivery in deliveries:
            if delivery.crashes and delivery.claimed:
                crashes = delivery.crashes.after_crash(alone, short_of)
                self._send(delivery.task, fingerprint(delivery), Note(crashes.held, crashes.alone))
        self.flush()

    def remember(self, deliveries: Iterable[Delivery]) -> None:
        """Note their crashes as they are, for whoever gets them next."""
        for delivery in deliveries:
            crashes = delivery.crashes or Crashes()
            note = Note(crashes.held, crashes.alone)
            self._keep(fingerprint(delivery), note)
            if delivery.crashes:
                self._send(delivery.task, fingerprint(delivery), note if note.held else None)

    def erase(self, deliveries: Iterable[Delivery]) -> None:
        for delivery in deliveries:
            if delivery.fingerprint:
                self._own.pop(delivery.fingerprint, None)
                self._send(delivery.task, delivery.fingerprint, None)

    def complete(self, delivery: Delivery, error: str | None = None) -> None:
        """Note that a run has ended a request, though the broker will deliver it again."""
        self._complete(delivery.task, fingerprint(delivery), error)

    def acked(self, task: str, deliveries: Sequence[Delivery]) -> None:
        """Keep in mind for a moment an ack that gets no answer."""
        self._acked.append((time.monotonic(), task, list(map(fingerprint, deliveries))))
        self._forget_old_acks()

    def doubt_acks(self) -> None:
        self._forget_old_acks()
        for _, task, fingerprints in self._acked:
            for each in fingerprints:
                self._complete(task, each, None)
        self._acked.clear()

    def flush(self) -> None:
        for task, notes in list(self._unsent.items()) if self._unsent else ():
            sent = self._call(task, "write", notes) is not None
            if sent or len(notes) > _MOST_REMEMBERED or not self.is_shared(task):
                del self._unsent[task]

    def _forget_old_acks(self) -> None:
        while self._acked and self._acked[0][0] < time.monotonic() - _ACK_IN_DOUBT:
            self._acked.popleft()

    def _complete(self, task: str, key: str, error: str | None) -> None:
        note = Note(completed=time.time(), error=error)
        self._keep(key, note)
        self._send(task, key, note)

    def _keep(self, key: str, note: Note) -> None:
        self._own[key] = note
        self._own.move_to_end(key)
        if len(self._own) > _MOST_REMEMBERED:
            self._own.popitem(last=False)

    def _send(self, task: str, key: str, note: Note | None) -> None:
        if self.is_shared(task):
            self._unsent.setdefault(task, {})[key] = note

    def _call(self, task: str, verb: str, argument: Any) -> Any:
        """Work goes on without the notes. A broker that is full needs to be drained above all."""
        broker = self._connector.live
        if not (broker and self.is_shared(task)) or time.monotonic() < self._backoff.until:
            return None
        try:
            answer = getattr(broker.crash_log, verb)(task, argument) or {}
        except NotesRefused as exc:
            self._refused.add(task)
            warn_once(
                f"{task}: the broker refuses the queue in which crashes are counted ({exc}). On a "
                "classic queue, a request that kills the whole worker will return for ever"
            )
        except Exception as exc:
            logger.warning("Could not %s the crash counts of %s: %r", verb, task, exc)
            self._backoff.record(time.monotonic(), failed=True)
        else:
            self._backoff.record(time.monotonic(), failed=False)
            return answer
        return None
