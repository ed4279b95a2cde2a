"""Requests with an ETA: park those that are far off, and drop those that have been revoked.

Celery's workers remember a revoke for three hours, and only while one of them runs. A parked
request can outlast that, so each revoke is also stored: in the broker if that is Redis, and
otherwise in the result backend. It is looked up whenever such a request comes to a worker.

A lookup that fails says nothing, so the request waits and is asked about again. Once it is long
overdue it fails, for the refusal may be for good.
"""

import logging
import math
import time
from collections.abc import Callable, Collection, Mapping
from functools import cached_property, partial
from typing import Any

from celery.utils.functional import maybe_list
from celery.worker import state

from ..brokers.parked import count_parked
from ..client import dead_letters
from ..compat.consumer import control_nodes, home_queue
from ..core.registry import Delivery, Event, State
from ..message import Parts
from ..request import RESENT, Outcome, Status
from ..run import revokes
from ..run.backend import keeps_states
from ..telemetry import metrics
from .background import Background
from .context import Context, Part
from .requests import Requests
from .tasks import BatchTask

logger = logging.getLogger(__name__)

#: Seconds before its ETA at which a request comes back, so that the way costs it no time.
_LEAD = 10
#: Seconds after a failed lookup until the next: for a request that is held, and one that is parked.
_ASK_AGAIN = 2
_ASK_PARKED_AGAIN = 300
#: Seconds for which a request may be overdue for want of an answer, if it has no ``max_outage``.
_MOST_OVERDUE = 900
_WARN_EVERY = 60
_UNKNOWN = "Could not look up whether %d requests are revoked, so they wait: %r"
_UNSTORED = "Could not store %d revokes: %r"

#: What each request can be revoked by.
Names = dict[Delivery, list[str]]
Readmit = Callable[[list[Delivery]], None]


class Etas(Part):
    def __init__(self, context: Context, requests: Requests) -> None:
        super().__init__(context)
        self._app = self.consumer.app
        self._requests = requests
        self._background = Background(self._app, "batches-etas")
        #: The revokes that the broker or the backend has yet to be told.
        self._unsent: set[str] = set()
        #: The requests whose lookup has failed, until the next one begins.
        self._unknown: dict[tuple[BatchTask, Readmit], Names] = {}
        self._next_lookup = 0.0
        self._next_warning = 0.0
        self._next_count = 0.0

    @cached_property
    def _backend_keeps_revokes(self) -> bool:
        """With no remote control, as on SQS, there are none."""
        is_needed = not self.connector.broker.revokes and control_nodes(self.consumer)
        return bool(is_needed and keeps_states(self._app.backend))

    def sort_out(
        self,
        batch_task: BatchTask,
        arrivals: Mapping[Delivery, Parts],
        readmit: Readmit,
    ) -> None:
        """See to the new arrivals that have an ETA. Those that are left ready are to be placed."""
        dated = {each: parts for each, parts in arrivals.items() if each.has_new_eta}
        if not dated:
            return
        for delivery in dated:
            delivery.has_new_eta = False
        names = {delivery: _names_of(delivery, parts) for delivery, parts in dated.items()}
        if self._backend_keeps_revokes:
            # The backend is slow to ask, and one that is about to be parked will be asked about.
            horizon = time.monotonic() + (batch_task.options.park_after or math.inf)
            asked = {d: names.pop(d) for d in dated if not self._can_wait(d, dated[d], horizon)}
            if asked := self._defer(asked):
                self._background.call(partial(self._ask_backend, batch_task, asked, readmit))
        self._see_to(batch_task, names, readmit, self._ask_broker(names))

    def on_revoke(self, ids: Collection[str], stamps: Mapping[str, Any]) -> None:
        names = [*map(str, ids), *_stamp_names(stamps)]
        if not (names and self.tasks.batches and self.connector.latest):
            return
        if self.connector.broker.revokes or self._backend_keeps_revokes:
            self._unsent.update(names)
            self._store_revokes()

    def review(self, now: float) -> None:
        self._store_revokes()
        if self._unknown and now >= self._next_lookup:
            self._next_lookup = now + _ASK_AGAIN
            self._ask_again()
        if now >= self._next_count and metrics.has_provider():
            self._next_count = now + dead_letters.MEASURE_EVERY
            tasks = [each.task for each in self.tasks.batches.values() if each.options.park_after]
            self._background.call(partial(self._count, tasks))

    def _see_to(
        self, batch_task: BatchTask, names: Names, readmit: Readmit, revoked: set[str] | Exception
    ) -> None:
        """Act on a lookup, which has given what is revoked or an error."""
        if isinstance(revoked, Exception):
            if time.monotonic() >= self._next_warning:
                self._next_warning = time.monotonic() + _WARN_EVERY
                logger.warning(_UNKNOWN, len(names), revoked)
            self._park(batch_task, names, min(self._longest_away, _ASK_PARKED_AGAIN))
            for delivery in names:  # one that the broker refuses to park is looked up again
                delivery.has_new_eta = delivery.state is State.PUBLISHING
            self._unknown.setdefault((batch_task, readmit), {}).update(self._defer(names))
            return
        for delivery, own in names.items() if revoked else ():
            if not revoked.isdisjoint(own):
                state.revoked.add(delivery.id)
                self._requests.is_revoked(delivery)
        self._park(batch_task, names, self._longest_away)

    def _defer(self, names: Names) -> Names:
        """Hold those that are ready until ``_answer``, and return them."""
        deferred = self.registry.move(names, Event.DEFER)
        self.engine.unanswered_bytes += sum(each.size for each in deferred)
        return {each: names[each] for each in deferred}

    def _park(self, batch_task: BatchTask, names: Names, longest_away: float) -> None:
        if not (park_after := batch_task.options.park_after):
            return
        now = time.monotonic()
        lead = min(_LEAD, park_after / 2)
        latest = now + longest_away
        far = []
        for delivery in names:
            eta = delivery.eta
            if (
                eta
                and eta > now + park_after
                and delivery.state is State.READY
                and delivery.claimed
            ):
                if self._finds_place(batch_task, delivery):
                    delivery.returns_at = min(eta - lead, latest)
                far.append(delivery)
        self.engine.park(batch_task.queue, far)

    @cached_property
    def _longest_away(self) -> float:
        """A request must come back, and be looked up, before the backend drops its revoke."""
        expires = self._backend_keeps_revokes and self._app.backend.prepare_expires(None)
        return expires / 2 if expires else math.inf

    def _can_wait(self, delivery: Delivery, parts: Parts, horizon: float) -> bool:
        is_new = not (delivery.redelivered or RESENT in parts.headers)
        is_far = (delivery.eta or 0) > horizon + _LEAD
        return is_new and is_far and self.connector.broker.can_park(delivery.queue)

    def _finds_place(self, batch_task: BatchTask, delivery: Delivery) -> bool:
        """An SQS FIFO queue delays nothing, so a partition's request waits in the plain queue."""
        broker = self.connector.broker
        if broker.can_park(delivery.queue):
            return True
        is_partitioned = batch_task.options.partitions and not broker.crash_log
        home = home_queue(batch_task.task) if is_partitioned else None
        if home and broker.can_park(home.name):
            delivery.passed_to = home.name, {}
            return True
        if batch_task.first_time("unparked"):
            logger.warning(
                "%s: the queue %s cannot park requests whose ETA is far off, so the worker holds "
                "them. Beyond half of batches_buffer_bytes, they keep going round the queue.",
                *(batch_task.name, delivery.queue),
            )
        return False

    def _ask_broker(self, names: Names) -> set[str] | Exception:
        broker = self.connector.broker
        every = [name for own in names.values() for name in own]
        try:
            return broker.revokes.find(every) if broker.revokes else set()
        except broker.connection_errors:  # the requests go back to their queue
            raise
        except Exception as exc:
            return exc

    def _store_revokes(self) -> None:
        broker = self.connector.live
        if self._unsent and self._backend_keeps_revokes:
            names = list(self._unsent)
            self._unsent.clear()
            self._background.call(partial(self._tell_backend, names))
        elif self._unsent and broker and broker.revokes:
            try:
                broker.revokes.add(list(self._unsent))
                self._unsent.clear()
            except Exception as exc:
                logger.warning(_UNSTORED, len(self._unsent), exc)

    def _tell_backend(self, names: list[str]) -> None:
        try:
            with self._background.lock:
                revokes.store(self._app.backend, names)
        except Exception as exc:
            logger.warning(_UNSTORED, len(names), exc)
            self.loop.post(self._unsent.update, names)

    def _ask_backend(self, batch_task: BatchTask, names: Names, readmit: Readmit) -> None:
        revoked: set[str] | Exception
        try:
            with self._background.lock:
                every = [name for own in names.values() for name in own]
                revoked = revokes.find(self._app.backend, every)
        except Exception as exc:
            revoked = exc
        self.loop.post(self._answer, batch_task, names, readmit, revoked)

    def _ask_again(self) -> None:
        for (batch_task, readmit), names in list(self._unknown.items()):
            if self._backend_keeps_revokes:
                self._background.call(partial(self._ask_backend, batch_task, names, readmit))
            else:  # if the connection turns out to be lost, they stay for the next time
                self.loop.post(self._answer, batch_task, names, readmit, self._ask_broker(names))
            del self._unknown[batch_task, readmit]

    def _answer(
        self, batch_task: BatchTask, names: Names, readmit: Readmit, revoked: set[str] | Exception
    ) -> None:
        """Act on the lookup of requests that have waited for it."""
        self.engine.unanswered_bytes -= sum(each.size for each in names)
        self.engine.stir(batch_task.name)
        waiting = {each: own for each, own in names.items() if each.state is State.SCHEDULED}
        self.registry.move(waiting, Event.DUE)
        if isinstance(revoked, Exception):
            limit = time.monotonic() - (batch_task.options.max_outage or _MOST_OVERDUE)
            error = RuntimeError(f"Could not look up whether the request is revoked: {revoked!r}")
            for delivery in [each for each in waiting if (each.eta or each.received) < limit]:
                del waiting[delivery]
                self._requests.fail(delivery, Outcome(Status.FAILED, error))
        if waiting:
            self._see_to(batch_task, waiting, readmit, revoked)
            readmit([each for each in waiting if each.state is State.READY])

    def _count(self, tasks: list[Any]) -> None:
        try:
            with self._background.lock, dead_letters.connect(self._app) as channel:
                for task in tasks:
                    metrics.note_level("parked", task.name, count_parked(channel, task).total)
        except Exception as exc:
            logger.info("Could not count the parked requests: %r", exc)


def _names_of(delivery: Delivery, parts: Parts) -> list[str]:
    """List what a request can be revoked by."""
    stamps = parts.headers.get("stamps") if delivery.stamped else None
    return [delivery.id, *_stamp_names(stamps)] if isinstance(stamps, dict) else [delivery.id]


def _stamp_names(stamps: Mapping[str, Any]) -> list[str]:
    return [f"{name}={each}" for name, value in stamps.items() for each in maybe_list(value) or ()]
