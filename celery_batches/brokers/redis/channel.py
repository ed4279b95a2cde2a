"""Changes to a kombu Redis channel that need nothing of the adapter's state."""

import contextlib
import functools
import time
import weakref
from collections.abc import Iterator
from queue import Empty
from typing import Any, NoReturn

import kombu
import redis

from ...compat import hooks
from ..base import PATIENCE, shut_down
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
        hooks.CHANNEL_CLASS.replace(transport, _subclass(transport.Channel))
        transport.batches_channels = channels
        return transport

    adapted(connection.transport)
    hooks.CREATE_TRANSPORT.wrap(connection, lambda create: adapted(create()))


def has_left_hub(transport: Any) -> bool:
    """When redis-py quietly replaces a socket, as after a failed health check, kombu up to
    5.6 leaves the event loop for good. Only a new connection brings it back."""
    return kombu.VERSION < (5, 7) and "batches_lost_socket" in vars(transport)


def _qos_subclass(base: Any) -> type:
    class QoS(base):  # type: ignore[misc]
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

    return QoS


@functools.cache
def _subclass(base: Any) -> type:
    """At ``maxmemory`` kombu's errors would end the worker, and draining is what frees Redis."""

    class Channel(base):  # type: ignore[misc]
        QoS = _qos_subclass(base.QoS)
        _subscribe_at = 0.0

        def __init__(self, transport: Any, *args: Any, **kwargs: Any) -> None:
            transport.batches_channels.add(self)  # first, for this waits for Redis
            super().__init__(transport, *args, **kwargs)

        def _on_connection_disconnect(self, connection: Any) -> None:
            super()._on_connection_disconnect(connection)
            transport = self.connection
            if transport and transport.cycle and transport.cycle.fds:
                transport.batches_lost_socket = True

        def close(self) -> None:
            _finish_brpop(self)
            super().close()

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
            self._in_listen = None
            self._subscribe_at = time.monotonic() + 2
            raise Empty

        # Before Redis 8, a full server refuses any command in a transaction.
        def _size(self, queue: str) -> int:
            with unless_full():
                return int(super()._size(queue))
            return 0

        def _delete(self, *args: Any, **kwargs: Any) -> None:
            with unless_full():
                super()._delete(*args, **kwargs)

    return Channel


def _finish_brpop(channel: Any) -> None:
    """kombu 5.2 closes a channel without reading what its last BRPOP has popped, such as a
    message that was handed back. Read with no consumer, that goes back to its queue."""
    if kombu.VERSION < (5, 3) and channel._in_poll:
        with contextlib.suppress(Empty, redis.RedisError):
            if channel._in_poll.can_read(timeout=PATIENCE):
                channel._brpop_read()


def cut(connection: Any) -> None:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise redis.ConnectionError("Redis does not answer, and the worker is stopping")

    for channel in list(connection.batches_channels):
        hooks.REDIS_GET_POOL.replace(channel, refuse)
        for pool in filter(None, (channel._pool, channel._async_pool)):
            hooks.REDIS_NEW_CONNECTION.replace(pool, refuse)
            for client in [*pool._available_connections, *pool._in_use_connections]:
                hooks.REDIS_CONNECT.replace(client, refuse)
                hooks.REDIS_OPEN_SOCKET.replace(client, refuse)
                shut_down(client._sock)
