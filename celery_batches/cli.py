"""Our part of the ``celery`` command, which loads this module through an entry point.

Loading it imports the package, and that registers the commands of ``celery inspect`` and
``celery control``. The app's module need not import anything of ours, and in Django it does not.
"""

import contextlib
import itertools
import json
import re
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from datetime import datetime, timedelta, timezone
from functools import partial
from typing import Any

import click
from amqp import ChannelError
from celery.exceptions import ImproperlyConfigured
from kombu.exceptions import OperationalError

from .brokers.parked import count_parked
from .brokers.stored import Refused, StoredQueue
from .client.dead_letters import DeadLetter, Filter, connect, operations
from .compat.command_line import offer_remote_commands
from .options import Options
from .request import REPLAYS
from .task import Batches

#: Of the year 9999. An ETA of ``datetime.max`` is rounded up to beyond it.
_LAST_SECOND = 253_402_300_799
#: Those of Celery's headers that are shown. The sender's own may hold secrets.
_SHOWN = "argsrepr", "kwargsrepr", "retries", REPLAYS, "origin"
_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
#: How many errors, and how many keys, the summary names.
_TOP = 10
#: How many it tells apart, so that its memory does not grow with the queue.
_MOST_GROUPS = 10_000
#: Errors that differ only in a number or an id have one cause.
_NUMBER = re.compile(r"\b[\da-f]{8}-[\da-f-]{27}\b|\b\d+")

batches = click.Group("batches", help="Commands for batch tasks.")
offer_remote_commands()


def _moment(context: object, parameter: object, text: str | None) -> datetime | None:
    if text is None:
        return None
    try:
        if ago := re.fullmatch(r"(\d+(?:\.\d+)?)([dhms])", text):
            return datetime.now(timezone.utc) - timedelta(seconds=float(ago[1]) * _UNITS[ago[2]])
        return datetime.fromisoformat(text.replace("Z", "+00:00"))
    except (ValueError, OverflowError):
        raise click.BadParameter(
            f"{text!r} is neither an age, as 90s, 15m, 2h or 3d, nor a time, as 2026-05-01T14:30"
        ) from None


def _task(context: object, parameter: object, name: str | None) -> Any:
    tasks = _batch_tasks()
    if name is not None and name not in tasks:
        raise click.BadParameter(f"{name!r} is no batch task. The app has: {', '.join(tasks)}")
    return name and tasks[name]


def _batch_tasks() -> dict[str, Any]:
    app = click.get_current_context().obj.app
    app.loader.import_default_modules()
    return {name: task for name, task in sorted(app.tasks.items()) if isinstance(task, Batches)}


def _choosing(command: Callable[..., None]) -> Any:
    """Give a command the task and the filters."""
    for add in (
        click.option("--until", callback=_moment, help="Failed until then."),
        click.option(
            "--since", callback=_moment, help="Failed since then: 2h, or 2026-05-01T14:30."
        ),
        click.option("--id", help="Has this id."),
        click.option("--key", help="Has this flush_key."),
        click.option("--error", help="Has this text in its error."),
        click.argument("task", callback=_task),
    ):
        command = add(command)
    return command


_warn = partial(click.echo, err=True)
_limit = click.option("--limit", type=click.IntRange(min=0), help="No more than this many.")


@contextlib.contextmanager
def _clear_errors() -> Iterator[None]:
    try:
        yield
    except (Refused, ImproperlyConfigured, OperationalError, ChannelError, ValueError) as exc:
        raise click.ClickException(_text(exc)) from exc


@contextlib.contextmanager
def _progress(queue: StoredQueue) -> Iterator[None]:
    if not sys.stderr.isatty() or (count := queue.count()) < 500:
        yield
        return
    with click.progressbar(length=count, file=sys.stderr) as bar:
        queue.on_progress = bar.update
        yield


def _text(value: object) -> str:
    """Escape whatever a terminal would obey, or would take for the end of a line."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in str(value))


def _age(moment: datetime) -> timedelta:
    return timedelta(seconds=max(int(time.time() - moment.timestamp()), 0))


def _fields(letter: DeadLetter) -> dict[str, Any]:
    """The arguments are only as the sender let logs show them."""
    return {
        "id": letter.id,
        "task": letter.task,
        "queue": letter.queue,
        "failed_at": letter.failed_at.isoformat(),
        "key": letter.key,
        "error": letter.error,
        **{name: letter.headers.get(name) for name in _SHOWN},
        "traceback": letter.traceback,
    }


@batches.command()
@click.argument("task", required=False, callback=_task)
@_clear_errors()
def scheduled(task: Any) -> None:
    """Count the requests that are parked in the broker until their ETA."""
    with connect(click.get_current_context().obj.app) as channel:
        tasks = _batch_tasks().values() if task is None else [task]
        counts = {each.name: count_parked(channel, each) for each in tasks}
    for name, (count, next_due) in counts.items():
        line = f"{_text(name)}: {count} parked"
        if next_due:
            wait = timedelta(seconds=max(int(next_due - time.time()), 0))
            moment = datetime.fromtimestamp(min(next_due, _LAST_SECOND), timezone.utc)
            line += f", the next due in {wait}, at {moment.isoformat(timespec='seconds')}"
        click.echo(line)


@batches.group(invoke_without_command=True)
@_clear_errors()
def dead() -> None:
    """Count each task's dead letters, by error and by key."""
    if click.get_current_context().invoked_subcommand:
        return
    # A queue that tasks share is read once.
    queues = {Options.of(task).dead_letter_queue: task for task in _batch_tasks().values()}
    queues.pop(None, None)
    errors: defaultdict[str, Counter[str]] = defaultdict(Counter)
    keys: defaultdict[str, Counter[str]] = defaultdict(Counter)
    oldest: dict[str, datetime] = {}
    for task in queues.values():
        for letter in operations.read_all(task, _progress):
            name = letter.task if letter.queue else "(not dead letters)"
            oldest[name] = min(letter.failed_at, oldest.get(name, letter.failed_at))
            _tally(errors[name], _NUMBER.sub("#", letter.error[:200]))
            _tally(keys[name], letter.key or "-")
    for name, moment in oldest.items():
        click.echo(
            f"{_text(name)}: {errors[name].total()} dead letters, the oldest {_age(moment)} old"
        )
        for title, counts in ("error", errors[name]), ("key", keys[name]):
            click.echo(f"  by {title}, of {len(counts)}:")
            for group, count in counts.most_common(_TOP):
                click.echo(f"  {count:>8}  {_text(group)}")
    if not oldest:
        click.echo("No dead letters.")


def _tally(counts: Counter[str], name: str) -> None:
    counts[name if name in counts or len(counts) < _MOST_GROUPS else "(others)"] += 1


@dead.command("list")
@_choosing
@_limit
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object a line.")
@_clear_errors()
def list_letters(task: Any, limit: int | None, as_json: bool, **filters: Any) -> None:
    """Print each letter's id, age, key, error and arguments."""
    # On a terminal, the lines would run into the bar.
    watch = contextlib.nullcontext if sys.stdout.isatty() else _progress
    for letter in itertools.islice(operations.read(task, Filter(**filters), watch), limit):
        if as_json:
            click.echo(json.dumps(_fields(letter), default=str))
            continue
        call = map(letter.headers.get, ("argsrepr", "kwargsrepr"))
        columns = letter.id, _age(letter.failed_at), letter.key or "-", letter.error, *call
        click.echo("\t".join(map(_text, columns)))


@dead.command()
@click.argument("task", callback=_task)
@click.argument("id")
@_clear_errors()
def show(task: Any, id: str) -> None:
    """Print all of one letter, with its traceback."""
    if not (letter := next(operations.read(task, Filter(id=id), _progress), None)):
        raise click.ClickException(f"{task.name} has no dead letter with the id {id!r}")
    fields = _fields(letter)
    trace = fields.pop("traceback") or "(no traceback)"
    for name, value in fields.items():
        click.echo(f"{name:<19}{_text(value)}")
    # Indented, a line of the error cannot pass for a field.
    for line in trace.split("\n"):
        click.echo(f"    {_text(line)}")


@dead.command()
@_choosing
@_limit
@click.option("--alone", is_flag=True, help="Run each in a batch of its own.")
@click.option("--dry-run", is_flag=True, help="Only count them.")
@_clear_errors()
def replay(task: Any, limit: int | None, alone: bool, dry_run: bool, **filters: Any) -> None:
    """Send letters back to their queues, oldest first."""
    chosen = Filter(**filters)
    if not dry_run:
        count = operations.replay(task, chosen, limit, alone, watch=_progress, warn=_warn)
        click.echo(f"Replayed {count} dead letters of {task.name}.")
        return
    letters = itertools.islice(operations.read(task, chosen, _progress), limit)
    in_chord = Counter(letter.is_in_chord for letter in letters)
    if in_chord[True]:
        _warn(operations.CHORDS % in_chord[True])
    click.echo(f"Would replay {in_chord.total()} dead letters of {task.name}.")


@dead.command()
@_choosing
@click.option("--force", is_flag=True, help="Do not ask.")
@_clear_errors()
def purge(task: Any, force: bool, **filters: Any) -> None:
    """Delete letters for good."""
    limit = None
    if not force:
        # What fails while the question waits for its answer is not among those that were counted.
        filters["until"] = filters["until"] or datetime.now(timezone.utc)
        if limit := sum(1 for _ in operations.read(task, Filter(**filters), _progress)):
            click.confirm(f"Delete {limit} dead letters of {task.name} for good?", abort=True)
    count = operations.purge(task, Filter(**filters), limit, _progress)
    click.echo(f"Purged {count} dead letters of {task.name}.")
