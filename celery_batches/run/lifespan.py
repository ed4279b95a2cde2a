"""Enter a task's ``lifespan`` once in each process, and leave it when that ends.

One asyncio task enters it, waits and leaves it, as task groups and cancel scopes require. Only the
loop's thread changes the table of lifespans, so batches that begin together need no lock.
"""

from __future__ import annotations

import asyncio
import atexit
import contextvars
import logging
import os
import time
from collections.abc import Callable
from typing import Any

from celery import signals

from ..compat.types import App, Task
from ..options import option_of, takes_one_argument
from . import aio

logger = logging.getLogger(__name__)

#: Seconds for which a process that is ending waits for its lifespans.
PATIENCE = 10


class _Lifespan:
    def __init__(self, function: Callable[..., Any], app: App) -> None:
        #: It has been entered, and is not yet being left.
        self.is_open = False
        self.state: Any = None
        #: It gets the error that kept it from being entered, or ``None``.
        self.entered: asyncio.Future[BaseException | None] = asyncio.Future()
        self._leave = asyncio.Event()
        # In an empty context it is no part of the batch that happens to come first.
        self._task = contextvars.Context().run(asyncio.create_task, self._hold(function, app))

    async def _hold(self, function: Callable[..., Any], app: App) -> None:
        args = (app,) if takes_one_argument(function) else ()
        try:
            async with aio.cancelling_on_error(), function(*args) as self.state:
                self.is_open = True
                self.entered.set_result(None)
                try:
                    await self._leave.wait()
                finally:
                    self.is_open = False
        except GeneratorExit:  # the interpreter is ending
            raise
        except BaseException as exc:
            if self.entered.done():
                logger.exception("The lifespan %r has ended with an error", function)
            else:
                self.entered.set_result(exc)
        del _lifespans[os.getpid(), function]

    def leave(self) -> None:
        self._task.get_loop().call_soon_threadsafe(self._leave.set)


#: By process and function. A fork enters its own, and must not finalize its parent's.
_lifespans: dict[tuple[int, Callable[..., Any]], _Lifespan] = {}


def enter(task: Task) -> None:
    """Wait until the task's lifespan, if it has one, has been entered. Raise if that fails."""
    if task.lifespan is None or not (function := option_of(task, "lifespan")):
        return
    key = os.getpid(), function

    async def entered() -> BaseException | None:
        if key not in _lifespans:
            _lifespans[key] = _Lifespan(function, task.app)
        lifespan = _lifespans[key]
        error = await asyncio.shield(lifespan.entered)
        return error or (None if lifespan.is_open else RuntimeError("The lifespan has ended"))

    lifespan = _lifespans.get(key)
    if not (lifespan and lifespan.is_open) and (error := aio.run(task.app, entered())):
        if isinstance(error, Exception):
            raise error
        raise RuntimeError(f"The lifespan raised {error!r}") from error


def state_of(task: Task) -> Any:
    lifespan = _lifespans.get((os.getpid(), option_of(task, "lifespan")))
    if not (lifespan and lifespan.entered.done()):
        raise AttributeError(f"{task.name} has entered no lifespan in this process")
    return lifespan.state


def leave_all(**_: object) -> None:
    deadline = time.monotonic() + PATIENCE
    ours = {key for key in list(_lifespans) if key[0] == os.getpid()} - _abandoned
    for lifespan in filter(None, map(_lifespans.get, ours)):
        lifespan.leave()
    # The wait is not on the loop, which a lifespan may be blocking.
    while (left := ours.intersection(list(_lifespans))) and time.monotonic() < deadline:
        time.sleep(0.01)
    for key in left:
        _abandoned.add(key)
        logger.warning("The lifespan %r has not ended within %ds", key[1], PATIENCE)


#: Those that have been waited for in vain, which once is enough.
_abandoned: set[tuple[int, Callable[..., Any]]] = set()

# A prefork process runs no exit handlers, and a cold shutdown sends no signal.
signals.worker_process_shutdown.connect(leave_all)
signals.worker_shutdown.connect(leave_all)
atexit.register(leave_all)
