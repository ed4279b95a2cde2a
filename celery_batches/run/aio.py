"""Run ``async def`` bodies on an event loop that lasts, so that they can keep connections."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import inspect
import os
import sys
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from celery import current_app
from kombu.utils.compat import detect_environment

from ..compat.tasks import close_django_connections
from ..compat.types import Task

T = TypeVar("T")

#: A process and a native thread in it.
_Place = tuple[int, int]

# gevent and eventlet make ``threading.local`` local to a greenlet, but asyncio allows one running
# loop in a native thread, so there the bodies take turns.
_loops: dict[_Place, tuple[asyncio.AbstractEventLoop, threading.Lock]] = {}
#: For a thread whose own loop is running: the thread that runs batches in its place.
_stand_ins: dict[_Place, ThreadPoolExecutor] = {}
_threads: dict[_Place, threading.Thread] = {}
_inside: contextvars.ContextVar[_Place | None] = contextvars.ContextVar("inside", default=None)


def _here() -> _Place:
    place = os.getpid(), threading.get_native_id()
    _threads[place] = threading.current_thread()
    return place


def run(body: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine to its end on this thread's loop."""
    place = _here()
    if _inside.get() == place:  # it would wait for its own turn to end
        body.close()
        raise RuntimeError("An async batch body cannot run another in the same thread")
    if place not in _loops:
        _close_abandoned()
        _loops[place] = asyncio.new_event_loop(), threading.Lock()
    loop, turn = _loops[place]
    with turn:
        context = contextvars.copy_context()
        context.run(_inside.set, place)
        future = context.run(loop.create_task, body)
        try:
            return loop.run_until_complete(future)
        except asyncio.CancelledError as exc:  # no Exception, so it would count as a lost process
            raise RuntimeError("The batch was cancelled") from exc
        finally:
            # A time limit interrupts the loop, not the body, which would wake in the next batch.
            if future.cancel():
                with contextlib.suppress(asyncio.CancelledError, Exception):
                    loop.run_until_complete(future)


async def closing_connections(body: Coroutine[Any, Any, T]) -> T:
    """Django's async ORM works on a thread of asgiref's, whose connections Celery never closes."""
    try:
        return await body
    finally:
        if "django.db" in sys.modules:
            await sys.modules["asgiref.sync"].sync_to_async(close_django_connections)()


def _close_abandoned() -> None:
    """Release the loops of threads that have ended, such as those of a web server."""
    if detect_environment() != "default":  # there the loop outlasts the greenlet that made it
        return
    for place, thread in list(_threads.items()):
        if place[0] == os.getpid() and not thread.is_alive():
            _threads.pop(place, None)
            if entry := _loops.pop(place, None):
                entry[0].close()
            if stand_in := _stand_ins.pop(place, None):
                stand_in.shutdown(wait=False)


def clear_of_loop(task: Task, run_batch: Callable[[], T]) -> T:
    """Run a batch for a caller that may itself be async, such as a view or a test.

    Loops do not nest, so an async body then runs in another thread while the caller waits.
    """
    is_async = inspect.iscoroutinefunction(task.run)
    # Under gevent and eventlet that would be a greenlet in this same thread.
    if not (is_async and _loop_is_running()) or detect_environment() != "default":
        return run_batch()
    place = _here()
    if place not in _stand_ins:
        _stand_ins[place] = ThreadPoolExecutor(1, "batches-async")
    set_current = current_app.set_current  # the current app is local to a thread

    def call() -> T:
        set_current()
        return run_batch()

    return _stand_ins[place].submit(contextvars.copy_context().run, call).result()


def _loop_is_running() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def defer(function: Callable[[], None]) -> bool:
    return False
