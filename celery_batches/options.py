"""Every option and setting, declared once: its default, its check and its help."""

from __future__ import annotations

import inspect
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from datetime import timedelta
from typing import Any

from celery.exceptions import ImproperlyConfigured
from celery.utils.serialization import strtobool


@dataclass(frozen=True)
class Kind:
    """A type of value. ``convert`` raises or returns ``None`` for one that is not of it."""

    description: str
    convert: Callable[[Any], Any]


def _number(value: Any) -> float:
    if isinstance(value, bool) or not math.isfinite(number := float(value)):
        raise ValueError(value)
    return number


def _seconds(value: Any) -> float:
    return _number(value.total_seconds() if isinstance(value, timedelta) else value)


def _flag(value: Any) -> bool | None:
    value = strtobool(value)
    return bool(value) if value in (0, 1) else None


COUNT = Kind(
    "a whole number, 1 or more", lambda v: int(n) if (n := _number(v)) >= 1 and n % 1 == 0 else None
)
AMOUNT = Kind("a number above 0", lambda v: n if (n := _number(v)) > 0 else None)
DELAY = Kind("seconds or a timedelta, 0 or more", lambda v: n if (n := _seconds(v)) >= 0 else None)
PERIOD = Kind("seconds or a timedelta, above 0", lambda v: n if (n := _seconds(v)) > 0 else None)
FLAG = Kind("true or false", _flag)
NAME = Kind("a queue's name", lambda v: v if v and isinstance(v, str) else None)
FUNCTION = Kind("a function of one request", lambda v: v if _takes_one_argument(v) else None)


#: The options that may be changed while the worker runs.
LIVE = (
    *("flush_every", "flush_interval", "flush_weight", "debounce"),
    *("max_batches", "max_batches_per_key"),
)


def _option(default: Any, kind: Kind, on: str, help: str) -> Any:
    return field(default=default, metadata={"kind": kind, "on": on, "help": help})


@dataclass(frozen=True)
class Options:
    """One task's options, checked. ``batches_<name>`` in the app's settings is each's default."""

    flush_every: int = _option(
        10, COUNT, "Batches", "The size at which a batch is flushed. No batch is larger."
    )
    flush_interval: float = _option(
        30,
        DELAY,
        "Batches",
        "How long the oldest ready request waits for its batch to fill. "
        "With 0 a batch is flushed as soon as a pool slot is free.",
    )
    flush_key: Callable[[Any], Any] | None = _option(
        None,
        FUNCTION,
        "Batches",
        "Returns a hashable key. A batch never mixes keys; size and interval apply to each.",
    )
    flush_weight: float | None = _option(
        None, AMOUNT, "Batches", "The most that a batch weighs. A heavier request goes alone."
    )
    weigh: Callable[[Any], Any] | None = _option(
        None,
        FUNCTION,
        "Batches",
        "Returns a request's weight. Without it, that is the size of the message body in bytes.",
    )
    coalesce: Callable[[Any], Any] | None = _option(
        None,
        FUNCTION,
        "Batches",
        "Returns a hashable value. Of a key's waiting requests with the same value, only the "
        "newest reaches the body, and the others share its outcome.",
    )
    debounce: float | None = _option(
        None, DELAY, "Batches", "A key is flushed once no request has come for it for this long."
    )
    max_batches: int | None = _option(
        None, COUNT, "Batches", "The most batches of the task that run at once on one worker."
    )
    max_batches_per_key: int | None = _option(
        None,
        COUNT,
        "Batches",
        "The same for each key. With 1, a key's batches run in their order of arrival.",
    )
    max_crashes: int | None = _option(
        None,
        COUNT,
        "Batches",
        "With ``acks_late``, a request that kills its run is tried again, and fails once it has "
        "done that this often alone.",
    )
    isolate_failures: bool = _option(
        False, FLAG, "Batches", "Halve a failing batch until the bad requests fail alone."
    )
    dead_letter_queue: str | None = _option(
        None, NAME, "Batches", "The queue to which requests that fail for good are published."
    )
    flush_on_shutdown: bool = _option(
        False, FLAG, "Batches", "A warm shutdown runs what is ready, instead of handing it back."
    )
    reschedule_on_shutdown: bool = _option(
        False,
        FLAG,
        "RescheduleMixin",
        "The task is safe to run again, so a shutdown hands back running work too.",
    )
    shutdown_grace: float = _option(
        0, DELAY, "RescheduleMixin", "How long running work may go on before it is handed back."
    )
    lease: float | None = _option(
        None,
        PERIOD,
        "LeaseMixin",
        "Renew the claim on held messages. After a crash they return in about this time.",
    )
    lease_max: float | None = _option(
        None, PERIOD, "LeaseMixin", "The longest that one run is renewed."
    )

    @classmethod
    def of(cls, task: Any) -> Options:
        """Read a task's options as they are now, and refuse a bad one."""
        return cls(
            **{
                option.name: _check(option, _lookup(task, option.name), f"Task {task.name!r}: ")
                for option in fields(cls)
                if takes(task, option)
            }
        )


@dataclass(frozen=True)
class Settings:
    """The worker-wide settings, checked. Each is ``batches_<name>`` in the app's settings."""

    auto_prefetch: bool = _option(
        True, FLAG, "worker", "Fetch as many messages as the batch tasks need."
    )
    fast_path: bool = _option(True, FLAG, "worker", "Fetch, decode, ack and store results in bulk.")
    buffer_bytes: int = _option(
        256 * 2**20,
        COUNT,
        "worker",
        "The bytes of ready messages at which the worker stops fetching, and flushes early.",
    )
    consumer_timeout: float = _option(
        1800, PERIOD, "worker", "RabbitMQ's ``consumer_timeout``, which the worker stays within."
    )

    @property
    def hands_back(self) -> bool:
        return os.environ.get("CELERY_BATCHES_RESCHEDULE", "1").strip() != "0"

    @classmethod
    def of(cls, app: Any) -> Settings:
        return cls(
            **{
                s.name: _check(s, app.conf.get(f"batches_{s.name}", s.default), "Setting batches_")
                for s in fields(cls)
            }
        )


class _AppDefault:
    """A task attribute that, until it is set, has the app's value."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, task: Any, owner: type) -> Any:
        default = getattr(Options, self._name)
        return default if task is None else task.app.conf.get(f"batches_{self._name}", default)


def app_default() -> Any:
    """Declare the task attribute for the option of the same name."""
    return _AppDefault()


def takes(task: Any, option: Any) -> bool:
    """Say whether the task has the class that the option belongs to."""
    owner, ours = option.metadata["on"], hasattr(task, "batches_tracked")
    return ours and any(base.__name__ == owner for base in type(task).__mro__)


def checked(name: str, value: Any) -> Any:
    return _check(next(option for option in fields(Options) if option.name == name), value, "")


def is_valid(option: Any, value: Any) -> bool:
    try:
        _check(option, value, "")
    except ImproperlyConfigured:
        return False
    return True


def _takes_one_argument(function: Any) -> bool:
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        return False
    except ValueError:  # a built-in that does not tell, or a method with no room for self
        return not inspect.ismethod(function)
    return True


def _lookup(task: Any, name: str) -> Any:
    value = getattr(task, name)
    # The decorator puts options on the class, where ``lambda request: ...`` turns into a method.
    if getattr(value, "__self__", None) is task and not _takes_one_argument(value):
        return value.__func__
    return value


def _check(option: Any, value: Any, prefix: str) -> Any:
    if value is None and option.default is None:
        return None
    kind = option.metadata["kind"]
    try:
        checked = kind.convert(value)
    except (TypeError, ValueError, OverflowError):
        checked = None
    if checked is None:
        raise ImproperlyConfigured(
            f"{prefix}{option.name} must be {kind.description}, not {value!r}"
        )
    return checked
