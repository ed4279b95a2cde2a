"""``await task.call(...)`` and ``await task.send(...)``.

A coroutine only puts its call in a dict and waits for a future. One thread publishes all that has
gathered there, and another (``replies``) hears the results. So no loop ever waits for a socket,
and any number of loops can share the two. Both threads end when the process has long made no call.
"""

import asyncio
import contextlib
import contextvars
import itertools
import math
import os
import threading
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from celery import uuid
from celery.backends.base import DisabledBackend
from celery.backends.rpc import RPCBackend
from celery.exceptions import ImproperlyConfigured, TaskRevokedError
from kombu.exceptions import OperationalError

from ..brokers.sending import giving_up_after
from ..compat.results import SentResult, own_backend
from ..compat.tasks import as_current_task, close_django_connections
from ..core.chunks import CHUNK
from ..request import AWAITED
from .publishing import Call
from .replies import Listener, Reply, connection_with_timeouts

#: Seconds without a call after which the threads end and their connections close.
IDLE = 30.0
#: Expiries are rounded down to this, so that calls of one moment can be copies of one message.
_TICK = 0.01
#: The characters that all of a process's ids begin with. The whole still has the form of a UUID.
_PREFIX = 18

#: For each app that has a ``fake_worker``, what waits for a result there.
fakes: dict[Any, Callable[[Any, float | None], Awaitable[None]]] = {}

#: Takes a producer and calls, and returns each call's result or error.
Publish = Callable[[Any, list[Call]], list[Any]]


async def send(task: Any, publish: Publish, args: Any, kwargs: Any) -> Any:
    app = task.app
    if app in fakes or app.conf.task_always_eager:
        return task.apply_async(args, kwargs)
    return await _caller_of(task).submit(task, publish, args, kwargs, app.thread_oid, None)


async def call(task: Any, publish: Publish, args: Any, kwargs: Any, timeout: float | None) -> Any:
    app = task.app
    if task.ignore_result:
        raise ImproperlyConfigured(
            f"{task.name} has ignore_result, so call() would never get an answer. Use send()."
        )
    if timeout is not None and timeout <= 0:
        raise _timed_out(task, timeout)
    try:
        if not (app in fakes or app.conf.task_always_eager):
            return await _caller_of(task).submit(task, publish, args, kwargs, None, timeout)
        result = task.apply_async(args, kwargs, reply_to=AWAITED, **_expiry(task, timeout))
        if app in fakes:
            await fakes[app](result, timeout)
        return result.get(disable_sync_subtasks=False)
    except TaskRevokedError as exc:
        # The worker can be the first to see that the time is up, above all if its clock is ahead.
        if timeout and exc.args == ("expired",):
            raise _timed_out(task, timeout) from exc
        raise


def _timed_out(task: Any, timeout: float) -> TimeoutError:
    return TimeoutError(f"{task.name} gave no result within {timeout} s")


def _expiry(task: Any, seconds: float | None) -> dict[str, Any]:
    """The task's own ``expires`` holds if it is sooner. To Celery, 0 would mean never."""
    if seconds is None:
        return {}
    own = task.expires if isinstance(task.expires, (int, float)) else None
    return {"expires": max(min(seconds, own or math.inf), 0.001)}


def _caller_of(task: Any) -> "Caller":
    """A forked process has none of its parent's threads, and must not use its connections."""
    callers: dict[Any, Caller] = vars(task.app).setdefault("batches_callers", {})
    key = os.getpid(), own_backend(task)
    return callers.get(key) or callers.setdefault(key, Caller(task.app))


class _Kind(NamedTuple):
    """What the calls that are published together have in common."""

    task: Any
    publish: Publish
    #: The task that makes the calls, if any, and its request.
    parent: Any
    parent_request: Any
    #: For ``send``, where ``rpc://`` is to reply. ``None`` stands for the listener.
    reply_to: str | None


@dataclass(slots=True)
class _Pending:
    kind: _Kind
    call: Call
    #: The expiry, in ticks of the monotonic clock.
    tick: int | None
    future: asyncio.Future[Reply]


class Caller:
    """One process's calls to one app."""

    def __init__(self, app: Any) -> None:
        self._app = app
        self._prefix = uuid()[:_PREFIX]
        #: The calls whose callers still wait, by id. A caller that leaves takes its call out.
        self.waiting: dict[str, _Pending] = {}
        #: Those of them that the sender has yet to take.
        self.unsent: dict[str, _Pending] = {}
        #: Guards ``unsent`` and ``_is_running``, and is never held during I/O.
        self._changed = threading.Condition()
        self._is_running = False
        self._listener: Listener | None = None

    async def submit(
        self,
        task: Any,
        publish: Publish,
        args: Any,
        kwargs: Any,
        reply_to: str | None,
        timeout: float | None,
    ) -> Any:
        loop = asyncio.get_running_loop()
        # Only the results that are awaited must match the listener's pattern.
        id = uuid() if reply_to else self._prefix + uuid()[_PREFIX:]
        parent = self._app.current_worker_task
        pending = _Pending(
            _Kind(task, publish, parent, parent and parent.request, reply_to),
            Call(id, args, kwargs, contextvars.copy_context(), {}),
            None if timeout is None else int((time.monotonic() + timeout) / _TICK),
            loop.create_future(),
        )
        future = pending.future
        timer = timeout and loop.call_later(
            timeout, lambda: _resolve([(future, (id, None, _timed_out(task, timeout)))])
        )
        try:
            with self._changed:
                self.waiting[id] = self.unsent[id] = pending
                if not self._is_running:
                    threading.Thread(target=self._run, name="batches-sender", daemon=True).start()
                    self._is_running = True
                self._changed.notify()
            _, value, error = await future
        finally:
            if timer:
                timer.cancel()
            with self._changed:
                self.unsent.pop(id, None)
            self.waiting.pop(id, None)
        if error is not None:
            raise error
        return value

    def _deliver(self, replies: list[Reply]) -> None:
        """Wake each loop once, however many of its callers have their answer."""
        by_loop = defaultdict(list)
        for reply in replies:
            if pending := self.waiting.pop(reply[0], None):
                by_loop[pending.future.get_loop()].append((pending.future, reply))
        for loop, answers in by_loop.items():
            with contextlib.suppress(RuntimeError):  # The loop has been closed.
                loop.call_soon_threadsafe(_resolve, answers)

    def _take(self) -> dict[_Kind, list[_Pending]]:
        """Wait for calls. If there are none to return, the sender must end."""
        kinds = defaultdict(list)
        with self._changed:
            while not self._changed.wait_for(lambda: self.unsent, IDLE):
                for id, pending in self.waiting.copy().items():
                    if pending.future.get_loop().is_closed():  # Its caller can never leave.
                        self.waiting.pop(id, None)
                if not self.waiting:
                    self._is_running = False
                    if self._listener:
                        self._listener.close()
                    self._listener = None
                    break
            for id in list(itertools.islice(self.unsent, CHUNK)):
                pending = self.unsent.pop(id)
                kinds[pending.kind].append(pending)
        return kinds

    def _run(self) -> None:
        producer = None
        while kinds := self._take():
            for kind in list(kinds):
                calls = kinds.pop(kind)
                try:
                    producer = producer or self._new_producer()
                    replies = self._send(producer, kind, calls)
                    # Only a retry replaces a dead connection, and the app may have none.
                    is_broken = any(isinstance(error, OperationalError) for *_, error in replies)
                except Exception as exc:
                    replies = [(each.call.id, None, exc) for each in calls]
                    is_broken = True
                self._deliver(replies)
                if is_broken and producer:
                    with contextlib.suppress(Exception):  # or no later call would be sent
                        producer.connection.collect()
                    producer = None
                del kind, calls, replies  # or their arguments would stay until the next call
        close_django_connections()
        if producer:
            with contextlib.suppress(Exception):
                producer.connection.release()

    def _new_producer(self) -> Any:
        """The app's pool may be exhausted, or after a bare ``fork`` hold the parent's sockets."""
        app = self._app
        return app.amqp.Producer(connection_with_timeouts(app), auto_declare=False)

    def _send(self, producer: Any, kind: _Kind, pending: list[_Pending]) -> list[Reply]:
        """Return the replies that are known already: each error, and each ``send``'s result."""
        task = kind.task
        shared = self._prepare_replies(producer, kind)
        if seconds := _patience(producer):
            shared["timeout"] = seconds
        now = time.monotonic()
        options = {
            tick: shared | _expiry(task, tick and tick * _TICK - now)
            for tick in {each.tick for each in pending}
        }
        calls = [
            each.call._replace(options=options[each.tick])
            for each in pending
            if not each.future.done()
        ]
        with contextlib.ExitStack() as stack:
            if kind.parent:
                stack.enter_context(as_current_task(kind.parent, kind.parent_request))
            results = kind.publish(producer, calls)
        replies: list[Reply] = []
        for (id, *_), result in zip(calls, results, strict=True):
            if isinstance(result, Exception):
                replies.append((id, None, result))
            elif kind.reply_to:
                replies.append((id, result and SentResult(task, result.id), None))
            elif result and result.id != id:
                text = f"{task.name}.apply_async gave the result of another call. Use send()."
                replies.append((id, None, RuntimeError(text)))
        return replies

    def _prepare_replies(self, producer: Any, kind: _Kind) -> dict[str, Any]:
        """See that the results have somewhere to go, and return the options that say where."""
        task = kind.task
        backend = task.backend
        is_rpc = isinstance(backend, RPCBackend) and not task.ignore_result
        if kind.reply_to:
            if is_rpc:  # This is the queue that ``delay`` would declare on the caller's thread.
                queue = backend.binding
                queue.name = queue.routing_key = kind.reply_to
                _declare(producer, queue)
            return {"reply_to": kind.reply_to}
        if isinstance(backend, DisabledBackend):
            raise ImproperlyConfigured(
                f"{task.name}.call() needs a result backend. Set result_backend, or use send()."
            )
        listener = self._listener or Listener(task, self._prefix, self.waiting, self._deliver)
        self._listener = listener
        if is_rpc and not listener.is_connected:  # A reply to a missing queue is dropped.
            _declare(producer, listener.queue)
        return {"reply_to": listener.queue.name}


def _declare(producer: Any, queue: Any) -> None:
    """The connection may have died since its last use, and then a second try has a new one."""
    connection = producer.connection
    declare = connection.ensure(producer, producer.maybe_declare, max_retries=1, interval_start=0)
    with giving_up_after(_patience(producer), producer):
        declare(queue)


def _patience(producer: Any) -> float | None:
    """RabbitMQ's ``read_timeout`` alone does nothing over TLS, and keeps the silent connection."""
    options = producer.connection.transport_options
    seconds: float | None = options.get("read_timeout")
    return seconds


def _resolve(answers: list[tuple[asyncio.Future[Reply], Reply]]) -> None:
    for future, reply in answers:
        if not future.done():
            future.set_result(reply)
