"""Our place in the consumer's loop.

All state is changed on the consumer's thread, in a *tick* or in a delivery, so there are no
locks. Pool callbacks and other threads ``post`` what they have to say.
"""

import contextlib
import logging
import math
import socket
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from celery.utils.threads import get_ident

from ..compat import hooks
from ..compat.pool import hear_pool_before_time_limits
from ..compat.types import Connection, Hub, TimerEntry
from ..run import early

logger = logging.getLogger(__name__)

#: The longest between ticks, in seconds. Celery notices a signal only when its loop wakes, which
#: on an idle AMQP connection can take seconds.
TICK = 0.25


class Loop:
    def __init__(self, tick: Callable[[], None]) -> None:
        self._tick = tick
        self._posted: deque[Callable[[], object]] = deque()
        self._owner = get_ident()
        self._woken = False
        self._deadline = math.inf
        self._hub: Hub | None = None
        self._timer: TimerEntry | None = None
        self._sockets: tuple[socket.socket, socket.socket] | None = None
        self._last_news = self.last_tick = 0.0
        #: The consumer has left its loop for good, and the shutdown runs it.
        self.stopping = False

    @property
    def is_current(self) -> bool:
        return bool(get_ident() == self._owner)

    def post(self, function: Callable[..., object], *args: Any) -> None:
        """Call a function in the next tick. Safe from any thread."""
        self._posted.append(partial(function, *args))
        self.wake()

    def call(self, function: Callable[..., object], *args: Any) -> None:
        """Call a function on the consumer's thread: now, if this is it."""
        if self.is_current:
            function(*args)
            self.wake()
        else:
            self.post(function, *args)

    def wake(self) -> None:
        """Ask for a tick. Safe from any thread, and from a signal handler."""
        if not self._woken:
            self._woken = True
            if self._sockets:
                with contextlib.suppress(OSError):
                    self._sockets[1].send(b"\0")

    def wake_at(self, deadline: float) -> None:
        """Ask for a tick no later than this."""
        if deadline < self._deadline:
            self._deadline = deadline
            if self._hub:
                self._cancel_timer()
                self._timer = self._hub.call_later(deadline - time.monotonic(), self._on_timer)

    def run_posted(self) -> None:
        while self._posted:
            try:
                self._posted.popleft()()
            except Exception:
                logger.exception("Error in the batch worker")

    def adopt(self) -> None:
        """Make the calling thread the consumer's, and forget the timer of an old connection."""
        self._owner = get_ident()
        self._cancel_timer()
        self._deadline = math.inf

    def join_hub(self, hub: Hub) -> None:
        """Tick in kombu's event loop.

        A tick is started by a socket: only from kombu 5.7 does ``call_soon`` wake the loop from
        another thread, and a tick in a timer would come too late for this round's poll.
        """
        hear_pool_before_time_limits(hub.timer)
        self.adopt()
        self._hub = hub
        if self._sockets is None:
            self._sockets = socket.socketpair()
            for end in self._sockets:
                end.setblocking(False)
        hub.add_reader(self._sockets[0], self._on_readable)
        if listener := early.listener():
            hub.add_reader(listener, self.run_tick)
        self._woken = False
        self.wake()

    def join_polling(
        self, connection: Connection, busy: Callable[[], bool], limit_wait: Callable[[float], None]
    ) -> None:
        """Tick between the consumer's blocking reads, where there is no event loop.

        Nothing can interrupt such a read, so while the pool is ``busy`` they are kept short.
        """
        self.adopt()

        def drain_between_ticks(
            drain_events: Any, timeout: float | None = None, **kwargs: Any
        ) -> Any:
            if timeout is not None and self.is_current:
                if self._posted:
                    self._last_news = time.monotonic()
                if self._woken or time.monotonic() >= self._deadline:
                    self.run_tick()
                now = time.monotonic()
                timeout = min(timeout, 0 if self._woken else self._deadline - now)
                if busy():
                    timeout = min(timeout, (now - self._last_news) / 4, 0.05)
                timeout = max(timeout, 0.001)
                limit_wait(timeout)
            return drain_events(timeout=timeout, **kwargs)

        hooks.DRAIN_EVENTS.wrap(connection, drain_between_ticks)
        self.wake()

    def run_tick(self) -> None:
        self._woken = False
        self.last_tick = time.monotonic()
        if self.last_tick >= self._deadline:
            self._deadline = math.inf
        self._tick()

    def close(self) -> None:
        self._cancel_timer()
        sockets = self._sockets
        self._sockets = None
        self._hub = None
        for end in sockets or ():
            end.close()

    def _on_readable(self) -> None:
        if self._sockets:
            with contextlib.suppress(BlockingIOError):
                self._sockets[0].recv(4096)
            self.run_tick()

    def _on_timer(self) -> None:
        self._deadline = math.inf
        self.wake()

    def _cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
