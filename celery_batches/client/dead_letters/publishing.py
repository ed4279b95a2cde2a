"""What a worker does with a dead-letter queue: publish to it, drop what is old, and measure it."""

from datetime import timedelta
from typing import Any

from kombu.exceptions import OperationalError

from ...brokers.sending import send
from ...brokers.stored import StoredQueue, failed_at, outgoing
from ...core.chunks import CHUNK, chunks
from ...message import Parts
from ...telemetry import metrics
from .letter import Letter, written

#: Seconds between two calls of ``measure``.
MEASURE_EVERY = 30
#: After this many letters have been refused singly, the fault is taken to be the queue's.
_MOST_REFUSALS = 5


def publish(
    app: Any, channel: Any, queue: StoredQueue, ttl: float | None, letters: dict[Any, Letter]
) -> None:
    """Take those that the broker has confirmed out of ``letters``."""
    now = app.now()
    # Each has a time of its own, which tells their order where the broker keeps none.
    times = {key: now + timedelta(microseconds=n) for n, key in enumerate(letters)}
    producer = app.amqp.Producer(channel, auto_declare=False)
    unreachable = OSError, OperationalError, *producer.connection.connection_errors

    def attempt(chosen: dict[Any, Letter]) -> Exception | None:
        messages = {
            key: outgoing(written(letter, times[key], queue.lifetime(ttl)), queue.name)
            for key, letter in chosen.items()
        }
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
                error := attempt({key: letter._replace(error=letter.error[:40], traceback=None)})
            ):
                refusals.append(error)
            if len(refusals) >= _MOST_REFUSALS:
                raise refusals[0]
    if refusals:
        raise refusals[0]


def expire(task: Any, queue: StoredQueue, ttl: float) -> int:
    """Drop the task's letters that are older than this, and count them."""
    limit = task.app.now().timestamp() - ttl

    def is_old(parts: Parts) -> bool:
        # A queue may be shared with tasks that keep their letters for longer.
        ours = parts.headers.get("task", task.name) == task.name
        return bool(ours and 0 < failed_at(parts) < limit)

    return queue.expire(is_old)


def measure(task: Any, queue: StoredQueue) -> None:
    """Update the metrics of the queue's length and its oldest letter, if anyone collects them."""
    if metrics.has_provider():
        metrics.note_dead_letters(task.name, queue.count(), queue.oldest())
