"""What the worker says as it starts: what it will do, and what looks like a mistake."""

import difflib
import logging
import math
from collections.abc import Iterator
from dataclasses import fields
from typing import Any

from celery import Task
from celery.exceptions import ImproperlyConfigured

from ..brokers import Broker
from ..compat.check import warn_once
from ..options import Options, Settings, is_valid, takes
from .leases import FLUSH_SHARE
from .task_queue import TaskTable

logger = logging.getLogger(__name__)

_OPTIONS = {option.name: option for option in fields(Options)}
_SETTINGS = {f"batches_{option.name}": option for option in (*fields(Options), *fields(Settings))}
#: An option, and the one without which it does nothing.
_PAIRS = {
    "weigh": "flush_weight",
    "flush_weight_padded": "flush_weight",
    "lease_max": "lease",
    "shutdown_grace": "reschedule_on_shutdown",
    "max_crashes": "acks_late",
    "dead_letter_ttl": "dead_letter_queue",
}


def check_app(app: Any) -> None:
    for key in [key for key in app.conf if isinstance(key, str) and "batch" in key.lower()]:
        name = key.lower().removeprefix(f"{app.namespace or ''}_".lower())
        if (meant := _near_miss(name, _SETTINGS, app.conf[key])) and meant not in app.conf:
            warn_once(f"The setting {key} does nothing. Did you mean {meant}?")
    for task in app.tasks.values():
        if getattr(task, "has_payload", False):
            _ = task.payload_adapter  # which raises now, if it would for each message
        for mistake in _mistakes(task):
            warn_once(f"{task.name}: {mistake}")


def note_chosen_queues(instance: Any, options: dict[str, Any], **_: Any) -> None:
    instance.batches_chosen = options.get("queues")


def spare_dead_letters(consumer: Any) -> None:
    """A worker consumes all of ``task_queues``, unless it is given others with ``-Q``."""
    app = consumer.app
    for task in app.tasks.values():
        if takes(task, _OPTIONS["dead_letter_queue"]) and (
            name := Options.of(task).dead_letter_queue
        ):
            if name == (getattr(task, "queue", None) or app.conf.task_default_queue):
                raise ImproperlyConfigured(
                    f"Task {task.name!r}: dead_letter_queue is one that workers consume"
                )
            if name in app.amqp.queues and not getattr(consumer.controller, "batches_chosen", None):
                app.amqp.queues.deselect([name])


def describe(tasks: TaskTable, broker: Broker, solo: bool) -> None:
    consumer, budget = broker.host.consumer, broker.host.budget
    lacks = {"leases": not broker.open_leases, "hand-back": not broker.hands_back}
    for name, task in tasks.items():
        options, words = tasks.options[name], []
        if name in tasks.queues:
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
            "%s %s: %s", "Batching" if name in tasks.queues else "Tracking", name, ", ".join(words)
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


def _mistakes(task: Any) -> Iterator[str]:
    classes = [
        cls
        for cls in type(task).__mro__
        if not cls.__module__.startswith(("celery.", "celery_batches."))
    ]
    given = {name: value for owner in (*classes[::-1], task) for name, value in vars(owner).items()}
    for name, value in given.items():
        if name != "acks_late" and (option := _OPTIONS.get(name)):  # which Celery has too
            if not takes(task, option) and value and is_valid(option, value):
                yield f"{name} does nothing without the base class {option.metadata['on']}"
        elif hasattr(task, "batches_tracked") and name not in dir(Task):  # hasattr would bind it
            meant = _near_miss(name, _OPTIONS, value)
            if meant and meant not in given:
                yield f"{name} is not an option. Did you mean {meant}?"
    for name, other in _PAIRS.items():
        if takes(task, _OPTIONS[name]) and given.get(name) and not getattr(task, other):
            yield f"{name} does nothing by itself. Set {other} too"
    options = Options.of(task)
    if options.flush_on_shutdown and options.reschedule_on_shutdown and not options.shutdown_grace:
        yield "with reschedule_on_shutdown, flush_on_shutdown has no time. Set shutdown_grace"


def _near_miss(name: str, options: dict[str, Any], value: Any) -> str | None:
    """Return the option that has almost this name, and would take this value."""
    if name in options or name.startswith("_") or value is None:
        return None
    close = difflib.get_close_matches(name, options, cutoff=0.86)
    sample = len if callable(value) else value  # a function or a method, it is hard to tell
    return next((each for each in close if is_valid(options[each], sample)), None)
