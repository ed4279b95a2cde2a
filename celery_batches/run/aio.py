"""Run ``async def`` bodies on the process's one event loop, which has a thread of its own.

The pool's thread or greenlet hands its body to the loop and waits. So time limits and kills reach
the waiter as they would reach a sync body, and it passes them on as a cancellation.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import socket
import sys
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine
from contextvars import ContextVar
from typing import Any, TypeVar
from weakref import WeakSet

from celery import current_app
from celery.utils.threads import get_ident

from ..compat import green
from ..compat.pool import native
from ..compat.tasks import close_django_connections, lending_current_task, raise_soft_limit_in
from ..compat.types import App

logger = logging.getLogger(__name__)

T = TypeVar("T")

#: By process. A fork has its parent's too, and must neither use nor close that.
_loops: dict[int, asyncio.AbstractEventLoop] = {}
#: By the thread or greenlet that waits for each.
_runs: dict[object, _Run] = {}
_started: ContextVar[WeakSet[asyncio.Task[Any]]] = ContextVar("celery_batches_started")


def run(app: App, body: Coroutine[Any, Any, T], closes_connections: bool = False) -> T:
    """Run a coroutine to its end on the loop, with the caller's context and current task."""
    loop = _get_loop()
    if green.running_loop() is loop:
        body.close()
        raise RuntimeError(
            "An async body cannot run a batch eagerly, for that would wait for the event loop "
            "that it is blocking. Use await asyncio.to_thread(task.apply, args)"
        )
    green.share_with_threads(app)
    job = _Run(body, closes_connections)
    waiter = get_ident()
    with lending_current_task(), job.reader:
        try:
            _runs.setdefault(waiter, job)  # a deferred function may run another body
            loop.call_soon_threadsafe(job.start)
            job.wait()
        except BaseException:
            loop.call_soon_threadsafe(job.cancel)
            job.wait()
            raise
        finally:
            if _runs.get(waiter) is job:
                del _runs[waiter]
    try:
        result: T = job.task.result()
    except asyncio.CancelledError as exc:  # no Exception, so it would count as a lost process
        raise RuntimeError("The batch was cancelled") from exc
    finally:
        del job.task  # which with its error and this frame would be a cycle that holds the batch
    return result


def defer(function: Callable[[], None], waiter: object) -> bool:
    """Have a thread or greenlet run a function if it waits for an async body, and say if it does.

    The functions run in order, and all before ``run`` ends. An error in one is only logged.
    """
    job = _runs.get(waiter)
    return job is not None and job.post(function)


class _Run:
    """A body on the loop, and the way back to its waiter."""

    task: asyncio.Task[Any]

    def __init__(self, body: Coroutine[Any, Any, Any], closes_connections: bool) -> None:
        self._body = body
        self._closes_connections = closes_connections and "django.db" in sys.modules
        self._set_current_app = current_app.set_current
        #: What the waiter is to call. ``None`` comes last, and stays.
        self._calls: deque[Callable[[], None] | None] = deque()
        #: It guards the writer, and that nothing is posted after the end.
        self._lock = native("_thread", "allocate_lock")()
        self._has_ended = False
        # A socket is the one thing that threads and greenlets can all wait for, and that a signal
        # interrupts.
        self.reader, self._writer = socket.socketpair()
        self.reader.setblocking(True)
        self._writer.setblocking(False)

    def start(self) -> None:
        self._set_current_app()
        self.task = asyncio.Task(self._supervise())
        self.task.add_done_callback(self._end)

    def cancel(self) -> None:
        if hasattr(self, "task"):
            self.task.cancel()
        else:  # the waiter was interrupted before it had asked for the start
            self._end()

    def post(self, function: Callable[[], None] | None) -> bool:
        with self._lock:
            if self._has_ended:
                return False
            self._has_ended = function is None
            self._calls.append(function)
            with contextlib.suppress(OSError):  # the waiter has enough to wake it, or has gone
                self._writer.send(b".")
            return True

    def wait(self) -> None:
        calls = self._calls
        while not calls or calls[0]:
            if not calls:
                self.reader.recv(4096)
            elif function := calls.popleft():
                try:
                    function()
                except Exception as exc:
                    raise_soft_limit_in(exc)
                    logger.exception("Error in a call that an async body has deferred")

    def _end(self, _: object = None) -> None:
        self._body.close()  # it may have been cancelled before its first step
        self.post(None)
        self._writer.close()

    async def _supervise(self) -> Any:
        connections = _own_connections() if self._closes_connections else contextlib.nullcontext()
        async with connections, cancelling_on_error():
            return await self._body


@contextlib.asynccontextmanager
async def cancelling_on_error() -> AsyncIterator[None]:
    """If the block raises, cancel and await the tasks that it has started, and theirs."""
    started: WeakSet[asyncio.Task[Any]] = WeakSet()
    _started.set(started)
    try:
        yield
    except BaseException:
        while left := [task for task in started if task.cancel()]:
            await asyncio.gather(*left, return_exceptions=True)
        raise


@contextlib.asynccontextmanager
async def _own_connections() -> AsyncIterator[None]:
    """Django's async ORM works on a thread of asgiref's, whose connections Celery never closes.

    Each batch gets its own such thread, as each request does under ASGI.
    """
    asgiref = sys.modules["asgiref.sync"]
    async with asgiref.ThreadSensitiveContext():
        try:
            yield
        finally:
            await asgiref.sync_to_async(close_django_connections)()


def _new_task(loop: asyncio.AbstractEventLoop, coro: Any, **options: Any) -> asyncio.Task[Any]:
    task = asyncio.Task(coro, loop=loop, **options)
    if (started := _started.get(None)) is not None:
        started.add(task)
    return task


def _get_loop() -> asyncio.AbstractEventLoop:
    if os.getpid() not in _loops:
        ready = native("queue", "SimpleQueue")()
        native("_thread", "start_new_thread")(_turn, (ready.put,))
        if error := ready.get():
            raise error
    return _loops[os.getpid()]


def _turn(report: Callable[[Exception | None], None]) -> None:
    """Be the loop's thread. It makes the loop, for a green selector belongs to one thread."""
    try:
        loop = green.new_event_loop()
    except Exception as exc:
        return report(exc)
    loop.set_task_factory(_new_task)
    is_first = _loops.setdefault(os.getpid(), loop) is loop
    report(None)
    while is_first:
        # asyncio lets these two out of the loop, but also gives them to whoever awaits the task.
        with contextlib.suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()
    loop.close()
