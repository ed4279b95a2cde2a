"""Keep a broker that has stopped answering from holding up a shutdown.

Celery's own calls have no timeout by default, and its heartbeat retries for ever, on the thread
that would have to notice the signal.
"""

from __future__ import annotations

import contextlib
import logging
import time
import weakref
from collections.abc import Callable
from typing import Any

from celery.bootsteps import TERMINATE
from celery.worker import state

from .. import compat
from .shared import Shared

logger = logging.getLogger(__name__)

#: Seconds without a turn after which the broker is asked, and that it then has to answer.
_STUCK, _ANSWER = 1, 3
#: The same while work runs that a cut would keep from being acked.
_LONG_ANSWER = 8


class Watchdog:
    def __init__(
        self, shared: Shared, waits_for_work: Callable[[], bool], has_work: Callable[[], bool]
    ) -> None:
        self._has_work = has_work
        self._shared, self._waits_for_work = shared, waits_for_work
        self._connections: weakref.WeakSet[Any] = weakref.WeakSet()
        self._started = False
        #: Celery's connections have been cut. The adapter's own, which have timeouts, go on.
        self.has_cut = False

    def connect(self, connection: Any, ensure_connected: Callable[[Any], Any]) -> Any:
        """Open one of Celery's connections, and keep it in view."""
        self._connections.add(connection)
        try:
            return ensure_connected(connection)
        except Exception:
            state.maybe_shutdown()  # which is why it was refused
            raise

    def start(self) -> None:
        """Safe from a signal handler."""
        if not self._started:
            self._started, connections = True, list(self._connections)
            for connection in connections:
                compat.refuse_reconnects(connection)
            compat.native("_thread", "start_new_thread")(self._run, (connections,))

    def _run(self, connections: list[Any]) -> None:
        shared, sleep = self._shared, compat.native("time", "sleep")
        checked = worked = time.monotonic()
        while shared.consumer.controller.blueprint.state != TERMINATE:
            sleep(0.1)
            turn, broker = shared.loop.last_turn, shared.broker
            if self._waits_for_work():
                checked = worked = time.monotonic()
            elif broker and time.monotonic() > max(turn, checked) + _STUCK:
                with contextlib.suppress(Exception):  # the consumer's thread is at work on these
                    silent = broker.is_silent(_LONG_ANSWER if self._has_work() else _ANSWER)
                    if silent and shared.loop.last_turn == turn:
                        break
                    # Under an alarm RabbitMQ answers, but not on a connection that has published.
                    if time.monotonic() > max(shared.loop.last_turn, worked) + _LONG_ANSWER:
                        broker.cut(shared.consumer.event_dispatcher.connection)
                checked = time.monotonic()
        else:
            return
        shared.loop.post(logger.warning, "The broker does not answer the shutdown")
        self.has_cut = True
        for connection in connections:
            with contextlib.suppress(Exception):  # it is being closed
                broker.cut(connection)
