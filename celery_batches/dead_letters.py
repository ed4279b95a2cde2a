"""Publish failed requests to a queue that no worker consumes, and send them back from there."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import amqp
from kombu.serialization import prepare_accept_content
from kombu.utils.encoding import safe_repr

from .brokers.stored import stored_messages
from .core.crashes import HEADER
from .message import Item, Parts, copy_for, read_call

ERROR, FAILED_AT, SOURCE = "x-batches-error", "x-batches-failed-at", "x-batches-queue"


class Letter(NamedTuple):
    #: The queue that the message came from, where the transport tells.
    queue: str | None
    item: Item
    error: BaseException


def publish(app: Any, name: str, letters: list[Letter]) -> None:
    """Publish with confirms. After an error, the list has those that were not sent."""
    with _channel(app) as channel:
        _queue(app, name)(channel).declare()
        sent, now = 0, app.now().isoformat()
        try:
            for queue, (decode, data), error in letters:
                parts = _without(decode(data), "expiration")  # or it would expire there
                source = queue or parts.delivery_info.get("routing_key")
                notes = {ERROR: safe_repr(error)[:1000], FAILED_AT: now, SOURCE: source}
                channel.basic_publish(
                    copy_for(channel, parts, notes), exchange="", routing_key=name
                )
                sent += 1
        finally:
            del letters[:sent]


def replay(task: Any, name: str, limit: int | None) -> int:
    """Each message leaves the dead-letter queue only when its copy is in its own queue."""
    app, declared = task.app, set()
    ids: set[str] = set()
    accept = prepare_accept_content(app.conf.accept_content)
    with _channel(app) as channel:
        _queue(app, name)(channel).declare()
        messages = stored_messages(channel, name)
        while (limit is None or len(ids) < limit) and (found := next(messages, None)):
            parts, remove = found
            if not (source := parts.headers.get(SOURCE)):
                continue
            headers = parts.headers if "task" in parts.headers else read_call(parts, accept)[0]
            # Other tasks may share the queue, and one that is sent back may fail again meanwhile.
            if headers["task"] != task.name or headers["id"] in ids:
                continue
            if source not in declared:
                _require(app, channel, source)
                declared.add(source)
            fresh = _without(parts, ERROR, FAILED_AT, SOURCE)
            channel.basic_publish(
                copy_for(channel, fresh, {"retries": 0}), exchange="", routing_key=source
            )
            remove()
            ids.add(headers["id"])
    return len(ids)


@contextlib.contextmanager
def _channel(app: Any) -> Iterator[Any]:
    options = {**app.conf.broker_transport_options, "confirm_publish": True}
    with app.connection_for_write(transport_options=options) as connection:
        yield connection.ensure_connection(max_retries=0).default_channel


def _queue(app: Any, name: str) -> Any:
    """``queues[name]`` would add it to those that a worker consumes."""
    return app.amqp.queues.get(name) or app.amqp.queues.new_missing(name)


def _require(app: Any, channel: Any, name: str) -> None:
    """RabbitMQ confirms a message for a queue that does not exist, and drops it."""
    if name in app.amqp.queues:
        app.amqp.queues[name](channel).declare()
    elif isinstance(channel, amqp.Channel):
        channel.queue_declare(name, passive=True)


def _without(parts: Parts, *names: str) -> Parts:
    gone = {*names, HEADER, "redelivered"}
    return parts._replace(
        headers={key: value for key, value in parts.headers.items() if key not in gone},
        properties={key: value for key, value in parts.properties.items() if key not in gone},
    )
