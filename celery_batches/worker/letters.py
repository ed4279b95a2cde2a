"""The dead-letter queues: publishing to them, and their care. That is done on a thread."""

import logging
import math
import time
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from functools import partial
from typing import Any

from celery.exceptions import ImproperlyConfigured

from ..brokers.stored import Refused
from ..client import dead_letters
from ..client.dead_letters import Letter
from ..core.policy import Outcome
from ..core.registry import Delivery
from ..run.protocol import EXPECTED
from .background import Background
from .context import Context, Part
from .tasks import BatchTask

logger = logging.getLogger(__name__)

#: Seconds between two reminders that letters are waiting.
_REMIND_EVERY = 3600
#: When the monotonic clock stood at 0. It is taken once, so that equal arrivals stay equal.
_EPOCH = datetime.now(timezone.utc) - timedelta(seconds=time.monotonic())


@dataclass
class _Care:
    next_review: float = -math.inf
    next_reminder: float = -math.inf


def letter_of(
    delivery: Delivery, failure: Outcome | None = None, epoch: datetime = _EPOCH
) -> Letter:
    failure = failure or delivery.failure
    assert failure is not None
    return Letter(
        delivery.task,
        delivery.id,
        delivery.queue,
        delivery.message,
        str(failure.value),
        delivery.key,
        None if failure.options == EXPECTED else failure.traceback,
        delivery.alone,
        f"{(epoch + timedelta(seconds=delivery.received)).isoformat()} {delivery.serial}",
    )


class Letters(Part):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._app = self.consumer.app
        self.background = Background(self._app, "batches-letters")
        self._watched: dict[BatchTask, _Care] = {}

    def watch(self, batch_task: BatchTask) -> None:
        """Look after a task's dead-letter queue. Its producers may route it here unannounced."""
        if batch_task.options.dead_letter_queue and batch_task not in self._watched:
            self._watched[batch_task] = _Care()

    def check(self, batch_tasks: list[BatchTask], lacking: str | None) -> None:
        """Stop a worker that could never publish a letter. A broker in trouble is no reason to."""
        for each in batch_tasks:
            self.watch(each)
        if not batch_tasks:
            return
        each = batch_tasks[0]
        try:
            if lacking:
                raise Refused(f"the broker's user lacks {lacking}")
            with dead_letters.connect(self._app) as channel:
                for each in batch_tasks:
                    self._declared(channel, each)
        except Refused as exc:
            raise ImproperlyConfigured(
                f"Task {each.name!r} cannot use its dead-letter queue "
                f"{each.options.dead_letter_queue!r}: {exc}. Create that queue and let the worker "
                "write to it (on SQS, list it in predefined_queues), or name another with "
                "dead_letter_queue, or set dead_letter_queue=None to have failed requests dropped."
            ) from None
        except Exception as exc:
            logger.warning("Could not check the dead-letter queues: %r", exc)

    def review(self, now: float) -> None:
        """Drop the letters that are too old, and say how many wait."""
        due = {}
        for batch_task, care in self._watched.items():
            if now >= care.next_review:
                ttl = batch_task.options.dead_letter_ttl or math.inf
                care.next_review = now + min(max(ttl / 4, 1), dead_letters.MEASURE_EVERY)
                due[batch_task] = now >= care.next_reminder
                if due[batch_task]:
                    care.next_reminder = now + _REMIND_EVERY
        if due:
            self.background.call(partial(self._review, due))

    def publish(self, batch_task: BatchTask, deliveries: list[Delivery]) -> None:
        """Take out of the list those whose letter the broker has confirmed."""
        letters = {delivery: letter_of(delivery) for delivery in deliveries}
        try:
            with dead_letters.connect(self._app) as channel:
                stored = self._declared(channel, batch_task)
                ttl = batch_task.options.dead_letter_ttl
                dead_letters.publish(self._app, channel, stored, ttl, letters)
        finally:
            deliveries[:] = letters

    def _declared(self, channel: Any, batch_task: BatchTask) -> Any:
        options = batch_task.options
        stored = dead_letters.queue_named(self._app, channel, options.dead_letter_queue or "")
        stored.declare(options.dead_letter_ttl)
        return stored

    def _review(self, due: dict[BatchTask, bool]) -> None:
        counted = set()
        try:
            with self.background.lock, dead_letters.connect(self._app) as channel:
                for batch_task, remind in due.items():
                    stored = self._declared(channel, batch_task)
                    ttl = batch_task.options.dead_letter_ttl
                    if ttl and (count := dead_letters.expire(batch_task.task, stored, ttl)):
                        text = "Dropped %d dead letters of %s that were older than %gs"
                        logger.warning(text, count, batch_task.name, ttl)
                    dead_letters.measure(batch_task.task, stored)
                    if remind and stored.name not in counted and (count := stored.count()):
                        counted.add(stored.name)
                        text = "%d dead letters wait in %s: see celery batches dead list %s"
                        logger.warning(text, count, stored.name, batch_task.name)
        except Exception as exc:
            logger.info("Could not look at the dead letters: %r", exc)
