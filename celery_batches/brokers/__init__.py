"""One small interface to the broker, and the choice of adapter for a connection."""

from typing import Any

from ..compat import confirms
from ..compat.types import App, Connection, Consumer
from .base import LOST, PATIENCE, Broker, CrashLog, Host, LeaseClient, NotesRefused, Receive
from .sending import modules_of

__all__ = [
    "LOST",
    "PATIENCE",
    "Broker",
    "Connector",
    "CrashLog",
    "Host",
    "LeaseClient",
    "NotesRefused",
    "Receive",
    "limit_calls",
    "prepare",
    "set_timeouts",
    "with_timeouts",
]

#: The transports with no adapter on which a requeue is known to be safe.
_TESTED = "kombu.transport.memory", "kombu.transport.filesystem"
#: Without these, a connection that goes silent hangs its thread for ever.
_TIMEOUTS = {
    "redis": {"socket_timeout": PATIENCE, "socket_connect_timeout": PATIENCE},
    "amqp": {"read_timeout": confirms.TIMEOUT, "write_timeout": confirms.TIMEOUT},
}


class Connector:
    """Makes the adapter for each connection of one consumer."""

    def __init__(self, host: Host) -> None:
        self.host = host
        #: The adapter of the latest connection, and the same unless that has been lost.
        self.latest: Broker | None = None
        self.live: Broker | None = None

    def connect(self) -> Broker:
        self.close()
        consumer = self.host.consumer
        adapter = _adapter(consumer.connection)
        transport = type(consumer.connection.transport)
        lacking = _redis_lacks(consumer)
        self.latest = self.live = broker = (Broker if lacking else adapter)(self.host)
        if lacking:
            broker.caveats.append(
                f"This transport lacks {lacking}, so batches use only kombu's public API: no fast "
                "path and no leases"
            )
        elif adapter is Broker and transport.__module__ not in _TESTED:
            broker.hands_back = False
            broker.caveats.append(
                f"Hand-back is off on the transport {transport.__module__}, where it has not been "
                "tested: at a shutdown, running work goes on and the rest is left to kombu"
            )
        return broker

    @property
    def broker(self) -> Broker:
        """The latest adapter, for code that is reached only after the first connection."""
        assert self.latest is not None
        return self.latest

    def close(self) -> None:
        if self.latest:
            self.latest.close()


def prepare(connection: Connection) -> None:
    """See to a new connection before Celery opens it."""
    _adapter(connection).prepare(connection)


def limit_calls(connection: Connection) -> None:
    """The same, in a worker that has a task of ours."""
    _adapter(connection).limit_calls(connection)


def with_timeouts(connection: Connection) -> dict[str, Any]:
    """Return its transport options, with a timeout wherever they have none."""
    timeouts = _TIMEOUTS.get(connection.get_transport_cls().driver_type, {})
    return {**timeouts, **connection.transport_options}


def set_timeouts(app: App) -> None:
    """Give timeouts to all of a worker's connections to Redis."""
    connections = app.connection_for_read(), app.connection_for_write()
    if all(each.get_transport_cls().driver_type == "redis" for each in connections):
        # Under a namespace, as with Django, the long name comes first.
        name = f"{app.namespace}_BROKER_TRANSPORT_OPTIONS" if app.namespace else None
        options = {**_TIMEOUTS["redis"], **app.conf.broker_transport_options}
        app.conf[name or "broker_transport_options"] = options


def _redis_lacks(consumer: Consumer) -> str | None:
    """Say what keeps the adapter for Redis from working, if this is a Redis that is set up so."""
    if "kombu.transport.redis" not in modules_of(consumer.connection.transport):
        return None
    from .redis import lacks

    return lacks(consumer)


def _adapter(connection: Connection) -> type[Broker]:
    # These import the transport's client library, which only its users have.
    modules = modules_of(connection.transport)
    if "kombu.transport.redis" in modules:
        from .redis import RedisBroker

        return RedisBroker
    if "kombu.transport.SQS" in modules:
        from .sqs import SqsBroker

        return SqsBroker
    if "kombu.transport.pyamqp" in modules:
        from .amqp import AmqpBroker

        return AmqpBroker
    if "kombu.transport.confluentkafka" in modules:
        from .kafka import KafkaBroker

        return KafkaBroker
    return Broker
