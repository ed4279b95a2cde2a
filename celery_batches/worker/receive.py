"""From a batch task's message to its place in the buffer, whichever way it came."""

import math
import random
import time
from collections.abc import Callable
from functools import partial
from operator import length_hint
from typing import Any, NamedTuple

from celery import signals
from celery.exceptions import WorkerLostError
from celery.worker import state

from ..brokers import Broker, Receive
from ..core.crashes import HEADER, Crashes, Suspect
from ..core.inflight import Delivery, Event, State
from ..message import Parts, RawMessage, read_call, time_in, time_limits_in
from ..request import Outcome, Status
from . import events, startup
from .loop import TICK
from .requests import Requests
from .settle import Settler
from .task_queue import TaskQueue, TaskTable, classify, reads_requests


class Needs(NamedTuple):
    """What this process must read of even a plain message. All else is left to the pool."""

    #: To reject a malformed one, which an early ack would forestall.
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

        def receive(message: RawMessage, id: str, source: str, plain: bool) -> None:
            delivery = new(
                id, message, now, State.READY, True, source, lease, lease_ends, epoch, message.size
            )
            register(delivery)
            if name not in sources[source]:
                self._note_source(broker, delivery)
            if reads or not plain or id in revoked:
                self._read_and_buffer(queue, delivery, needs, plain)
            elif add(delivery, now):
                self._loop.wake()

        return receive

    def _needs(self, queue: TaskQueue, broker: Broker) -> Needs:
        options, with_events = queue.options, events.enabled(self._consumer, queue.task)
        return Needs(
            body=not queue.task.acks_late and broker.tells_reject_from_ack,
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
        requests, options, eta, simple = self._requests, queue.options, None, None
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
            if reads_requests(options):
                simple = requests.simple(delivery, parts)
            elif needs.body and not delivery.request:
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
        try:
            place = classify(options, simple, length_hint(parts.body))
        except Exception as exc:
            queue.failed[delivery] = Outcome(Status.FAILED, exc)
            self._loop.wake()
            return
        delivery.key = place[0]
        if eta is not None and eta > delivery.received:
            self._registry.move([delivery], Event.DEFER)
            queue.buffer.schedule(delivery, eta, *place)
            if eta - delivery.received > queue.longest_eta and (broker := self._connector.latest):
                queue.longest_eta = eta - delivery.received + 0.1
                startup.warn_of_wait(broker, queue.name, options, eta - delivery.received, "an ETA")
            self._loop.wake_at(min(eta, delivery.received + TICK))
        elif not plain and (crashes := self._crashes(queue, delivery, parts)):
            if options.max_crashes and crashes.alone >= options.max_crashes:
                text = f"The request has killed its worker {crashes.alone} times"
                queue.failed[delivery] = Outcome(Status.FAILED, WorkerLostError(text))
            else:
                suspect = Suspect(delivery, delivery.id, crashes, *place)
                queue.schedule.add_suspect(suspect, delivery.received)
            self._loop.wake()
        elif queue.buffer.add(delivery, delivery.received, *place):
            self._loop.wake()

    def _crashes(self, queue: TaskQueue, delivery: Delivery, parts: Parts) -> Crashes | None:
        """Return what is known of the crashes that a message was in, if it is a suspect."""
        broker, options = self._connector.latest, queue.options
        if not (broker and queue.task.acks_late):
            return None
        asked = bool(options.isolate_failures or options.max_crashes)
        # A copy goes to the back of its queue, so this is only for a task that has asked for it.
        copied = asked and broker.counts_by_copies and not queue.keeps_order
        count, free = broker.redeliveries(parts), max(broker.harmless_redeliveries, not asked)
        requeues, alone = queue.requeued.get(delivery.id, (0, 0))
        count -= requeues if broker.harmless_redeliveries else 0
        if copied:
            count, free = min(count, 1), 1
        elif count > 0 and broker.harmless_redeliveries:
            queue.schedule.reverse = random.random() < 0.5
        crashes = Crashes.read(parts.headers.get(HEADER), count, free)
        if alone > (crashes.alone if crashes else 0):
            crashes = Crashes(crashes.held if crashes else alone, alone)
        if copied and count > 0:
            queue.uncounted.add(delivery)
            crashes = crashes or Crashes()
        elif crashes == Crashes():
            return None
        delivery.crashes = crashes
        return crashes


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
