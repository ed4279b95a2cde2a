"""Hold Celery's cold shutdown back until the work has been handed back.

From 5.5 a cold signal's handler stops the pool, wherever it has interrupted us.
"""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Callable
from functools import partial
from typing import Any

from celery.platforms import EX_FAILURE
from celery.worker import state

from .. import compat
from .shared import Shared


class ColdSignals:
    def __init__(
        self, shared: Shared, handed_back: Callable[[], bool], on_stop: Callable[[], None]
    ) -> None:
        self._shared, self._handed_back, self._on_stop = shared, handed_back, on_stop
        #: Celery's handlers for the cold signals that have come.
        self._postponed: list[Callable[[], None]] = []

    @property
    def grace(self) -> float:
        """How long running work may go on once the shutdown is cold. A second signal ends that."""
        soft = len(self._postponed) == 1 and compat.HAS_SOFT_SHUTDOWN
        return float(self._shared.consumer.app.conf.worker_soft_shutdown_timeout if soft else 0)

    @property
    def repeated(self) -> bool:
        return len(self._postponed) > 1

    def postpone(self) -> None:
        for name in ("SIGQUIT", "SIGTERM", "SIGINT"):
            handler = hasattr(signal, name) and signal.getsignal(getattr(signal, name))
            if compat.is_cold_handler(handler):
                with contextlib.suppress(ValueError):  # not the main thread
                    signal.signal(getattr(signal, name), partial(self._on_signal, handler))

    def pass_on(self) -> None:
        if self._postponed:
            self._shared.consumer.controller.wait_for_soft_shutdown = lambda: None  # that is done
            self._postponed[0]()

    def _on_signal(self, handler: Any, *args: Any) -> None:
        shared = self._shared
        if self._handed_back() or not (len(shared.registry) or shared.stopping):
            handler(*args)
            return
        self._postponed.append(partial(handler, *args))
        state.should_terminate = EX_FAILURE
        self._on_stop()
        shared.loop.wake()
