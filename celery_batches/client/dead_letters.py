"""Publish failed requests to a queue that no worker consumes, and send them back from there."""

import contextlib
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any, NamedTuple

import amqp
from kombu.exceptions import OperationalError
from kombu.serialization import prepare_accept_content

from ..brokers.sending import Outgoing, Route, send
from ..brokers.stored import StoredQueue, stored_queue
from ..compat import confirms
from ..core.chunks import CHUNK, chunks
from ..core.crashes import HEADER
from ..message import Parts, RawMessage, copy_of, read_call
from ..request import REPLAYS

ERROR = "x-batches-error"
FAILED_AT = "x-batches-failed-at"
SOURCE = "x-batches-queue"
#: Characters of the error that a letter has.
MOST_TEXT = 1000
#: After this many letters have been refused singly, the fault is taken to be the queue's.
_MOST_REFUSALS = 5


class Letter(NamedTuple):
    task: str
    id: str
    #: The queue that the message came from, where the transport tells.
    queue: str | None
    message: RawMessage
    error: str


def publish(
    app: Any, channel: Any, queue: StoredQueue, ttl: float | None, letters: dict[Any, Letter]
) -> None:
    """Take those that the broker has confirmed out of ``letters``."""
    now = app.now().isoformat()
    producer = app.amqp.Producer(channel, auto_declare=False)
    unreachable = OSError, OperationalError, *producer.connection.connection_errors

    def attempt(chosen: dict[Any, Letter]) -> Exception | None:
        messages = {key: _addressed(letter, queue, ttl, now) for key, letter in chosen.items()}
        left = list(messages.values())
        try:
            send(producer, left)
        except unreachable:
            raise
        except Exception as exc:
            return exc
        finally:
            unsent = set(left)
            for key, message in messages.items():
                if message not in unsent:
                    del letters[key]
        return None

    refusals = []
    for keys in chunks(list(letters), CHUNK):
        if attempt({key: letters[key] for key in keys}) is None:
            continue
        # One letter may be too large, above all with its error. It must not hold up the others.
        for key in filter(letters.__contains__, keys):
            letter = letters[key]
            if attempt({key: letter}) and (
                error := attempt({key: letter._replace(error=letter.error[:40])})
            ):
                refusals.append(error)
            if len(refusals) >= _MOST_REFUSALS:
                raise refusals[0]
    if refusals:
        raise refusals[0]


def _addressed(letter: Letter, queue: StoredQueue, ttl: float | None, now: str) -> Outgoing:
    parts = _without(letter.message.readable_parts(letter.task, letter.id), "expiration")
    parts.properties.update(queue.lifetime(ttl))
    source = letter.queue or parts.delivery_info.get("routing_key")
    notes = {ERROR: letter.error[:MOST_TEXT], FAILED_AT: now, SOURCE: source}
    body, priority, content_type, encoding, headers, properties = copy_of(parts, notes)
    route = Route("", queue.name, priority, content_type, encoding, timeout=confirms.TIMEOUT)
    return Outgoing(body, headers, properties, route)


def expire(task: Any, queue: StoredQueue, ttl: float) -> int:
    """Drop the task's letters that are older than this, and count them."""
    limit = task.app.now() - timedelta(seconds=ttl)

    def is_old(parts: Parts) -> bool:
        # A queue may be shared with tasks that keep their letters for longer.
        ours = parts.headers.get("task", task.name) == task.name and FAILED_AT in parts.headers
        return ours and datetime.fromisoformat(parts.headers[FAILED_AT]) < limit

    return queue.expire(is_old)


def replay(task: Any, name: str, ttl: float | None, limit: int | None) -> int:
    """Each message leaves the dead-letter queue only when its copy is in its own queue."""
    app, declared = task.app, set()
    ids: set[str] = set()
    accept = prepare_accept_content(app.conf.accept_content)
    with connect(app) as channel:
        queue = queue_named(app, channel, name)
        queue.declare(ttl)
        messages = queue.messages()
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
            fresh = _without(parts, ERROR, FAILED_AT, SOURCE, "expiration")
            changes = {"retries": 0, "expires": None, REPLAYS: parts.headers.get(REPLAYS, 0) + 1}
            copy = channel.prepare_message(*copy_of(fresh, changes))
            channel.basic_publish(copy, exchange="", routing_key=source)
            remove()
            ids.add(headers["id"])
    return len(ids)


@contextlib.contextmanager
def connect(app: Any) -> Iterator[Any]:
    """Open a channel with confirms, to the first of the broker's URLs that answers."""
    options = confirms.options_for(app.connection_for_write())
    if "confirm_publish" in options:  # RabbitMQ, where a silent connection would hang for ever
        options = {"read_timeout": confirms.TIMEOUT, "write_timeout": confirms.TIMEOUT, **options}
    with app.connection_for_write(transport_options=options) as connection:
        try:
            # kombu moves to the next URL only as it retries.
            tries = len(connection.alt) if len(connection.alt) > 1 else 0
            connection.ensure_connection(max_retries=tries, interval_start=0, interval_step=0)
            yield connection.default_channel
        except TimeoutError:  # RabbitMQ has an alarm, and would not answer a close either
            connection.collect()
            raise


def queue_named(app: Any, channel: Any, name: str) -> StoredQueue:
    """Describe it as Celery would. In the app's own queues, a worker would consume it."""
    queues = app.amqp.Queues(list(app.amqp.queues.values()), create_missing=True)
    return stored_queue(channel, queues[name])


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
