"""Carry the engine's ``History`` to and from the broker, where other workers can read it."""

import hashlib
import logging
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from ..brokers import CrashLog, NotesRefused
from ..compat.check import warn_once
from ..core.clock import Backoff
from ..core.history import MOST_NOTES, waits_in
from ..core.registry import Delivery
from ..core.task_queue import TaskQueue
from ..request import REPLAYS
from .context import Context, Part

logger = logging.getLogger(__name__)


def fingerprint(delivery: Delivery) -> str:
    """An id is not enough: a retry and a replay have the same, and a caller may use one twice."""
    parts = delivery.message.readable_parts(delivery.task, delivery.id)
    counts = parts.headers.get("retries"), parts.headers.get(REPLAYS)
    call = repr((delivery.task, delivery.id, counts)).encode()
    body = parts.body
    if not isinstance(body, bytes):  # py-amqp turns a body into text where our own reader does not
        body = str(body).encode(errors="replace")
    return hashlib.blake2b(call + body, digest_size=10).hexdigest()


class Notes(Part):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._backoff = Backoff()
        self._refused: set[str] = set()
        self._unread: dict[TaskQueue, float] = {}

    def share(self, task: str) -> None:
        """Have a task's notes kept by the broker, if that has a place for them."""
        broker = self.connector.live
        if broker and broker.crash_log and task not in self._refused:
            self.history.shared.add(task)
            self.history.is_forgetful = broker.crash_log.drops_notes

    def read(self, task: str, deliveries: Iterable[Delivery]) -> Mapping[str, Any]:
        self.write()
        keys = list(map(self.history.key, deliveries))
        return self._call(task, lambda log: log.read(task, keys)) or {}

    def ask_for_waits(self, queue: TaskQueue, patience: float = 0) -> None:
        """Have a task's waits read. Until that works, it begins no batch for up to ``patience``."""
        self._unread[queue] = max(time.monotonic() + patience, self._unread.get(queue, 0))

    def read_waits(self) -> None:
        for queue, deadline in list(self._unread.items()):
            self.write()
            notes = self._call(queue.name, partial(_read_waits, queue.name))
            if notes is not None:
                is_all = not (self.history.is_forgetful or queue.name in self.history.unsent)
                queue.waits.learn(waits_in(notes), is_all)
                self.engine.stir(queue.name)
            if notes is not None or queue.name not in self.history.shared:
                del self._unread[queue]
            else:
                queue.not_before = max(queue.not_before, min(time.monotonic() + 1, deadline))

    def write(self) -> None:
        for task in list(self.history.unsent):
            self._write(task)

    def _write(self, task: str) -> None:
        notes = self.history.unsent[task]
        is_sent = self._call(task, lambda log: log.write(task, notes)) is not None
        if is_sent or len(notes) > MOST_NOTES or task in self._refused:
            del self.history.unsent[task]

    def _call(self, task: str, call: Callable[[CrashLog], Any]) -> Mapping[str, Any] | None:
        """Work goes on without the notes. A broker that is full needs to be drained above all."""
        broker = self.connector.live
        if not broker or task not in self.history.shared or time.monotonic() < self._backoff.until:
            return None
        try:
            answer = (broker.crash_log and call(broker.crash_log)) or {}
        except NotesRefused as exc:
            self._refused.add(task)
            self.history.shared.discard(task)
            warn_once(
                f"{task}: the broker refuses the queue in which crashes are counted ({exc}). On a "
                "classic queue, a request that kills the whole worker will return for ever"
            )
        except Exception as exc:
            logger.warning("Could not reach the crash counts of %s: %r", task, exc)
            self._backoff.record(time.monotonic(), failed=True)
        else:
            self._backoff.record(time.monotonic(), failed=False)
            return answer
        return None


def _read_waits(task: str, log: CrashLog) -> Mapping[str, Any]:
    return log.read(task, ())
