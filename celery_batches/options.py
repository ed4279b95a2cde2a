"""Every option and setting, declared once: its default, its check and its help.

A task's attributes, their validation and the manual's page of options all come from the fields
below. Type checkers cannot follow that, so the task classes and ``TaskOptions`` annotate each name
as well, and a test keeps those annotations complete.
"""

from __future__ import annotations

import inspect
import math
import os
from collections.abc import Callable
from dataclasses import Field, dataclass, field, fields, replace
from datetime import timedelta
from typing import Any, TypeVar

from celery.exceptions import ImproperlyConfigured
from celery.utils.serialization import strtobool
from celery.utils.time import rate

C = TypeVar("C", bound=type)


@dataclass(frozen=True)
class Kind:
    """A type of value. ``convert`` raises or returns ``None`` for one that is not of it."""

    description: str
    convert: Callable[[Any], Any]

    def read(self, value: object) -> Any:
        try:
            return self.convert(value)
        except (TypeError, ValueError, OverflowError, KeyError):
            return None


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
RATE = Kind(
    'a rate such as "10/s", "30/m" or "100/h"', lambda v: n if (n := _number(rate(v))) > 0 else None
)
FLAG = Kind("true or false", _flag)
NAME = Kind("a queue's name", lambda v: v if v and isinstance(v, str) else None)
FUNCTION = Kind("a function of one request", lambda v: v if takes_one_argument(v) else None)
LIFESPAN = Kind(
    "a function that returns an async context manager, and takes the app or nothing",
    lambda v: v if _is_lifespan(v) else None,
)


#: Stands for the default until a task's name is known.
DEAD_LETTER_QUEUE = "<task name>.dead"

#: The options that may be changed while the worker runs.
LIVE = (
    "flush_every",
    "flush_interval",
    "flush_weight",
    "debounce",
    "max_batches",
    "max_batches_per_key",
)


def _option(default: object, kind: Kind, help: str, on: str = "Batches", **more: object) -> Any:
    """Declare an option of the class named ``on``.

    ``batches=`` gives a batch task another default. The option can then be turned off with
    ``None``, which is what an ordinary task has.
    """
    return field(default=default, metadata={"kind": kind, "on": on, "help": help, **more})


@dataclass(frozen=True)
class Options:
    """One task's options, checked. ``batches_<name>`` in the app's settings is each's default."""

    flush_every: int = _option(
        10, COUNT, "The size at which a batch is flushed. No batch is larger."
    )
    flush_interval: float = _option(
        30,
        DELAY,
        "How long the oldest ready request waits for its batch to fill. "
        "With 0 a batch is flushed as soon as a pool slot is free.",
    )
    flush_key: Callable[[Any], Any] | None = _option(
        None,
        FUNCTION,
        "Returns a hashable key. A batch never mixes keys; size and interval apply to each.",
    )
    flush_weight: float | None = _option(
        None, AMOUNT, "The most that a batch weighs. A heavier request goes alone."
    )
    flush_weight_padded: bool = _option(
        False,
        FLAG,
        "A batch weighs its count times its heaviest request, as for a model that pads its inputs.",
    )
    weigh: Callable[[Any], Any] | None = _option(
        None,
        FUNCTION,
        "Returns a request's weight. Without it, that is the size of the message body in bytes.",
    )
    coalesce: Callable[[Any], Any] | None = _option(
        None,
        FUNCTION,
        "Returns a hashable value. Of a key's waiting requests with the same value, only the "
        "newest reaches the body, and the others share its outcome.",
    )
    debounce: float | None = _option(
        None, DELAY, "A key is flushed once no request has come for it for this long."
    )
    max_batches: int | None = _option(
        None, COUNT, "The most batches of the task that run at once on one worker."
    )
    max_batches_per_key: int | None = _option(
        None,
        COUNT,
        "The same for each key. With 1, a key's batches run in their order of arrival.",
    )
    partitions: int | None = _option(
        None,
        COUNT,
        "Spread the keys over this many queues, which the workers share out among themselves. "
        "Each key's batches then run in order, one at a time, across all workers.",
    )
    key_rate_limit: float | None = _option(
        None,
        RATE,
        "How often a key's batch may begin. With ``partitions``, that is on all workers.",
    )
    park_after: float | None = _option(
        None,
        PERIOD,
        "A request whose ETA is further off than this waits in the broker. With ``None`` the "
        "worker holds all of them, without bound.",
        batches=60,
    )
    acks_late: bool = _option(
        True,
        FLAG,
        "Ack a request when its run has ended. With false it is acked as the run begins, and a "
        "crash loses it. Celery's ``task_acks_late`` does not apply to batch tasks.",
    )
    max_crashes: int | None = _option(
        None,
        COUNT,
        "A request that kills its run is tried again, and fails once it has done that this often "
        "alone. With ``None``, all requests of a process that is killed fail.",
        batches=3,
    )
    max_outage: float | None = _option(
        None,
        PERIOD,
        "How long ``isolate_failures`` keeps failing requests while nothing passes, and how long "
        "one that is due waits for its revoke to be looked up. With ``None``, a task that keeps "
        "failing is not paused.",
        batches=900,
    )
    isolate_failures: bool = _option(
        False, FLAG, "Halve a failing batch until the bad requests fail alone."
    )
    dead_letter_queue: str | None = _option(
        None,
        NAME,
        "The queue in which requests that fail for good are kept. With ``None`` they are dropped.",
        batches=DEAD_LETTER_QUEUE,
    )
    dead_letter_ttl: float | None = _option(
        None,
        PERIOD,
        "How long a dead letter is kept. If you name the queue yourself, the default is ``None``, "
        "which keeps it for ever.",
        batches=14 * 86400,
    )
    flush_on_shutdown: bool = _option(
        False, FLAG, "A warm shutdown runs what is ready, instead of handing it back."
    )
    lifespan: Callable[..., Any] | None = _option(
        None,
        LIFESPAN,
        "Entered once in each pool process before its first batch, and left when the process "
        "ends. What it yields is the task's ``lifespan_state``.",
    )
    reschedule_on_shutdown: bool = _option(
        False,
        FLAG,
        "The task is safe to run again, so a shutdown hands back running work too.",
        on="RescheduleMixin",
    )
    shutdown_grace: float = _option(
        0,
        DELAY,
        "How long running work may go on before it is handed back.",
        on="RescheduleMixin",
    )
    lease: float | None = _option(
        None,
        PERIOD,
        "Renew the claim on held messages. After a crash they return in about this time. For a "
        "task that only has the mixin, the default is ``None``.",
        on="LeaseMixin",
        batches=60,
    )
    lease_max: float | None = _option(
        None,
        PERIOD,
        "The longest that one run is renewed.",
        on="LeaseMixin",
    )

    @classmethod
    def of(cls, task: Any) -> Options:
        """Read a task's options as they are now, and refuse a bad one."""
        prefix = f"Task {task.name!r}: "
        options = cls(**{name: option_of(task, name) for name in OPTIONS if takes(task, name)})
        if not (options.flush_key or own_value(task, "partitions")):  # the setting is not for it
            return replace(options, partitions=None) if options.partitions else options
        return _partitioned(options, prefix) if options.partitions else options


def _partitioned(options: Options, prefix: str) -> Options:
    needs = {
        "flush_key": options.flush_key,
        "acks_late": options.acks_late,
        "a lease": options.lease,
        "lease_max=None": not options.lease_max,
        "max_batches_per_key=1": options.max_batches_per_key in (None, 1),
    }
    if lacking := [what for what, is_met in needs.items() if not is_met]:
        raise ImproperlyConfigured(f"{prefix}partitions needs {' and '.join(lacking)}")
    return replace(options, max_batches_per_key=1)


OPTIONS = {option.name: option for option in fields(Options)}


@dataclass(frozen=True)
class Settings:
    """The worker-wide settings, checked. Each is ``batches_<name>`` in the app's settings."""

    auto_prefetch: bool = _option(True, FLAG, "Fetch as many messages as the batch tasks need.")
    fast_path: bool = _option(True, FLAG, "Fetch, decode, ack and store results in bulk.")
    buffer_bytes: int = _option(
        256 * 2**20,
        COUNT,
        "The bytes of ready messages at which the worker stops fetching, and flushes early.",
    )
    consumer_timeout: float | None = _option(
        None,
        PERIOD,
        "RabbitMQ's ``consumer_timeout``, which the worker stays within. Without this it assumes "
        "30 minutes, until the broker says otherwise.",
    )

    @property
    def hands_back(self) -> bool:
        return os.environ.get("CELERY_BATCHES_RESCHEDULE", "1").strip() != "0"

    @classmethod
    def of(cls, app: Any) -> Settings:
        return cls(**{setting.name: _setting(app, setting) for setting in fields(cls)})


class _AppDefault:
    """A task attribute that, until it is set, has the app's setting or else the default."""

    def __init__(self, option: Field[Any]) -> None:
        self._option = option
        self._setting = f"batches_{option.name}"

    def __get__(self, task: Any, owner: type) -> Any:
        option = self._option
        default = option.default
        if getattr(owner, "runs_batches", False):
            default = option.metadata.get("batches", default)
        if task is None:
            return default
        value = task.app.conf.get(self._setting, _UNSET)
        if value is not _UNSET:
            # Celery reads ``acks_late`` itself, and would take the text "false" for true.
            return _setting(task.app, option) if option.name == "acks_late" else value
        if option.name == "dead_letter_ttl" and is_given(task, "dead_letter_queue"):
            return None
        return f"{task.name}.dead" if default is DEAD_LETTER_QUEUE else default


_UNSET = object()


def with_options(cls: C) -> C:
    """Give a task class an attribute for each option that is declared as being on it."""
    for name, option in OPTIONS.items():
        if option.metadata["on"] == cls.__name__:
            setattr(cls, name, _AppDefault(option))
    return cls


def takes(task: object, name: str) -> bool:
    """Say whether the task inherits from the class that the option belongs to."""
    return any(isinstance(vars(base).get(name), _AppDefault) for base in type(task).__mro__)


def is_given(task: Any, name: str) -> bool:
    """Say whether the user has set an option, on the task or in the app's settings."""
    on_task = not isinstance(inspect.getattr_static(task, name), _AppDefault)
    return on_task or task.app.conf.get(f"batches_{name}", _UNSET) is not _UNSET


def own_value(task: object, name: str) -> object:
    """Return what is set on the task or its classes, unchecked, or else ``None``."""
    value = inspect.getattr_static(task, name, None)
    return None if isinstance(value, _AppDefault) else value


def option_of(task: Any, name: str) -> Any:
    """Return one of a task's options, checked."""
    return checked(name, _lookup(task, name), f"Task {task.name!r}: ")


def checked(name: str, value: object, prefix: str = "") -> Any:
    """Return an option's value in its proper type, or raise ``ImproperlyConfigured``."""
    return _check(OPTIONS[name], value, prefix)


def _setting(app: Any, option: Field[Any]) -> Any:
    value = app.conf.get(f"batches_{option.name}", option.default)
    return _check(option, value, "Setting batches_")


def takes_one_argument(function: Any) -> bool:
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        return False
    except ValueError:  # a built-in that does not tell, or a method with no room for self
        return not inspect.ismethod(function)
    return True


def _is_lifespan(function: Any) -> bool:
    if not takes_one_argument(function):
        inspect.signature(function).bind()
    # These are what is left if ``@asynccontextmanager`` is forgotten.
    return not (inspect.isasyncgenfunction(function) or inspect.iscoroutinefunction(function))


def _lookup(task: object, name: str) -> Any:
    value = getattr(task, name)
    # The decorator puts options on the class, where ``lambda request: ...`` turns into a method.
    if getattr(value, "__self__", None) is task and not takes_one_argument(value):
        return value.__func__
    return value


def _check(option: Field[Any], value: object, prefix: str) -> Any:
    # An environment variable can give ``None`` only as text.
    if option.default is None and (value is None or value in ("None", "none")):
        return None
    kind = option.metadata["kind"]
    converted = kind.read(value)
    if converted is None:
        raise ImproperlyConfigured(
            f"{prefix}{option.name} must be {kind.description}, not {value!r}"
        )
    return converted
