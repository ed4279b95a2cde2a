"""Have the broker confirm a batch task's calls, and what the worker publishes before an ack.

Redis and SQS answer every call. RabbitMQ does so only if asked to, and kombu drops Kafka's answer.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from kombu import pools
from kombu.exceptions import LimitExceeded, OperationalError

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


def is_left_to_us(connection: Connection) -> bool:
    """Say whether a publish would go unconfirmed, though nobody has asked for that."""
    is_unset = "confirm_publish" not in connection.transport_options
    return is_unset and connection.transport.driver_type == "amqp" and not _confirming.get()


@contextlib.contextmanager
def confirming(app: App) -> Iterator[None]:
    """Confirm each task that this thread sends meanwhile, wherever in Celery it is sent from."""

    def acquire(stock: Callable[[Any], Any], producer: Producer | None = None) -> Any:
        is_ours = producer is None and _confirming.get()
        return _acquire(app) if is_ours else stock(producer)

    if not hooks.ACQUIRE_PRODUCER.is_set(app):
        hooks.ACQUIRE_PRODUCER.wrap(app, acquire)
    token = _confirming.set(True)
    try:
        yield
    finally:
        _confirming.reset(token)


def separate_producer(app: App) -> Any:
    """Acquire a producer whose connection can be dropped with no unconfirmed message on it."""
    if hooks.POOL_ACQUIRE.is_set(app.producer_pool):  # which knows what each thread may use
        return app.producer_or_acquire()
    return _acquire(app)


def _acquire(app: App) -> Any:
    if not (model := vars(app).get("batches_confirming")):
        options = options_for(app.connection_for_write())
        model = app.connection_for_write(transport_options=options)
        vars(app)["batches_confirming"] = model
    # kombu has a pool for each set of options, which may be the app's own. It writes the retry
    # policy into those that it is given, and they would then no longer find their pool.
    pool = pools.producers[model.clone(transport_options=dict(model.transport_options))]
    try:
        return pool.acquire(block=True, timeout=app.conf.get("broker_pool_acquire_timeout"))
    except LimitExceeded as exc:
        raise OperationalError("Timed out waiting for a connection from the pool") from exc
