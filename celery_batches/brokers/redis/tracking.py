"""Hear at once that one of the lists has changed, without taking anything from it.

With ``CLIENT TRACKING``, Redis says once when a key that a connection has read is changed. The
script that takes messages reads every open list, so each poll asks for the next notice. The
notices come on a connection of their own, which kombu's poller watches beside its own.
"""

import contextlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from ...compat import hooks
from ...compat.types import Hub

_KIND = "TRACKING"


def unwatch(descriptor: int, cycle: Any, hub: Hub | None) -> None:
    """Take a socket out of kombu's poller, and out of the event loop if there is one."""
    cycle._fd_to_chan.pop(descriptor, None)
    with contextlib.suppress(Exception):  # a lost connection may have closed the poller
        cycle.poller.unregister(descriptor)
    if hub:
        hub.remove(descriptor)


class Tracking:
    """To kombu's poller this is a channel, of which it needs only three attributes."""

    qos = SimpleNamespace(can_consume=lambda: True)

    def __init__(self, connection: Any, cycle: Any, hub: Hub | None, on_notice: Callable[[], None]):
        self._connection = connection
        self._socket = connection._sock
        self._number = self._socket.fileno()
        self._cycle = cycle
        self._hub = hub
        self._on_notice = on_notice
        self.is_open = True
        self.handlers = {_KIND: self._read}
        hooks.REDIS_NOTICES.put(cycle, self._number, (self, _KIND))
        cycle.poller.register(self._socket, cycle.eventflags)

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            unwatch(self._number, self._cycle, self._hub)
            self._connection.disconnect()

    def _read(self) -> None:
        try:
            heard = self._socket.recv(1 << 16)  # which key it was makes no difference
        except OSError:
            heard = b""
        if not heard:
            self.close()
        self._on_notice()

    def _poll_error(self, kind: str) -> None:
        self.close()
        self._on_notice()
