"""Have the broker confirm a batch task's calls, and what the worker publishes before an ack.

Redis and SQS answer every call. RabbitMQ does so only if asked to, and kombu drops Kafka's answer.
"""

import contextlib
import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any

from kombu import pools
from kombu.exceptions import LimitExceeded, OperationalError

from . import hooks
from .types import App, Connection, Producer

#: Seconds to wait for a confirm, where a pool slot is not what waits.
TIMEOUT = 15

#: Stands in for ``app.producer_or_acquire``. It is given Celery's own, and the caller's producer.
Acquire = Callable[[Callable[[Any], Any], Any], Any]

#: For each app, since a body may send the tasks of another.
_acquire: ContextVar[dict[App, Acquire]] = ContextVar("celery_batches_acquire")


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


def confirming(app: App) -> contextlib.AbstractContextManager[None]:
    """Confirm each task that this thread sends meanwhile, wherever in Celery it is sent from."""
    return acquiring_with(app, lambda stock, given: stock(given) if given else _from_pool(app))


@contextlib.contextmanager
def acquiring_with(app: App, acquire: Acquire) -> Iterator[None]:
    """Say where this thread's producers come from meanwhile, unless that has been said already."""
    if not hooks.ACQUIRE_PRODUCER.is_set(app):
        hooks.ACQUIRE_PRODUCER.wrap(app, partial(_producer_or_acquire, app))
    token = _acquire.set({app: acquire, **_acquire.get({})})
    try:
        yield
    finally:
        _acquire.reset(token)


def _producer_or_acquire(
    app: App, stock: Callable[[Any], Any], producer: Producer | None = None
) -> Any:
    acquire = _acquire.get({}).get(app)
    return acquire(stock, producer) if acquire else stock(producer)


def separate_producer(app: App, stock: Callable[[Any], Any]) -> Any:
    """Acquire a producer whose connection can be dropped with no unconfirmed message on it."""
    if hooks.POOL_ACQUIRE.is_set(app.producer_pool):  # which knows what each thread may use
        return stock(None)
    return _from_pool(app)


def _from_pool(app: App) -> Any:
    """kombu has a pool for each set of options, which may be the app's own."""
    options = options_for(app.connection_for_write())
    if "confirm_publish" in options:  # after a bare fork, two would take each other's confirms
        options["batches_pid"] = os.getpid()
    pool = pools.producers[app.connection_for_write(transport_options=options)]
    try:
        return pool.acquire(block=True, timeout=app.conf.get("broker_pool_acquire_timeout"))
    except LimitExceeded as exc:
        raise OperationalError("Timed out waiting for a connection from the pool") from exc
