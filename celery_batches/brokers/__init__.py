"""One small interface to the broker, and the choice of adapter for a connection."""

import logging
from typing import Any

from .base import PATIENCE, Broker, Host, LeaseClient, Receive

__all__ = ["PATIENCE", "Broker", "Connector", "Host", "LeaseClient", "Receive", "prepare"]

logger = logging.getLogger(__name__)


class Connector:
    """Makes the adapter for each connection of one consumer."""

    def __init__(self, host: Host) -> None:
        self.host = host
        #: The adapter of the latest connection, and the same unless that has been lost.
        self.latest: Broker | None = None
        self.live: Broker | None = None

    def connect(self) -> Broker:
        self.close()
        adapter = _adapter(self.host.consumer.connection)
        if missing := adapter.missing(self.host.consumer):
            logger.warning(
                "This transport lacks %s, so batches use only kombu's public API: "
                "no fast path and no leases",
                ", ".join(missing),
            )
            adapter = Broker
        self.latest = self.live = adapter(self.host)
        return self.live

    def close(self) -> None:
        if self.latest:
            self.latest.close()


def prepare(connection: Any) -> None:
    """See to a new connection before Celery opens it."""
    _adapter(connection).prepare(connection)


def _adapter(connection: Any) -> type[Broker]:
    # These import the transport's client library, which only its users have.
    modules = {cls.__module__ for cls in type(connection.transport).__mro__}
    if "kombu.transport.redis" in modules:
        from .redis import RedisBroker

        return RedisBroker
    if "kombu.transport.SQS" in modules:
        from .sqs import SqsBroker

        return SqsBroker
    if "kombu.transport.pyamqp" in modules:
        from .amqp import AmqpBroker

        return AmqpBroker
    return Broker
