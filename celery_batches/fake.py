"""A worker for tests: the real buffer and run code, with a clock that is moved by hand."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any
from unittest import mock

from celery import Celery, uuid
from celery.backends.base import KeyValueStoreBackend
from celery.exceptions import TimeoutError
from kombu import Connection
from kombu.compression import decompress
from kombu.serialization import prepare_accept_content

from .client.dead_letters import Letter
from .client.dead_letters import connection as letter_queues
from .client.dead_letters.memory import MemoryQueue
from .compat.producer import Outgoing, collect, using_backend
from .compat.tasks import unproxied
from .core.flush import members, only
from .core.policy import Action, decide
from .core.registry import Delivery
from .core.schedule import Schedule
from .message import Item, Parts, RawMessage, as_parts, build_request, read_call, time_in
from .options import Options
from .request import Outcome, SimpleRequest, Status, cause_of
from .run import aio
from .run.batch import record_unfinished, run_items
from .run.protocol import Batch, Ending
from .task import Batches
from .worker.task_queue import Arrival, classify, limits_of, policy_of, reads_requests, rules_of

#: Sums of seconds are not exact.
_SLACK = 1e-6


@dataclass
class _Queue:
    task: Any
    options: Options
    schedule: Schedule


@dataclass
class FakeWorker:
    """Runs a batch as soon as it is due, in the calling thread. A run takes no time."""

    _app: Celery
    _queues: dict[str, _Queue]
    #: The requests of each run so far, the parts of an isolated batch included.
    batches: list[list[SimpleRequest]] = field(default_factory=list)
    #: Why each was flushed.
    reasons: list[str] = field(default_factory=list)
    #: The requests that were published to a ``dead_letter_queue``, each with its error.
    dead_letters: list[tuple[SimpleRequest, BaseException]] = field(default_factory=list)
    #: The task, arguments and keywords of each call that was sent to another task.
    other_calls: list[tuple[str, Any, Any]] = field(default_factory=list)
    letters: list[tuple[Letter, Any]] = field(default_factory=list)
    _now: float = 0
    _inbox: list[Parts] = field(default_factory=list)
    #: They wait for ``advance``, or a body that always requeues would never let a call return.
    _requeued: list[Parts] = field(default_factory=list)
    _working: bool = False

    def __post_init__(self) -> None:
        self._began = self._app.now()
        self._serials = itertools.count()
        self._accept = prepare_accept_content(self._app.conf.accept_content)

    def advance(self, seconds: float | timedelta = 0) -> None:
        """Move the clock, and run what becomes due on the way, each at its time."""
        seconds = seconds.total_seconds() if isinstance(seconds, timedelta) else seconds
        if not 0 <= seconds < math.inf:
            raise ValueError(f"The clock cannot move by {seconds} seconds")
        end, self._inbox, self._requeued = self._now + seconds, self._inbox + self._requeued, []
        self._work()
        while (when := self._next_event()) <= end + _SLACK:
            self._now = max(self._now, when)
            self._work()
        self._now = max(self._now, end)

    def _next_event(self) -> float:
        schedules = [queue.schedule for queue in self._queues.values()]
        return min(min(each.next_flush(), each.next_event()) for each in schedules)

    def now(self) -> Any:
        """Return the time on the clock, as ``app.now()`` does meanwhile."""
        return self._began + timedelta(seconds=self._now)

    def _seconds(self, moment: Any) -> float:
        return float((moment - self._began).total_seconds()) if moment else math.inf

    def receive(self, message: Outgoing) -> None:
        exchange, key, priority, content_type, encoding = message.route[:5]
        body = message.body.encode() if isinstance(message.body, str) else message.body
        if compression := message.headers.get("compression"):
            body = decompress(body, compression)
        route = {"exchange": exchange, "routing_key": key}
        properties = {**message.properties, "priority": priority}
        self._inbox.append(Parts(message.headers, properties, route, content_type, encoding, body))
        self._work()

    def _work(self) -> None:
        """What a body sends waits until its run has ended."""
        if self._working:
            return
        self._working = True
        try:
            while self._inbox or any(map(self._run_next, self._queues.values())):
                if self._inbox:
                    self._buffer(self._inbox.pop(0))
        finally:
            self._working = False

    def _buffer(self, parts: Parts) -> None:
        headers, (args, kwargs, _) = read_call(parts, self._accept)
        if not (queue := self._queues.get(headers["task"])):
            self.other_calls.append((headers["task"], args, kwargs))
            return
        delivery = Delivery(headers["task"], headers["id"], parts, self._now)
        delivery.expires = self._seconds(time_in(headers, "expires"))
        if delivery.expires < self._now:
            self._record(queue, [delivery], Outcome(Status.EXPIRED))
            return
        delivery.serial = next(self._serials)
        due = self._seconds(time_in(headers, "eta"))
        eta = due if self._now + _SLACK < due < math.inf else None
        try:
            request = self._request(queue, parts) if reads_requests(queue.options) else None
            place = classify(queue.options, request, Arrival(delivery, parts, eta))
        except Exception as exc:
            self._record(queue, [delivery], Outcome(Status.FAILED, exc))
            return
        delivery.key = place[0]
        if eta is not None:
            queue.schedule.buffer.schedule(delivery, eta, *place)
        else:
            queue.schedule.buffer.add(delivery, self._now, *place)

    def _run_next(self, queue: _Queue) -> bool:
        queue.schedule.advance(self._now)
        if not (run := queue.schedule.take(self._now)):
            return False
        if expired := [d for d in members(run.flush) if d.expires < self._now]:
            self._record(queue, expired, Outcome(Status.EXPIRED))
        run.flush = only(run.flush, lambda delivery: delivery not in expired)
        deliveries = members(run.flush)
        batch = self._batch(deliveries)
        batch.plan(run.flush, *queue.schedule.leaves_failures_open(run))
        requests = (self._request(queue, delivery.message) for delivery in run.flush.items)
        if valid := [request for request in requests if not request._invalid]:
            self.batches.append(valid)
            self.reasons.append(batch.reason)
        ending = aio.clear_of_loop(queue.task, lambda: self._run(queue.task, batch))
        again = self._settle(queue, deliveries, ending)
        for bad in queue.schedule.end(run, self._now, ending.health, again):
            self._record(queue, [bad], Outcome(Status.FAILED, bad.error or ending.cause))
        return True

    def _run(self, task: Any, batch: Batch) -> Ending:
        with using_backend(self._app, task.backend):  # an async body may be on another thread
            return run_items(task, batch)

    def _record(self, queue: _Queue, deliveries: list[Delivery], outcome: Outcome) -> None:
        batch, wanted = self._batch(deliveries), [outcome] * len(deliveries)
        ending = record_unfinished(queue.task, batch, wanted, contextlib.nullcontext())
        self._settle(queue, deliveries, ending)

    def _settle(self, queue: _Queue, deliveries: list[Delivery], ending: Ending) -> set[Delivery]:
        """Do what the worker's policy says, and return the requests that are to run again here."""
        policy = replace(policy_of(queue.task, queue.options), reruns_in_place=False)
        again = set()
        for delivery, outcome in zip(deliveries, ending.outcomes, strict=True):
            action, parts = decide(outcome.status, policy).action, delivery.message
            if action is Action.DEAD_LETTER:
                self.dead_letters.append((self._request(queue, parts), cause_of(outcome)))
                message = RawMessage(None, None, as_parts, parts, 0)
                notes = (
                    repr(cause_of(outcome)),
                    delivery.key,
                    outcome.traceback,
                    len(deliveries) == 1,
                )
                letter = Letter(delivery.task, delivery.id, "fake", message, *notes)
                self.letters.append((letter, self.now()))
            elif action is Action.REQUEUE:
                route = {**parts.delivery_info, "redelivered": True}
                self._requeued.append(parts._replace(delivery_info=route))
            elif action is Action.RERUN:
                delivery.error = ending.cause
                again.add(delivery)
        return again

    def _batch(self, deliveries: list[Delivery]) -> Batch:
        items: list[Item] = [(as_parts, delivery.message) for delivery in deliveries]
        return Batch(uuid(), "fake", items, [delivery.id for delivery in deliveries])

    def _request(self, queue: _Queue, parts: Parts) -> SimpleRequest:
        return build_request(parts, queue.task, "fake", self._accept)


class _Results(KeyValueStoreBackend):  # type: ignore[misc]
    implements_incr = True

    def __init__(self, app: Any) -> None:
        super().__init__(app=app)
        self._values: dict[Any, Any] = {}

    def get(self, key: Any) -> Any:
        return self._values.get(key)

    def set(self, key: Any, value: Any) -> None:
        self._values[key] = value

    def delete(self, key: Any) -> None:
        self._values.pop(key, None)

    def incr(self, key: Any) -> int:
        self._values[key] = count = self._values.get(key, 0) + 1
        return int(count)

    def wait_for(self, task_id: str, *args: Any, **kwargs: Any) -> Any:
        meta = self.get_task_meta(task_id)
        if meta["status"] not in self.READY_STATES:
            raise TimeoutError(f"{task_id} is {meta['status']}, and only advance() moves the clock")
        return meta


@contextlib.contextmanager
def fake_worker(task: Any, *others: Any) -> Iterator[FakeWorker]:
    """Stand in for the broker, the result backend and a worker of these tasks of one app.

    Calls are serialized as usual. All is as it was afterwards, though the results stay readable.
    """
    tasks = [unproxied(each) for each in (task, *others)]
    if wrong := [each for each in tasks if not isinstance(each, Batches)]:
        raise TypeError(f"{wrong[0]!r} is not a Batches task")
    app, queues = tasks[0].app, {}
    for each in tasks:
        options = Options.of(each)
        limits = limits_of(options, app.conf.worker_prefetch_multiplier)
        queues[each.name] = _Queue(each, options, Schedule(limits, rules_of(options)))
    worker, send_task = FakeWorker(app, queues), app.send_task

    def send(*args: Any, **options: Any) -> Any:
        producer = app.amqp.Producer(connection, auto_declare=False)
        with collect(producer) as messages:
            result = send_task(*args, **{**options, "producer": producer, "declare": []})
        for message in messages[:1]:  # a second is the event that tells of it
            worker.receive(message)
        return result

    def refuse(*args: Any, **kwargs: Any) -> None:
        raise NotImplementedError("fake_worker has no remote control")

    not_eager = {"task_always_eager": False}
    if app.namespace:
        not_eager[f"{app.namespace}_TASK_ALWAYS_EAGER"] = False
    with contextlib.ExitStack() as stack:
        connection = stack.enter_context(Connection("memory://"))
        stack.enter_context(using_backend(app, _Results(app)))
        stack.enter_context(mock.patch.multiple(app, send_task=send, now=worker.now))
        stack.enter_context(mock.patch.dict(app.conf.changes, not_eager))
        stack.enter_context(mock.patch.object(app.control, "broadcast", refuse))
        letters = contextlib.nullcontext(MemoryQueue(worker.letters, worker.receive))
        stack.enter_context(mock.patch.object(letter_queues, "open_queue", lambda task: letters))
        yield worker
