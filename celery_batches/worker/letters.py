"""Failed requests on their way to the dead-letter queue, and the care of that queue.

A request is acked only when the broker has confirmed its letter. Until then it is held, outside
every budget, and only the publishing is tried again. That is done on a thread of its own.
"""

import logging
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from celery.exceptions import ImproperlyConfigured

from ..brokers.stored import Refused
from ..client import dead_letters
from ..client.dead_letters import Letter
from ..core.backoff import Backoff
from ..core.registry import BrokerAction, Delivery, Event, State
from .background import Background
from .settle import Settler, describe
from .task_queue import TaskQueue

logger = logging.getLogger(__name__)

#: Seconds between two reminders that letters are waiting.
_REMIND_EVERY = 3600


@dataclass
class _Outbox:
    """One task's letters that the broker has not confirmed."""

    letters: dict[Delivery, Letter] = field(default_factory=dict)
    #: To be called when the next attempt has ended.
    callbacks: list[Callable[[], None]] = field(default_factory=list)
    backoff: Backoff = field(default_factory=Backoff)
    sending: bool = False
    next_review: float = -math.inf
    next_reminder: float = -math.inf


class Letters:
    def __init__(self, app: Any, settler: Settler) -> None:
        self._app = app
        self._settler = settler
        self._history = settler.history
        self._loop = settler.loop
        self._background = Background(app, "batches-letters")
        self._outboxes: dict[TaskQueue, _Outbox] = {}
        self._pending: set[TaskQueue] = set()
        self._next_review = -math.inf

    def __contains__(self, delivery: Delivery) -> bool:
        return any(delivery in self._outboxes[queue].letters for queue in self._pending)

    @property
    def are_due(self) -> bool:
        """Whether any are being published, or are about to be."""
        outboxes = (self._outboxes[queue] for queue in self._pending)
        return any(each.sending or each.backoff.until <= time.monotonic() for each in outboxes)

    def add(
        self,
        queue: TaskQueue,
        errors: Mapping[Delivery, str],
        then: Callable[[], None] | None = None,
    ) -> None:
        outbox = self._outboxes.setdefault(queue, _Outbox())
        self._settler.registry.move([d for d in errors if d.state is State.READY], Event.TAKE)
        for delivery, error in errors.items():
            letter = Letter(delivery.task, delivery.id, delivery.queue, delivery.message, error)
            letter = letter._replace(key=delivery.key)
            outbox.letters[delivery] = letter
        if then and time.monotonic() < outbox.backoff.until:
            then()
        elif then:
            outbox.callbacks.append(then)
        queue.unsent_letters = len(outbox.letters)
        self._pending.add(queue)
        self.send()

    def send(self, at_once: bool = False) -> None:
        for queue in list(self._pending):
            outbox = self._outboxes[queue]
            if not outbox.sending and (at_once or outbox.backoff.until <= time.monotonic()):
                outbox.sending = True
                letters = {
                    d: each for d, each in outbox.letters.items() if d.state is not State.DONE
                }
                outbox.letters = dict(letters)
                callbacks = outbox.callbacks
                outbox.callbacks = []
                self._background.call(partial(self._publish, queue, letters, callbacks))

    def leave_to_others(self, leaving: Callable[[Delivery], bool]) -> None:
        """Have whoever gets these requests next publish their letters, and not run them."""
        for queue in self._pending:
            for delivery, letter in self._outboxes[queue].letters.items():
                if leaving(delivery):
                    self._history.complete(delivery, letter.error)

    def give_up(self) -> None:
        self.leave_to_others(lambda delivery: delivery.claimed)
        held = (d for queue in self._pending for d in self._outboxes[queue].letters)
        if lost := [d for d in held if not d.returnable and d.state is not State.DONE]:
            logger.error("Acked requests get no dead letter: %s", describe(lost, len(lost)))

    def watch(self, queue: TaskQueue) -> None:
        """Look after a task's dead-letter queue. Its producers may route it here unannounced."""
        if queue.options.dead_letter_queue and queue not in self._outboxes:
            self._outboxes[queue] = _Outbox()

    def check(self, queues: list[TaskQueue], lacking: str | None) -> None:
        """Stop a worker that could never publish a letter. A broker in trouble is no reason to."""
        for queue in queues:
            self.watch(queue)
        if not queues:
            return
        try:
            queue = queues[0]
            if lacking:
                raise Refused(f"the broker's user lacks {lacking}")
            with dead_letters.connect(self._app) as channel:
                for queue in queues:
                    self._declared(channel, queue)
        except Refused as exc:
            raise ImproperlyConfigured(
                f"Task {queue.name!r} cannot use its dead-letter queue "
                f"{queue.options.dead_letter_queue!r}: {exc}. Create that queue and let the worker "
                "write to it (on SQS, list it in predefined_queues), or name another with "
                "dead_letter_queue, or set dead_letter_queue=None to have failed requests dropped."
            ) from None
        except Exception as exc:
            logger.warning("Could not check the dead-letter queues: %r", exc)

    def review(self, now: float) -> None:
        """Drop the letters that are too old, and say how many wait."""
        if now < self._next_review:
            return
        due = {}
        for queue, outbox in self._outboxes.items():
            if now >= outbox.next_review:
                ttl = queue.options.dead_letter_ttl or math.inf
                outbox.next_review = now + min(max(ttl / 4, 1), dead_letters.MEASURE_EVERY)
                due[queue] = now >= outbox.next_reminder
                if due[queue]:
                    outbox.next_reminder = now + _REMIND_EVERY
        self._next_review = now + 1
        if due:
            self._background.call(partial(self._review, due))

    def _declared(self, channel: Any, queue: TaskQueue) -> Any:
        stored = dead_letters.queue_named(self._app, channel, queue.options.dead_letter_queue or "")
        stored.declare(queue.options.dead_letter_ttl)
        return stored

    # These two run on the thread.

    def _publish(
        self, queue: TaskQueue, letters: dict[Delivery, Letter], callbacks: list[Callable[[], None]]
    ) -> None:
        left = dict(letters)
        try:
            if left:
                with self._background.lock, dead_letters.connect(self._app) as channel:
                    stored = self._declared(channel, queue)
                    ttl = queue.options.dead_letter_ttl
                    dead_letters.publish(self._app, channel, stored, ttl, left)
        except Exception as exc:
            if left:
                text = "Could not publish %d dead letters to %s, and will try again: %r"
                logger.error(text, len(left), queue.options.dead_letter_queue, exc)
        finally:
            sent = [delivery for delivery in letters if delivery not in left]
            self._loop.post(self._published, queue, sent, bool(left), callbacks)

    def _review(self, queues: dict[TaskQueue, bool]) -> None:
        counted = set()
        try:
            with self._background.lock, dead_letters.connect(self._app) as channel:
                for queue, remind in queues.items():
                    stored = self._declared(channel, queue)
                    ttl = queue.options.dead_letter_ttl
                    if ttl and (count := dead_letters.expire(queue.task, stored, ttl)):
                        text = "Dropped %d dead letters of %s that were older than %gs"
                        logger.warning(text, count, queue.name, ttl)
                    dead_letters.measure(queue.task, stored)
                    if remind and stored.name not in counted and (count := stored.count()):
                        counted.add(stored.name)
                        text = "%d dead letters wait in %s: see celery batches dead list %s"
                        logger.warning(text, count, stored.name, queue.name)
        except Exception as exc:
            logger.info("Could not look at the dead letters: %r", exc)

    def _published(
        self,
        queue: TaskQueue,
        sent: list[Delivery],
        failed: bool,
        callbacks: list[Callable[[], None]],
    ) -> None:
        outbox = self._outboxes[queue]
        outbox.sending = False
        outbox.backoff.record(time.monotonic(), failed)
        for delivery in sent:
            del outbox.letters[delivery]
        queue.unsent_letters = len(outbox.letters)
        if not (outbox.letters or outbox.callbacks):
            self._pending.discard(queue)
        self._settler.finish(sent, BrokerAction.ACK)
        for callback in callbacks:
            callback()
        self.send()
