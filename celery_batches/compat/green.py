"""What an event loop on a native thread needs beside gevent or eventlet.

Their selector and sockets work there as they are, on a hub of that thread's own. Their threads do
not, and nothing that waits may be shared with the worker's hub.
"""

import asyncio
import logging
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from kombu.utils.compat import detect_environment

from . import hooks
from .pool import native
from .types import App

running_loop = asyncio._get_running_loop

_DEFAULT_THREADS = 16


def new_event_loop() -> asyncio.AbstractEventLoop:
    return asyncio.new_event_loop() if detect_environment() == "default" else _Loop()


class _Threads:
    """Native threads in place of an executor's. They end once this is dropped."""

    def __init__(self, most: int) -> None:
        self._calls = native("queue", "SimpleQueue")()
        self._unstarted = most
        weakref.finalize(self, self._calls.put, None)

    def submit(self, call: Callable[[], None]) -> None:
        self._calls.put(call)
        if self._unstarted:
            self._unstarted -= 1
            native("_thread", "start_new_thread")(_work, (self._calls,))


def _work(calls: Any) -> None:
    while call := calls.get():
        call()
        del call  # or it would keep what it has worked on alive
    calls.put(None)  # for the next thread
    # A hub would keep its descriptors after its thread has ended.
    if detect_environment() == "gevent":
        sys.modules["gevent"].get_hub().destroy(destroy_loop=True)
    else:
        sys.modules["eventlet.hubs"].get_hub().abort(wait=True)


def _has_initializer(executor: Any) -> bool:
    if sys.version_info >= (3, 14):
        return bool(executor._create_worker_context().initializer)
    return bool(executor._initializer)


class _Loop(asyncio.SelectorEventLoop):
    """A patched executor's threads are greenlets of the loop's thread. One that computes would
    block the loop, and Django would refuse its queries as coming from async code."""

    def __init__(self) -> None:
        super().__init__()
        self._default = ThreadPoolExecutor(_DEFAULT_THREADS)
        self._threads: weakref.WeakKeyDictionary[Any, _Threads] = weakref.WeakKeyDictionary()

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> Any:  # type: ignore[override]
        executor = executor or self._default
        if type(executor) is not ThreadPoolExecutor or _has_initializer(executor):
            return super().run_in_executor(executor, func, *args)
        future = self.create_future()

        def call() -> None:
            try:
                end = partial(future.set_result, None if future.done() else func(*args))
            except BaseException as exc:
                end = partial(future.set_exception, exc)
            self.call_soon_threadsafe(lambda: future.done() or end())

        if executor not in self._threads:
            self._threads[executor] = _Threads(executor._max_workers)
        self._threads[executor].submit(call)
        return future


def share_with_threads(app: App) -> None:
    """Let other native threads than the caller's send tasks and log."""
    if detect_environment() == "default" or hooks.POOL_ACQUIRE.is_set(app.producer_pool):
        return
    get_ident = native("_thread", "get_ident")
    hub = get_ident()
    local = threading.local()

    def acquire(stock: Callable[..., Any], *args: Any, **options: Any) -> Any:
        if get_ident() == hub:
            return stock(*args, **options)
        if not hasattr(local, "producer"):
            local.producer = app.amqp.Producer(app.connection_for_write(), auto_declare=False)
        return local.producer

    hooks.POOL_ACQUIRE.wrap(app.producer_pool, acquire)
    for reference in logging._handlerList:  # type: ignore[attr-defined]
        if (handler := reference()) and handler.lock:
            hooks.LOG_LOCK.replace(handler, native("_thread", "RLock")())
