"""From a batch task's message to its place in the engine, whether or not it came through kombu.

A request that has been delivered before, or has an ETA, waits among its task's *arrivals* until the
next tick, so that one call to the broker looks up all of them. Whatever comes behind it waits too,
and so keeps its place.
"""

import logging
import math
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from celery import signals
from celery.exceptions import WorkerLostError
from celery.worker import state

from ..brokers import Receive
from ..client.dead_letters.letter import PUT_OFF
from ..compat.types import Message
from ..core import redelivery
from ..core.crashes import HEADER, Crashes
from ..core.engine import Place
from ..core.policy import Outcome, Status
from ..core.registry import Delivery, Event, State
from ..core.schedule import UNREAD
from ..message import Parts, RawMessage, read_call, time_in, time_limits_in
from ..request import ALONE
from . import events, startup
from .context import Context, Part
from .etas import Etas
from .notes import Notes
from .partitions import Partitions
from .places import place_of, reads_requests
from .requests import Requests, may_be_revoked
from .tasks import BatchTask

logger = logging.getLogger(__name__)


class Needs(NamedTuple):
    """What this process must read of even a plain message. All else is left to the pool."""

    #: To reject a malformed one that gets no dead letter, which an early ack would forestall.
    body: bool
    headers: bool
    events: bool
    request: bool


class Receiver(Part):
    def __init__(
        self, context: Context, requests: Requests, notes: Notes, partitions: Partitions, etas: Etas
    ) -> None:
        super().__init__(context)
        self._requests = requests
        self._notes = notes
        self._partitions = partitions
        self._etas = etas
        self._strategies: dict[str, Callable[..., None]] = {}
        self._receivers: dict[bytes, Receive] = {}
        #: What those were made for.
        self._made_for: object = None
        #: Of the messages that are coming in: when they came, when the broker recorded their
        #: claim, and in which epoch.
        self._stamp: tuple[float, float, object] = 0, 0, None
        self._with_arrivals: set[BatchTask] = set()
        #: Dead letters that have failed again here, for this worker consumes their queue.
        self._letters: list[Delivery] = []

    def strategy(self, batch_task: BatchTask) -> Callable[..., None]:
        """Return the handler to which Celery gives the task's messages."""

        def on_message(message: Message, body: Any = None, *callbacks: Any, **_: object) -> None:
            delivery = self._requests.register(batch_task.name, message, body)
            self._note_source(delivery)
            self.admit(batch_task, delivery, self._needs(batch_task), plain=False)

        self._strategies[batch_task.name] = on_message
        return on_message

    def receivers(self) -> dict[bytes, Receive]:
        """Return the handlers for messages that skip kombu, unless the user has wrapped ours."""
        broker = self.connector.broker
        now = time.monotonic()
        self._stamp = now, now + broker.first_claim(0), broker.epoch
        listeners = events.are_on(self.consumer), bool(signals.task_received.receivers)
        strategies = self.consumer.strategies
        if self._made_for != (listeners, strategies):
            self._made_for = listeners, dict(strategies)
            self._receivers = {
                name.encode(): self._receiver(batch_task)
                for name, batch_task in self.tasks.batches.items()
                if strategies.get(name) is self._strategies.get(name)
            }
        return self._receivers

    def reset(self) -> None:
        """Learn that a task's options have changed, or the connection."""
        self._made_for = None

    def on_decode_error(self, stock: Callable[..., Any], message: Message, exc: Exception) -> None:
        """A body that does not inflate never reaches a strategy, and Celery would ack it."""
        name = getattr(message, "headers", {}).get("task")
        if isinstance(name, str) and name in self.tasks:
            self._requests.reject_malformed(self._requests.register(name, message, None), exc)
        else:
            stock(message, exc)

    def _receiver(self, batch_task: BatchTask) -> Receive:
        # This runs for each message, so all that it needs is looked up once.
        name = batch_task.name
        lease = batch_task.options.lease
        needs = self._needs(batch_task)
        reads = any(needs)
        new = partial(Delivery, name)
        register = self.registry.add
        buffer = batch_task.queue.buffer.add
        sources = self.engine.budget.queues
        arrivals = batch_task.arrivals
        ready = State.READY

        def receive(message: RawMessage, id: str, source: str, plain: bool) -> None:
            now, claimed_at, epoch = self._stamp
            ends = claimed_at + lease if lease else math.inf
            delivery = new(id, message, now, ready, True, source, lease, ends, epoch, message.size)
            register(delivery)
            if name not in sources[source]:
                self._note_source(delivery)
            if reads or not plain or arrivals or id in state.revoked:
                self.admit(batch_task, delivery, needs, plain)
            elif buffer(delivery, now):
                self.loop.wake()

        return receive

    def _needs(self, batch_task: BatchTask) -> Needs:
        options = batch_task.options
        with_events = events.enabled(self.consumer, batch_task.task)
        drops_failures = not (options.acks_late or options.dead_letter_queue)
        return Needs(
            body=drops_failures and self.connector.broker.tells_reject_from_ack,
            headers=with_events or bool(options.flush_weight) or reads_requests(options),
            events=with_events,
            request=bool(batch_task.shows_requests or signals.task_received.receivers),
        )

    def _note_source(self, delivery: Delivery) -> None:
        if delivery.queue and self.connector.broker.steers_queues:
            names = self.engine.budget.queues[delivery.queue]
            if delivery.task not in names:
                names.add(delivery.task)
                self.loop.wake()

    def admit(self, batch_task: BatchTask, delivery: Delivery, needs: Needs, plain: bool) -> None:
        """Read what is needed of a registered message, and give it to the engine."""
        try:
            parts = delivery.message.parts(body_only=plain and not needs.headers)
            if PUT_OFF in parts.headers and self._put_off_letter(delivery, parts):
                return
            headers = self._read(delivery, parts, needs, plain)
        except Exception as exc:
            self._requests.reject_malformed(delivery, exc)
            return
        if may_be_revoked(delivery) and self._requests.is_revoked(delivery):
            return
        if delivery.request:
            signals.task_received.send(sender=self.consumer, request=delivery.request)
        if needs.events:
            events.received(self.consumer, delivery, headers)
        if delivery.state is State.DONE:  # the user's code has settled it
            return
        if delivery.redelivered or delivery.has_new_eta or batch_task.arrivals:
            self._arrive(delivery, parts)
        elif place := self.classify(batch_task, delivery, parts):
            self._place(batch_task, delivery, place)

    def _put_off_letter(self, delivery: Delivery, parts: Parts) -> bool:
        """Leave it unread until its ETA, or one that cannot be read would fail in a spin."""
        delivery.eta = _eta_in(parts.headers)
        if delivery.eta:
            self._letters += self.registry.move([delivery], Event.DEFER)
        return bool(delivery.eta)

    def admit_letters(self) -> None:
        waiting = [delivery for delivery in self._letters if delivery.state is State.SCHEDULED]
        now = time.monotonic()
        self._letters = [delivery for delivery in waiting if (delivery.eta or 0) > now]
        for delivery in self.registry.move([d for d in waiting if (d.eta or 0) <= now], Event.DUE):
            batch_task = self.tasks.batches[delivery.task]
            self.admit(batch_task, delivery, self._needs(batch_task), plain=False)

    def _read(self, delivery: Delivery, parts: Parts, needs: Needs, plain: bool) -> dict[str, Any]:
        headers = parts.headers
        if not plain:
            # Protocol 2 always has these two, and the others may have them in the body.
            if not ("eta" in headers and "expires" in headers):
                headers = read_call(parts, self._requests.accept)[0]
            _take_headers(delivery, headers)
            self._take_history(delivery, parts)
        if needs.request:
            delivery.request = self._requests.celery_request(delivery)
        elif needs.body:
            read_call(parts, self._requests.accept)
        return headers

    def _take_history(self, delivery: Delivery, parts: Parts) -> None:
        broker = self.connector.broker
        headers = parts.headers
        count = broker.redeliveries(parts)
        flagged = headers.get("redelivered") or parts.delivery_info.get("redelivered")
        if not (flagged or count or HEADER in headers):
            return
        delivery.redelivered = True
        delivery.near_limit = broker.nears_delivery_limit(delivery.queue, headers)
        if delivery.claimed and self.tasks.options[delivery.task].acks_late:
            delivery.crashes = Crashes.from_header(headers.get(HEADER), count)

    def classify(self, batch_task: BatchTask, delivery: Delivery, parts: Parts) -> Place | None:
        """Return a request's key, weight and version, or else see to its failure."""
        options = batch_task.options
        try:
            request = self._requests.simple(delivery, parts) if reads_requests(options) else None
        except Exception as exc:
            self._requests.reject_malformed(delivery, exc)
            return None
        try:
            return place_of(options, request, delivery, parts)
        except Exception as exc:
            self._requests.fail(delivery, Outcome(Status.FAILED, exc))
            return None

    def _place(self, batch_task: BatchTask, delivery: Delivery, place: Place) -> None:
        if batch_task.options.partitions and self._pass_on(delivery, place):
            return
        if self.engine.place(delivery, place):
            self.loop.wake()
        if delivery.eta and (wait := delivery.eta - delivery.received) > batch_task.longest_eta:
            batch_task.longest_eta = wait + 0.1
            broker = self.connector.broker
            startup.warn_of_wait(broker, batch_task.name, batch_task.options, wait, "an ETA")

    def _pass_on(self, delivery: Delivery, place: Place) -> bool:
        """One whose ``flush_key`` may be fatal has its last chance where it is."""
        return place.key is not UNREAD and self._partitions.pass_on(delivery, place.key)

    # Arrivals

    def readmit(self, deliveries: list[Delivery]) -> None:
        for delivery in deliveries:
            self._arrive(delivery, delivery.message.parts())

    def _arrive(self, delivery: Delivery, parts: Parts) -> None:
        batch_task = self.tasks.batches[delivery.task]
        batch_task.arrivals[delivery] = parts
        self._with_arrivals.add(batch_task)
        self.loop.wake()

    def sort_out_arrivals(self) -> None:
        unfinished = set()
        while self._with_arrivals:
            batch_task = self._with_arrivals.pop()
            arrivals = self._take_arrivals(batch_task)
            if batch_task.arrivals:
                unfinished.add(batch_task)
            self._etas.sort_out(batch_task, _still_ready(arrivals), self.readmit)
            # A copy's count of deliveries begins anew.
            self.settlement.copy([each for each in _still_ready(arrivals) if each.near_limit])
            killers = self._look_up(batch_task, _still_ready(arrivals))
            waiting = {d: parts for d, parts in _still_ready(arrivals).items() if d not in killers}
            places = self._classify_guarded(batch_task, waiting)
            for delivery, parts in waiting.items():
                if delivery not in places:
                    places[delivery] = self.classify(batch_task, delivery, parts)
                if place := places[delivery]:
                    self._place(batch_task, delivery, place)
        self._with_arrivals = unfinished

    def _take_arrivals(self, batch_task: BatchTask) -> dict[Delivery, Parts]:
        """Leave only those that wait for older ones which the broker has yet to deliver."""
        left = _still_ready(batch_task.arrivals)
        batch_task.arrivals.clear()
        taken = {each: left.pop(each) for each in self.connector.broker.in_order(left)}
        if self.loop.stopping:
            self.settlement.hand_back(list(left))
        else:
            batch_task.arrivals.update(left)
        return taken

    def _look_up(self, batch_task: BatchTask, arrivals: Mapping[Delivery, Parts]) -> set[Delivery]:
        """Act on what is known of their earlier runs, and return those that fail as killers."""
        queue = batch_task.queue
        redeliveries = self.connector.broker.redeliveries
        counts = {d: redeliveries(parts) for d, parts in arrivals.items() if d.crashes}
        notes = self._notes.read(queue.name, counts) if counts else {}
        killers = redelivery.sort_out(self.engine, queue, counts, notes)
        for delivery in killers:
            deaths = (delivery.crashes or Crashes()).alone
            error = WorkerLostError(f"The request has killed its worker {deaths} times")
            if deaths == batch_task.options.max_crashes:
                self.engine.fail(delivery, Outcome(Status.FAILED, error))
            else:  # it has done so even as its failure was recorded, which decodes it
                logger.error("%s[%s] fails unread: %r", queue.name, delivery.id, error)
                redelivery.end_unrun(self.engine, delivery, repr(error))
        return set(killers)

    def _classify_guarded(
        self, batch_task: BatchTask, arrivals: Mapping[Delivery, Parts]
    ) -> dict[Delivery, Place | None]:
        """Call the user's functions for requests that have been here before.

        Those run in the main process, which they too may kill, so their crashes are counted.
        """
        if not reads_requests(batch_task.options):
            return {}
        most = batch_task.options.max_crashes
        places: dict[Delivery, Place | None] = {
            delivery: Place(UNREAD)
            for delivery in arrivals
            if delivery.crashes and delivery.crashes.is_last_chance(most) and delivery.eta is None
        }
        others = [delivery for delivery in arrivals if delivery not in places]
        for group in redelivery.guarded_groups(batch_task.queue, others):
            # One with an ETA has no run in which to use its last chance.
            self.history.write_ahead(group, len(group) == 1, None if group[0].eta else most)
            self._notes.write()
            places.update((each, self.classify(batch_task, each, arrivals[each])) for each in group)
            self.history.remember(group)
        self._notes.write()
        return places


def _still_ready(arrivals: Mapping[Delivery, Parts]) -> dict[Delivery, Parts]:
    return {each: parts for each, parts in arrivals.items() if each.state is State.READY}


def _take_headers(delivery: Delivery, headers: dict[str, Any]) -> None:
    delivery.time_limits = time_limits_in(headers)
    delivery.stamped = bool(headers.get("stamped_headers"))
    delivery.alone = bool(headers.get(ALONE))
    if expires := time_in(headers, "expires"):
        delivery.expires = expires.timestamp()
    delivery.eta = _eta_in(headers)
    delivery.has_new_eta = bool(headers.get("eta"))


def _eta_in(headers: dict[str, Any]) -> float | None:
    """Return the ETA on the monotonic clock, if it is still to come."""
    eta = time_in(headers, "eta")
    wait = eta.timestamp() - time.time() if eta else 0
    return time.monotonic() + wait if wait > 0 else None
