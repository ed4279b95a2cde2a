"""Publish failed requests to a queue that no worker consumes, and send them back from there."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import amqp
from kombu.serialization import prepare_accept_content
from kombu.utils.encoding import safe_repr

from .brokers.sending import Outgoing, Route, send
from .brokers.stored import stored_messages
from .core.chunks import CHUNK, chunks
from .core.crashes import HEADER
from .message import Item, Parts, copy_of, read_call

ERROR, FAILED_AT, SOURCE = "x-batches-error", "x-batches-failed-at", "x-batches-queue"
#: Seconds to wait for a confirm.
_PATIENCE = 15


class Letter(NamedTuple):
    #: The queue that the message came from, where the transport tells.
    queue: str | None
    item: Item
    error: BaseException


def publish(app: Any, name: str, letters: dict[Any, Letter]) -> None:
    """Publish with confirms, and take those that the broker has out of ``letters``."""
    now, queue = app.now().isoformat(), _queue(app, name)
    with _channel(app) as channel:
        producer = app.amqp.Producer(channel, auto_declare=False)
        for keys in chunks(list(letters), CHUNK):
            messages = {key: _addressed(letters[key], queue, now) for key in keys}
            left = list(messages.values())
            try:
                send(producer, left)
            finally:
                for key in (key for key, message in messages.items() if message not in left):
                    del letters[key]


def _addressed(letter: Letter, queue: Any, now: str) -> Outgoing:
    source, (decode, data), error = letter
    parts = _without(decode(data), "expiration")  # or it would expire there
    source = source or parts.delivery_info.get("routing_key")
    notes = {ERROR: safe_repr(error)[:1000], FAILED_AT: now, SOURCE: source}
    body, priority, content_type, encoding, headers, properties = copy_of(parts, notes)
    route = Route("", queue.name, priority, content_type, encoding, [queue], timeout=_PATIENCE)
    return Outgoing(body, headers, properties, route)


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
            copy = channel.prepare_message(*copy_of(fresh, {"retries": 0, "expires": None}))
            channel.basic_publish(copy, exchange="", routing_key=source)
            remove()
            ids.add(headers["id"])
    return len(ids)


@contextlib.contextmanager
def _channel(app: Any) -> Iterator[Any]:
    options = {**app.conf.broker_transport_options, "confirm_publish": True}
    with app.connection_for_write(transport_options=options) as connection:
        try:
            yield connection.ensure_connection(max_retries=0).default_channel
        except TimeoutError:  # RabbitMQ has an alarm, and would not answer a close either
            connection.collect()
            raise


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
