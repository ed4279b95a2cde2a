"""A worker whose copies RabbitMQ refuses, as a full queue with ``reject-publish`` does."""

from amqp.exceptions import MessageNacked

from celery_batches.brokers.amqp import AmqpBroker
from t.harness.tasks import app

__all__ = ["app"]


def refuse(broker, deliveries):
    raise MessageNacked


AmqpBroker.publish = refuse
