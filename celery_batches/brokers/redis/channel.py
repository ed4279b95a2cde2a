"""Changes to a kombu Redis channel that need nothing of the adapter's state."""

import contextlib
import functools
import time
import weakref
from collections.abc import Callable, Iterator
from queue import Empty
from types import CellType
from typing import Any, NoReturn

import kombu
import redis

from ...compat import hooks
from ..base import shut_down
from .store import leases_key


def is_full(error: Exception) -> bool:
    return isinstance(error, redis.ResponseError) and "'maxmemory'" in str(error)


@contextlib.contextmanager
def unless_full() -> Iterator[None]:
    try:
        yield
    except redis.ResponseError as exc:
        if not is_full(exc):
            raise


def adapt_channels(connection: Any) -> None:
    """Have a connection that is not yet open use our subclass of kombu's channel."""
    channels = connection.batches_channels = weakref.WeakSet()

    def adapted(transport: Any) -> Any:
        transport.Channel, transport.batches_channels = _subclass(transport.Channel), channels
        return transport

    adapted(connection.transport)
    hooks.CREATE_TRANSPORT.wrap(connection, lambda create: adapted(create()))


@functools.cache
def _subclass(base: Any) -> type:
    """At ``maxmemory`` kombu's errors would end the worker, and draining is what frees Redis."""

    class QoS(base.QoS):  # type: ignore[misc]
        def restore_by_tag(self, tag: Any, *args: Any, **kwargs: Any) -> None:
            # kombu's sweep, which has its tags as bytes, trusts this worker's clock and timeout.
            channel = self.channel
            client = redis.Redis(connection_pool=channel.pool) if isinstance(tag, bytes) else None
            with contextlib.suppress(redis.ResponseError):  # then this user holds no leases
                if client and client.zscore(leases_key(channel), tag) is not None:
                    return
            super().restore_by_tag(tag, *args, **kwargs)

        def restore_visible(self, *args: Any, **kwargs: Any) -> None:
            with unless_full():
                super().restore_visible(*args, **kwargs)

    class Channel(base):  # type: ignore[misc]
        _subscribe_at = 0.0

        def __init__(self, transport: Any, *args: Any, **kwargs: Any) -> None:
            transport.batches_channels.add(self)  # first, for this waits for Redis
            super().__init__(transport, *args, **kwargs)

        def _queue_bind(self, *args: Any) -> None:
            with unless_full():  # a queue that has messages is bound already
                super()._queue_bind(*args)

        def _subscribe(self) -> None:
            if time.monotonic() >= self._subscribe_at:
                super()._subscribe()

        def _receive(self) -> Any:
            with unless_full():
                return super()._receive()
            # Remote control and gossip wait until there is room for their subscriptions.
            self._in_listen, self._subscribe_at = None, time.monotonic() + 2
            raise Empty

        # Before Redis 8, a full server refuses any command in a transaction.
        def _size(self, queue: str) -> int:
            with unless_full():
                return int(super()._size(queue))
            return 0

        def _delete(self, *args: Any, **kwargs: Any) -> None:
            with unless_full():
                super()._delete(*args, **kwargs)

    Channel.QoS = QoS
    return Channel


def cut(connection: Any) -> None:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise redis.ConnectionError("Redis does not answer, and the worker is stopping")

    for channel in list(connection.batches_channels):
        channel._get_pool = refuse
        for pool in filter(None, (channel._pool, channel._async_pool)):
            pool.make_connection = refuse
            for client in [*pool._available_connections, *pool._in_use_connections]:
                client.connect = client._connect = refuse
                shut_down(client._sock)


def notice_hub_exit(channel: Any, hub: Any, on_exit: Callable[[], None]) -> None:
    """When redis-py quietly replaces a socket, as after a failed health check, kombu up to
    5.6 leaves the event loop for good. Only a new connection brings it back."""

    def on_disconnect(forget: Callable[[Any], None], connection: Any) -> None:
        before = len(hub.on_tick)
        forget(connection)
        if len(hub.on_tick) < before:
            on_exit()

    cycle = channel.connection.cycle
    hooks.REDIS_DISCONNECT.wrap(cycle, on_disconnect)
    # It may have left already, as during mingle.
    closures = (getattr(tick, "__closure__", None) or () for tick in list(hub.on_tick))
    if kombu.VERSION < (5, 7) and not any(CellType(cycle) in cells for cells in closures):
        on_exit()
