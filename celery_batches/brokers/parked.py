"""How many of a task's requests are parked in the broker."""

import contextlib
from typing import Any, NamedTuple

import amqp

from ..compat.consumer import home_queue
from .amqp import parking
from .sending import modules_of

_DELAYED = "ApproximateNumberOfMessagesDelayed"


class Parked(NamedTuple):
    total: int
    #: In seconds since the epoch, if there is one and the broker tells.
    next_due: float | None = None


def count_parked(channel: Any, task: Any) -> Parked:
    if isinstance(channel, amqp.Channel):
        return Parked(parking.count(channel, task.name))
    modules = modules_of(channel)
    if "kombu.transport.redis" in modules:
        from .redis import parking as in_redis  # which needs the redis package
        from .redis.store import RedisStore

        with contextlib.closing(RedisStore(task.app.connection_for_write())) as store:
            return Parked(*in_redis.count(store, task.name))
    if "kombu.transport.SQS" in modules and (queue := home_queue(task)):
        # SQS counts for a queue, and so takes in any other tasks that share it.
        client = channel.sqs(queue=channel.canonical_queue_name(queue.name))
        url = channel._new_queue(queue.name)
        reply = client.get_queue_attributes(QueueUrl=url, AttributeNames=[_DELAYED])
        return Parked(int(reply["Attributes"][_DELAYED]))
    return Parked(0)
