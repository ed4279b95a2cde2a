"""The way to a task's dead-letter queue."""

import contextlib
from collections.abc import Iterator
from typing import Any

from celery.exceptions import ImproperlyConfigured

from ...brokers import with_timeouts
from ...brokers.stored import StoredQueue, stored_queue
from ...compat import confirms
from ...options import Options


@contextlib.contextmanager
def connect(app: Any) -> Iterator[Any]:
    """Open a channel with confirms, to the first of the broker's URLs that answers."""
    stock = app.connection_for_write()
    options = with_timeouts(stock) | confirms.options_for(stock)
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


@contextlib.contextmanager
def open_queue(task: Any) -> Iterator[StoredQueue]:
    """Every look, replay and purge goes through this, so ``fake_worker`` replaces only this."""
    options = Options.of(task)
    if not options.dead_letter_queue:
        raise ImproperlyConfigured(f"Task {task.name!r} has no dead_letter_queue")
    with connect(task.app) as channel:
        queue = queue_named(task.app, channel, options.dead_letter_queue)
        queue.declare(options.dead_letter_ttl)
        yield queue
