"""Have the broker confirm what the worker publishes before an ack.

Redis and SQS answer every call. RabbitMQ does so only if asked to, and kombu drops Kafka's answer.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from kombu import pools
from kombu.exceptions import OperationalError

from . import hooks
from .types import App, Connection, Producer

#: Seconds to wait for a confirm, where a pool slot is not what waits.
TIMEOUT = 15

_confirming = ContextVar("celery_batches_confirming", default=False)


def options_for(connection: Connection) -> dict[str, Any]:
    """Return the transport options with which a publish raises unless it is confirmed."""
    given = connection.transport_options
    driver = connection.get_transport_cls().driver_type
    if driver == "amqp":
        return {**given, "confirm_publish": True}
    if driver == "kafka":
        config = {
            "message.timeout.ms": TIMEOUT * 1000,
            **(given.get("kafka_producer_config") or {}),
        }
        return {**given, "kafka_producer_config": {**config, "on_delivery": _raise_if_undelivered}}
    return dict(given)


def _raise_if_undelivered(error: object, message: object) -> None:
    if error:
        raise OperationalError(f"Kafka did not take the message: {error}")


@contextlib.contextmanager
def confirming(app: App) -> Iterator[None]:
    """Confirm each task that this thread sends meanwhile, wherever in Celery it is sent from."""
    if not hooks.ACQUIRE_PRODUCER.is_set(app):
        hooks.ACQUIRE_PRODUCER.wrap(app, _Producers(app).acquire)
    token = _confirming.set(True)
    try:
        yield
    finally:
        _confirming.reset(token)


class _Producers:
    """Hands out producers that confirm, but only to a thread that is inside ``confirming``."""

    def __init__(self, app: App) -> None:
        self._app = app
        self._connection: Connection | None = None

    def acquire(self, stock: Callable[[Any], Any], producer: Producer | None = None) -> Any:
        if producer is not None or not _confirming.get():
            return stock(producer)
        if self._connection is None:
            options = options_for(self._app.connection_for_write())
            self._connection = self._app.connection_for_write(transport_options=options)
        # kombu has a pool for each set of options, which may be the app's own.
        return pools.producers[self._connection].acquire(block=True)
