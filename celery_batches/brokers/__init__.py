"""One small interface to the broker, and the choice of adapter for a connection."""

from __future__ import annotations

import logging
from typing import Any

from .generic import PATIENCE, Broker, Host, Leases
from .sealed import Sealed

__all__ = ["PATIENCE", "Broker", "Host", "Leases", "Sealed", "connect", "prepare"]

logger = logging.getLogger(__name__)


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


def prepare(connection: Any) -> None:
    """See to a new connection before Celery opens it."""
    _adapter(connection).prepare(connection)


def connect(host: Host) -> Broker:
    """Return the adapter for the consumer's present connection."""
    adapter = _adapter(host.consumer.connection)
    if missing := adapter.missing(host.consumer):
        logger.warning(
            "This transport lacks %s, so batches use only kombu's public API: "
            "no fast path and no leases",
            ", ".join(missing),
        )
        adapter = Broker
    return adapter(host)
