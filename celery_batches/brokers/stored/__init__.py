"""A queue that no worker consumes, as dead letters have: make it, count it and go through it."""

from typing import Any

import amqp as pyamqp

from ..sending import modules_of
from .amqp import AmqpQueue
from .base import FAILED_AT, Fate, KafkaQueue, Refused, StoredQueue, failed_at, outgoing
from .sqs import SqsQueue

__all__ = ["FAILED_AT", "Fate", "Refused", "StoredQueue", "failed_at", "outgoing", "stored_queue"]


def stored_queue(channel: Any, queue: Any) -> StoredQueue:
    if isinstance(channel, pyamqp.Channel):
        return AmqpQueue(channel, queue)
    modules = modules_of(channel)
    kind = StoredQueue
    if "kombu.transport.redis" in modules:
        from .redis import RedisQueue  # which needs the redis package

        kind = RedisQueue
    elif "kombu.transport.SQS" in modules:
        kind = SqsQueue
    elif "kombu.transport.confluentkafka" in modules:
        kind = KafkaQueue
    return kind(channel, queue)
