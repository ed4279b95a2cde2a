"""What the worker says as it starts: what it will do, and what looks like a mistake."""

import contextlib
import logging
import math
from collections.abc import Iterator
from typing import Any

from celery.exceptions import ImproperlyConfigured

from ..brokers import Broker
from ..compat.check import warn_once
from ..compat.types import App, Consumer, Task
from ..options import OPTIONS, Options, checked, own_value, takes
from .leases import FLUSH_SHARE
from .tasks import TaskTable

logger = logging.getLogger(__name__)

#: An option, and the one without which it does nothing.
_PAIRS = {
    "weigh": "flush_weight",
    "flush_weight_padded": "flush_weight",
    "lease_max": "lease",
    "shutdown_grace": "reschedule_on_shutdown",
    "max_crashes": "acks_late",
    "dead_letter_ttl": "dead_letter_queue",
}


def check_app(app: App) -> None:
    """Refuse a task that could never run, and warn of options that have no effect."""
    for task in app.tasks.values():
        if getattr(task, "has_payload", False):
            _ = task.payload_adapter  # which raises now, if it would for each message
        for mistake in _mistakes(task):
            warn_once(f"{task.name}: {mistake}")


def note_chosen_queues(instance: Any, options: dict[str, Any], **_: object) -> None:
    """Remember ``-Q``, which Celery shows only to the ``celeryd_init`` signal."""
    instance.batches_chosen = options.get("queues")


def spare_dead_letters(consumer: Consumer) -> None:
    """A worker consumes all of ``task_queues``, unless it is given others with ``-Q``."""
    app = consumer.app
    for task in app.tasks.values():
        name = Options.of(task).dead_letter_queue
        if not name:
            continue
        if name == (getattr(task, "queue", None) or app.conf.task_default_queue):
            raise ImproperlyConfigured(
                f"Task {task.name!r}: dead_letter_queue is one that workers consume"
            )
        if name in app.amqp.queues and not getattr(consumer.controller, "batches_chosen", None):
            app.amqp.queues.deselect([name])


def describe(tasks: TaskTable, broker: Broker, solo: bool) -> None:
    consumer = broker.host.consumer
    budget = broker.host.budget
    lacks = {"leases": not broker.open_leases, "hand-back": not broker.hands_back}
    for name, task in tasks.items():
        options = tasks.options[name]
        words = []
        if name in tasks.batches:
            prefetch = budget.tasks[name].window if budget.automatic else "Celery's"
            words = [f"size {options.flush_every}", f"interval {options.flush_interval:g}s"]
            words.append(f"prefetch {prefetch}")
            warn_of_wait(broker, name, options, options.flush_interval, "flush_interval")
        words.append("acks late" if task.acks_late else "acks early")
        words.append(f"lease {options.lease:g}s" if options.lease else "no lease")
        if options.dead_letter_queue:
            words.append(f"dead letters in {options.dead_letter_queue}")
        if missing := [feature for feature, lacking in lacks.items() if lacking]:
            words.append(f"this broker has no {' or '.join(missing)}")
        logger.info(
            "%s %s: %s", "Batching" if name in tasks.batches else "Tracking", name, ", ".join(words)
        )
    if solo and broker.consumer_timeout() < math.inf and consumer.connection.heartbeat:
        warn_once(
            "The solo pool sends RabbitMQ no heartbeats while a task runs, so a long batch loses "
            "the connection and can run twice. Use prefork or threads, or set broker_heartbeat=0"
        )


def warn_of_wait(broker: Broker, task: str, options: Options, seconds: float, what: str) -> None:
    """Say, once, that a request is to wait for longer than the broker lets it."""
    if not options.lease and seconds >= broker.visibility_timeout:
        warn_once(
            f"{task}: {what} is beyond the visibility timeout ({broker.visibility_timeout:g}s), so "
            "a waiting request is delivered again and runs twice. Set lease, or raise the timeout"
        )
    elif seconds > FLUSH_SHARE * (timeout := broker.consumer_timeout()):
        warn_once(
            f"{task}: {what} is near or beyond RabbitMQ's consumer_timeout ({timeout:g}s), so a "
            "request is flushed early or queued again. If the broker's timeout is longer, set "
            "batches_consumer_timeout to it"
        )


def _mistakes(task: Task) -> Iterator[str]:
    for name, option in OPTIONS.items():
        value = own_value(task, name)
        if not value or name == "acks_late":  # which is Celery's option too
            continue
        if takes(task, name):
            if name in _PAIRS and not getattr(task, _PAIRS[name]):
                yield f"{name} does nothing by itself. Set {_PAIRS[name]} too"
            continue
        # If the value would not do for the option, it is the user's own attribute of that name.
        with contextlib.suppress(ImproperlyConfigured):
            checked(name, value)
            yield f"{name} does nothing without the base class {option.metadata['on']}"
    options = Options.of(task)
    if options.flush_on_shutdown and options.reschedule_on_shutdown and not options.shutdown_grace:
        yield "with reschedule_on_shutdown, flush_on_shutdown has no time. Set shutdown_grace"
