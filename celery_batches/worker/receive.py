"""From a batch task's message to its place in the buffer, whichever way it came."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from celery import signals
from celery.worker import state

from ..brokers import Broker, Receive
from ..core.crashes import HEADER, Crashes
from ..core.registry import Delivery, Event, State
from ..message import Parts, RawMessage, read_call, time_in, time_limits_in
from ..request import Outcome, Status
from . import events, startup
from .loop import TICK
from .requests import Requests
from .settle import Settler
from .task_queue import Arrival, Place, TaskQueue, TaskTable, classify, reads_requests


class Needs(NamedTuple):
    """What this process must read of even a plain message. All else is left to the pool."""

    #: To reject a malformed one that gets no dead letter, which an early ack would forestall.
    body: bool
    headers: bool
    events: bool
    request: bool


class Receiver:
    def __init__(self, consumer: Any, tasks: TaskTable, settler: Settler, requests: Requests):
        self._consumer, self._tasks, self._requests = consumer, tasks, requests
        self._registry, self._loop = settler.registry, settler.loop
        self._connector = settler.connector
        self._strategies: dict[str, Callable[..., None]] = {}

    def strategy(self, queue: TaskQueue) -> Callable[..., None]:
        """Return the handler to which Celery gives the task's messages."""

        def on_message(message: Any, body: Any = None, *callbacks: Any, **_: Any) -> None:
            delivery = self._requests.admit(queue.name, message, body)
            broker = self._connector.latest
            assert broker is not None
            self._note_source(broker, delivery)
            self._read_and_buffer(queue, delivery, self._needs(queue, broker), plain=False)

        self._strategies[queue.name] = on_message
        return on_message

    def receivers(self) -> dict[bytes, Receive]:
        """Return the handlers for messages that skip kombu, unless the user has wrapped ours."""
        broker, stock = self._connector.latest, self._consumer.strategies
        return {
            name.encode(): self._receiver(queue, broker)
            for name, queue in self._tasks.queues.items()
            if broker and stock.get(name) is self._strategies.get(name)
        }

    def on_decode_error(self, stock: Callable[..., Any], message: Any, exc: Exception) -> None:
        """A body that does not inflate never reaches a strategy, and Celery would ack it."""
        name = getattr(message, "headers", {}).get("task")
        if isinstance(name, str) and name in self._tasks:
            self._requests.reject_malformed(self._requests.admit(name, message, None), exc)
        else:
            stock(message, exc)

    def _receiver(self, queue: TaskQueue, broker: Broker) -> Receive:
        name, needs, lease = queue.name, self._needs(queue, broker), queue.options.lease
        now, epoch, sources = time.monotonic(), broker.epoch, broker.host.budget.queues
        lease_ends = now + broker.first_claim(lease) if lease else math.inf
        new, reads = partial(Delivery, name), any(needs)
        register, add, revoked = self._registry.add, queue.buffer.add, state.revoked or ()
        arrivals = queue.arrivals

        def receive(message: RawMessage, id: str, source: str, plain: bool) -> None:
            delivery = new(
                id, message, now, State.READY, True, source, lease, lease_ends, epoch, message.size
            )
            register(delivery)
            if name not in sources[source]:
                self._note_source(broker, delivery)
            if reads or not plain or arrivals or id in revoked:
                self._read_and_buffer(queue, delivery, needs, plain)
            elif add(delivery, now):
                self._loop.wake()

        return receive

    def _needs(self, queue: TaskQueue, broker: Broker) -> Needs:
        options, with_events = queue.options, events.enabled(self._consumer, queue.task)
        return Needs(
            body=broker.tells_reject_from_ack
            and not (options.acks_late or options.dead_letter_queue),
            headers=bool(
                with_events or options.flush_key or options.flush_weight or options.coalesce
            ),
            events=with_events,
            request=bool(queue.shows_requests or signals.task_received.receivers),
        )

    def _note_source(self, broker: Broker, delivery: Delivery) -> None:
        if delivery.queue and broker.steers_queues:
            names = broker.host.budget.queues[delivery.queue]
            if delivery.task not in names:
                names.add(delivery.task)
                self._loop.wake()

    def _read_and_buffer(
        self, queue: TaskQueue, delivery: Delivery, needs: Needs, plain: bool
    ) -> None:
        requests, eta = self._requests, None
        try:
            parts = delivery.message.parts(body_only=plain and not needs.headers)
            headers = parts.headers
            if not plain:
                # Protocol 2 always has these two, and the others may have them in the body.
                if not ("eta" in headers and "expires" in headers):
                    headers = read_call(parts, requests.accept)[0]
                eta = _take_headers(delivery, headers)
            if needs.request:
                delivery.request = requests.celery_request(delivery)
            elif needs.body:
                read_call(parts, requests.accept)
        except Exception as exc:
            requests.reject_malformed(delivery, exc)
            return
        unusual = not plain or delivery.request or delivery.id in state.revoked
        if unusual and may_be_revoked(delivery, time.time()) and requests.is_revoked(delivery):
            return
        if delivery.request:
            signals.task_received.send(sender=self._consumer, request=delivery.request)
        if needs.events:
            events.received(self._consumer, delivery, headers)
        if delivery.state is State.DONE:  # the user's code has settled it
            return
        arrival = Arrival(delivery, parts, eta if eta and eta > delivery.received else None)
        returned = not plain and self._has_returned(parts)
        if returned and queue.options.acks_late and delivery.claimed:
            delivery.crashes = Crashes()
        if returned or queue.arrivals:
            queue.arrivals.append(arrival)
            self._loop.wake()
        elif place := self.classify(queue, arrival):
            self.buffer(queue, arrival, place)

    def _has_returned(self, parts: Parts) -> bool:
        headers, broker = parts.headers, self._connector.latest
        flagged = headers.get("redelivered") or parts.delivery_info.get("redelivered")
        return bool(flagged or HEADER in headers or (broker and broker.redeliveries(parts)))

    def classify(self, queue: TaskQueue, arrival: Arrival) -> Place | None:
        """Return a request's key, weight and version, or else see to its failure."""
        delivery, parts, _ = arrival
        try:
            simple = (
                self._requests.simple(delivery, parts) if reads_requests(queue.options) else None
            )
        except Exception as exc:
            self._requests.reject_malformed(delivery, exc)
            return None
        try:
            place = classify(queue.options, simple, arrival)
        except Exception as exc:
            self._requests.fail(queue, delivery, Outcome(Status.FAILED, exc))
            return None
        delivery.key = place[0]
        return place

    def buffer(self, queue: TaskQueue, arrival: Arrival, place: Place) -> None:
        delivery, _, eta = arrival
        if eta is None:
            if queue.buffer.add(delivery, delivery.received, *place):
                self._loop.wake()
            return
        self._registry.move([delivery], Event.DEFER)
        queue.buffer.schedule(delivery, eta, *place)
        wait = eta - delivery.received
        if wait > queue.longest_eta and (broker := self._connector.latest):
            queue.longest_eta = wait + 0.1
            startup.warn_of_wait(broker, queue.name, queue.options, wait, "an ETA")
        self._loop.wake_at(min(eta, delivery.received + TICK))


def may_be_revoked(delivery: Delivery, wall_time: float) -> bool:
    """Say whether it takes a ``Request`` to tell."""
    expired = delivery.expires <= wall_time
    return bool(expired or delivery.request or delivery.stamped or delivery.id in state.revoked)


def _take_headers(delivery: Delivery, headers: dict[str, Any]) -> float | None:
    """Keep what dispatch will need, and return the ETA on the monotonic clock."""
    delivery.time_limits = time_limits_in(headers)
    delivery.stamped = bool(headers.get("stamped_headers"))
    if expires := time_in(headers, "expires"):
        delivery.expires = expires.timestamp()
    eta = time_in(headers, "eta")
    return eta.timestamp() - time.time() + time.monotonic() if eta else None
