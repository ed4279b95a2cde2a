"""Keep a stop signal that is sent to all of a worker's processes from ending our runs.

systemd does that by default. A prefork process would exit at once, before its grace has begun.
The pool ends a process with the same signal, and a handler cannot tell who sent it, so the main
process says what it wants through memory that they share.
"""

from __future__ import annotations

import mmap
import os
import signal
import time
from collections.abc import Callable
from enum import IntEnum
from typing import Any

#: Seconds for which a pool process waits to learn that the main process has the signal too.
_WAIT = 2
_PIDS = 1024
_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGQUIT") if hasattr(signal, name)]


class Phase(IntEnum):
    RUNNING = 0
    DRAINING = 1
    DRAINED = 2


#: The phase, then the processes that the pool is ending. A process that is not forked has none.
_cells: memoryview | None = None


def share_memory() -> None:
    """Call before the pool forks."""
    global _cells
    _cells = memoryview(mmap.mmap(-1, 4 * (1 + _PIDS))).cast("i")


def enter(phase: Phase) -> None:
    if _cells:
        _cells[0] = max(_cells[0], phase)


def expect_signal(pid: int) -> None:
    """Call before the pool ends a process."""
    if _cells:
        _cells[1 + pid % _PIDS] = pid


def run_protected(target: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Be the pool's job."""
    pid = os.getpid()
    stock: dict[int, Any] = {}

    def on_signal(number: int, frame: Any) -> None:
        if os.getpid() != pid or not _is_for_the_worker(pid):  # the body may have forked
            stock[number](number, frame)

    for number in _SIGNALS:
        if callable(handler := signal.getsignal(number)):
            stock[number] = handler
            signal.signal(number, on_signal)
    try:
        return target(*args, **kwargs)
    finally:
        for number, handler in stock.items():
            if signal.getsignal(number) is on_signal:  # or the body has set its own
                signal.signal(number, handler)


def _is_for_the_worker(pid: int) -> bool:
    deadline = time.monotonic() + _WAIT
    while _cells and _cells[1 + pid % _PIDS] != pid and time.monotonic() < deadline:
        if _cells[0] != Phase.RUNNING:
            return _cells[0] == Phase.DRAINING
        time.sleep(0.01)
    return False
