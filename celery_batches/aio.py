"""Run ``async def`` bodies on an event loop that lasts, so that they can keep connections."""

from __future__ import annotations

import asyncio
import contextlib
import os
import threading
from collections.abc import Awaitable
from typing import Any

# By process and native thread. gevent and eventlet make ``threading.local`` local to a greenlet,
# but asyncio allows one running loop in a native thread, so there the bodies take turns.
_loops: dict[tuple[int, int], tuple[asyncio.AbstractEventLoop, threading.Lock]] = {}


def run(body: Awaitable[Any]) -> Any:
    key = os.getpid(), threading.get_native_id()
    if key not in _loops:
        _loops[key] = asyncio.new_event_loop(), threading.Lock()
    loop, turn = _loops[key]
    with turn:
        future = asyncio.ensure_future(body, loop=loop)
        try:
            return loop.run_until_complete(future)
        finally:
            # A time limit interrupts the loop, not the body, which would wake in the next batch.
            if future.cancel():
                with contextlib.suppress(asyncio.CancelledError, Exception):
                    loop.run_until_complete(future)
