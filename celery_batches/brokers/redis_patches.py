"""Changes to a kombu Redis channel that need nothing of the adapter's state."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import redis

from .redis_store import leases_key


def spare_leased_messages(channel: Any) -> None:
    """Keep kombu's sweep, which trusts this worker's clock and timeout, off leased messages."""
    restore = channel.qos.restore_by_tag

    def restore_by_tag(tag: Any, *args: Any, **kwargs: Any) -> None:
        # A sweep has its tags from Redis, as bytes.
        client = redis.Redis(connection_pool=channel.pool) if isinstance(tag, bytes) else None
        if client is None or client.zscore(leases_key(channel), tag) is None:
            restore(tag, *args, **kwargs)

    channel.qos.restore_by_tag = restore_by_tag


def reuse_client(channel: Any) -> None:
    """kombu builds a client for each command, which is a quarter of a message's cost."""
    client_for = functools.lru_cache(1)(lambda pool: channel._create_client())
    channel.conn_or_acquire = lambda client=None: contextlib.nullcontext(
        client or client_for(channel.pool)
    )


def notice_deafness(channel: Any, hub: Any, on_deaf: Callable[[Any], None]) -> None:
    """When redis-py quietly replaces a socket, as after a failed health check, kombu up to
    5.6 leaves the event loop for good. Only a new connection brings it back."""
    cycle = channel.connection.cycle
    if forget := getattr(cycle, "_on_connection_disconnect", None):

        def on_disconnect(connection: Any) -> None:
            before = len(hub.on_tick)
            forget(connection)
            if len(hub.on_tick) < before:
                on_deaf(connection)

        cycle._on_connection_disconnect = on_disconnect
