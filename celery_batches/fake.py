"""A worker for tests: the real engine and run code, with a clock that is moved by hand."""

from __future__ import annotations

import asyncio
import builtins
import contextlib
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

from .client import calls
from .client.dead_letters import Letter
from .client.dead_letters import connection as letter_queues
from .client.dead_letters.memory import MemoryQueue
from .compat.producer import Outgoing, collect, using_backend
from .compat.tasks import unproxied
from .core.clock import ManualClock
from .core.engine import Claim, Engine, Record
from .core.flush import members
from .core.registry import BrokerAction, Delivery
from .core.schedule import Run
from .core.task_queue import TaskQueue
from .core.waits import ALL, name_of
from .message import Parts, RawMessage, as_parts, build_request, read_call, time_in
from .options import Options
from .request import ALONE, Outcome, SimpleRequest, Status, cause_of
from .run.batch import record_unfinished, run_items
from .run.errors import Errors
from .run.protocol import Batch
from .task import Batches
from .worker.letters import letter_of
from .worker.places import place_of, reads_requests
from .worker.tasks import config_of

#: Sums of seconds are not exact.
_SLACK = 1e-6
#: The real seconds that other coroutines get to join a batch, before a caller moves the clock.
_TURN = 0.01


@dataclass
class FakeWorker:
    """Runs a batch as soon as it is due, in the calling thread. A run takes no time."""

    _app: Celery
    _tasks: dict[str, Any]
    #: The requests of each run so far, the parts of an isolated batch included.
    batches: list[list[SimpleRequest]] = field(default_factory=list)
    #: Why each was flushed.
    reasons: list[str] = field(default_factory=list)
    #: The requests that were published to a ``dead_letter_queue``, each with its error.
    dead_letters: list[tuple[SimpleRequest, BaseException]] = field(default_factory=list)
    #: The task, arguments and keywords of each call that was sent to another task.
    other_calls: list[tuple[str, Any, Any]] = field(default_factory=list)
    #: Those of them that are still in the queue, each with its time.
    letters: list[tuple[Letter, Any]] = field(default_factory=list)
    _clock: ManualClock = field(default_factory=ManualClock)
    _inbox: list[Parts] = field(default_factory=list)
    #: They wait for ``advance``, or a body that always requeues would never let a call return.
    _requeued: list[Parts] = field(default_factory=list)
    _working: bool = False

    def __post_init__(self) -> None:
        self._began = self._app.now()
        self._options = {name: Options.of(task) for name, task in self._tasks.items()}
        self._engine = Engine(self._clock, lambda delivery: str(delivery.serial))
        for name, task in self._tasks.items():
            config = config_of(task, self._options[name], self._app.conf.worker_prefetch_multiplier)
            policy = replace(config.policy, reruns_in_place=False)
            self._engine.configure(name, replace(config, policy=policy))
        self._accept = prepare_accept_content(self._app.conf.accept_content)

    def advance(self, seconds: float | timedelta = 0) -> None:
        """Move the clock, and run what becomes due on the way, each at its time."""
        seconds = seconds.total_seconds() if isinstance(seconds, timedelta) else seconds
        if not 0 <= seconds < math.inf:
            raise ValueError(f"The clock cannot move by {seconds} seconds")
        clock = self._clock
        end = clock.now + seconds
        self._inbox += self._requeued
        self._requeued = []
        self._work()
        while (when := self._engine.next_look()) <= end + _SLACK:
            clock.now = max(clock.now, when)
            self._work()
        clock.now = max(clock.now, end)

    async def wait_for(self, result: Any, timeout: float | None) -> None:
        """Move the clock until a call has its result, as ``await task.call()`` does."""
        if self._working:
            raise RuntimeError(
                "fake_worker runs one batch at a time, so a body cannot await a call"
            )
        clock = self._clock
        end = clock.now + (timeout or math.inf)
        while not result.ready():
            await asyncio.sleep(_TURN)
            self.advance()
            if result.ready():
                return
            when = min(self._engine.next_look(), end)
            if when == math.inf or clock.now >= end:
                # A request expires only once its time has passed.
                self.advance(2 * _SLACK)
                raise builtins.TimeoutError(f"{result.id} is still {result.state}")
            self.advance(max(when - clock.now, 0))

    def pause(self, task: Any, key: object = None) -> None:
        """Do ``control batches_pause``, for a task or for one of its keys."""
        self._engine.queues[task.name].waits.pause(ALL if key is None else name_of(key))

    def resume(self, task: Any, key: object = None) -> None:
        """Do ``control batches_resume``, and run what is due."""
        self._engine.queues[task.name].waits.resume(ALL if key is None else name_of(key))
        self._engine.stir(task.name)
        self._work()

    def now(self) -> Any:
        """Return the time on the clock, as ``app.now()`` does meanwhile."""
        return self._began + timedelta(seconds=self._clock.now)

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
            while self._inbox or self._engine.next_look() <= self._clock.now:
                if self._inbox:
                    self._admit(self._inbox.pop(0))
                    continue
                for command in self._engine.look():
                    if isinstance(command, Record):
                        self._record(*command)
                    elif isinstance(command, Claim) and (run := self._engine.take(command.queue)):
                        self._run(command.queue, run)
                self._settle()
        except BaseException:
            self._engine.drop_claims()  # which may have been left unanswered
            raise
        finally:
            self._working = False

    def _admit(self, parts: Parts) -> None:
        headers, (args, kwargs, _) = read_call(parts, self._accept)
        if not (options := self._options.get(headers["task"])):
            self.other_calls.append((headers["task"], args, kwargs))
            return
        now = self._clock.now
        message = RawMessage(None, None, as_parts, parts, 0)
        delivery = Delivery(headers["task"], headers["id"], message, now, claimed=True)
        delivery.queue = "fake"
        delivery.alone = bool(headers.get(ALONE))
        delivery.expires = self._seconds(time_in(headers, "expires"))
        if now + _SLACK < (due := self._seconds(time_in(headers, "eta"))) < math.inf:
            delivery.eta = due
        self._engine.registry.add(delivery)
        if self._has_expired(delivery):
            return
        try:
            request = self._request(delivery) if reads_requests(options) else None
            self._engine.place(delivery, place_of(options, request, delivery, parts))
        except Exception as exc:
            self._engine.fail(delivery, Outcome(Status.FAILED, exc))

    def _has_expired(self, delivery: Delivery) -> bool:
        if has_expired := delivery.expires < self._clock.now:
            self._engine.fail(delivery, Outcome(Status.EXPIRED))
        return has_expired

    def _run(self, queue: TaskQueue, run: Run) -> None:
        task = self._tasks[queue.name]
        for delivery in members(run.flush):
            self._has_expired(delivery)
        if not self._engine.submit(queue, run):
            return
        batch = _batch_of(run)
        batch.plan(queue, run)
        if valid := [each for each in map(self._request, run.flush.items) if not each._invalid]:
            self.batches.append(valid)
            self.reasons.append(batch.reason)
        ending = run_items(task, batch)
        run.health = ending.health
        if ending.pause:
            self._engine.pause_key(queue, run.key, ending.pause)
        outcomes = [
            each._replace(traceback=None) if ending.errors.has_unlogged_cause(each) else each
            for each in ending.outcomes
        ]
        self._engine.end(queue, run, outcomes, Outcome(Status.FAILED, ending.cause))

    def _record(self, queue: TaskQueue, run: Run, outcomes: list[Outcome]) -> None:
        task = self._tasks[queue.name]
        ending = record_unfinished(task, _batch_of(run), outcomes, contextlib.nullcontext())
        self._engine.end(queue, run, ending.outcomes)

    def _settle(self) -> None:
        """Be a broker that accepts everything."""
        settlement = self._engine.settlement
        while settlement.to_publish:
            outbox, deliveries = settlement.to_publish.popitem()
            for delivery in deliveries:
                assert delivery.failure is not None
                cause = cause_of(delivery.failure)
                self.dead_letters.append((self._request(delivery), cause))
                failure = delivery.failure._replace(value=Errors()[cause].text)
                letter = letter_of(delivery, failure, self._began)
                self.letters.append((letter, self.now()))
            settlement.published(outbox, deliveries)
        for delivery in settlement.owed.get(BrokerAction.REQUEUE, ()):
            parts = delivery.message.parts()
            route = {**parts.delivery_info, "redelivered": True}
            self._requeued.append(parts._replace(delivery_info=route))
        settlement.owed.clear()

    def _request(self, delivery: Delivery) -> SimpleRequest:
        task = self._tasks[delivery.task]
        request = build_request(delivery.message.parts(), task, "fake", self._accept)
        request.retries += delivery.retries
        return request


def _batch_of(run: Run) -> Batch:
    items = [(each.message.decode, each.message.data) for each in run.deliveries]
    return Batch(uuid(), "fake", items, [each.id for each in run.deliveries])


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
    app = tasks[0].app
    worker = FakeWorker(app, {each.name: each for each in tasks})
    send_task = app.send_task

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
        stack.enter_context(mock.patch.dict(calls.fakes, {app: worker.wait_for}))
        letters = contextlib.nullcontext(MemoryQueue(worker.letters, worker.receive))
        stack.enter_context(mock.patch.object(letter_queues, "open_queue", lambda task: letters))
        yield worker
