"""What crosses between the main process and the pool: a batch one way, a report the other."""

import contextlib
import os
import pickle
import tempfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from celery.exceptions import Retry
from celery.utils.saferepr import saferepr

from ..compat.types import Task
from ..core.outage import Health
from ..core.schedule import Run
from ..core.task_queue import TaskQueue
from ..exceptions import PauseKey
from ..message import Item
from ..request import Outcome, SimpleRequest, Status, cause_of
from .errors import Errors


class Withdrawals:
    """The requests, by position, whose outcome the pool must drop.

    A busy pool process reads no pipe, so it learns of them from a file, which only the rare
    batch that loses a request ever has.
    """

    def __init__(self, batch_id: str | None = None) -> None:
        """Take no id where the run shares this process's memory."""
        self._positions: set[int] = set()
        self._name = batch_id and f"celery-batches-{batch_id}"

    def _path(self) -> str:
        return os.path.join(tempfile.gettempdir(), self._name or "")

    def add(self, positions: Iterable[int]) -> None:
        self._positions.update(positions)
        if self._name:
            with open(self._path(), "a") as file:
                file.writelines(f"{position}\n" for position in self._positions)

    def read(self) -> set[int]:
        if self._name:
            with contextlib.suppress(OSError), open(self._path()) as file:
                return {int(line) for line in file if line.endswith("\n")}
        return set(self._positions)

    def close(self) -> None:
        if self._name and self._positions:
            with contextlib.suppress(OSError):
                os.unlink(self._path())


@dataclass
class Batch:
    id: str
    hostname: str
    items: list[Item] = field(default_factory=list, repr=False)
    #: Their ids, which are known even if they do not decode.
    ids: list[str] = field(default_factory=list, repr=False)
    withdrawals: Withdrawals = field(default_factory=Withdrawals, repr=False)
    reason: str = ""
    wait: float = 0
    #: With ``coalesce``: how many items in a row have each value. The last of them runs.
    alike: list[int] = field(default_factory=list, repr=False)
    #: If the body raises, leave the requests open, for the batch to be split.
    split: bool = False
    #: The same for a batch of one, which is kept until it is known that something else passes.
    keep: bool = False
    #: Retries and requeues keep their place, and so are not published.
    in_place: bool = False
    #: By position: how often a request has been retried that way, and whether it was requeued.
    returns: dict[int, tuple[int, bool]] = field(default_factory=dict, repr=False)
    #: Events are on, so the report needs the reprs of results.
    events: bool = False
    fast_path: bool = False
    #: A request that fails is not requeued.
    final: bool = True
    #: The main process has no provider of metrics, so the run records its own.
    measure: bool = True
    #: Is given the batch's id and some outcomes by position, which have taken effect already.
    report_early: Callable[[str, dict[int, Outcome]], None] | None = field(default=None, repr=False)
    fill: float | None = None
    lag: float | None = None

    def plan(self, queue: TaskQueue, run: Run) -> None:
        flush = run.flush
        self.reason = flush.reason.value
        self.wait = flush.wait
        self.split, self.keep = queue.schedule.leaves_failures_open(run)
        self.in_place = queue.config.policy.retries_in_place
        for position, delivery in enumerate(run.deliveries) if self.in_place else ():
            if delivery.retries or delivery.requeued:
                self.returns[position] = delivery.retries, delivery.requeued
        if flush.replaced:
            self.alike = [len(flush.replaced.get(item, ())) + 1 for item in flush.items]


#: Is told how a run went: what the body raised, if anything, and the outcomes.
Observer = Callable[[Exception | None, Mapping[SimpleRequest, Outcome]], None]


@dataclass
class Ending:
    """What came of a batch."""

    outcomes: list[Outcome]
    retval: Any = None
    #: What the body raised, or what its run died of.
    error: Exception | None = None
    health: Health = Health.UNKNOWN
    #: The outcomes by request, with those of the requests that were replaced.
    every: dict[SimpleRequest, Outcome] = field(default_factory=dict)
    errors: Errors = field(default_factory=Errors)

    @property
    def pause(self) -> float:
        return self.error.seconds if isinstance(self.error, PauseKey) else 0

    @property
    def cause(self) -> BaseException | None:
        """The error, or what ``self.retry`` was given."""
        return self.error.exc if isinstance(self.error, Retry) else self.error


class Report(NamedTuple):
    """An outcome for each of the batch's items. Their values are text, so it always pickles."""

    outcomes: list[Outcome]
    runtime: float
    health: Health = Health.UNKNOWN
    #: What it failed with, as text, and pickled if its request is kept.
    cause: str | None = None
    error: bytes | None = None
    #: The seconds of the ``PauseKey`` that it raised.
    pause: float = 0


#: In a report, the options of an outcome whose traceback the log has not shown, as with ``throws``.
EXPECTED = {"expected": True}
_SUCCEEDED = Outcome(Status.SUCCEEDED)


def as_text(outcomes: Iterable[Outcome], task: Task, batch: Batch, errors: Errors) -> list[Outcome]:
    throws = tuple(task.throws)

    def convert(outcome: Outcome) -> Outcome:
        status, value, traceback, _, wait = outcome
        if status is Status.SUCCEEDED:
            shown = batch.events and value is not None
            return (
                Outcome(status, saferepr(value, task.resultrepr_maxsize)) if shown else _SUCCEEDED
            )
        if value is None:
            return outcome
        cause = cause_of(outcome)
        text = "None" if isinstance(cause, Retry) else errors[cause].text
        # The log shows no traceback for an error in ``throws``, so a dead letter has none either.
        is_unlogged = isinstance(cause, throws) or errors.has_unlogged_cause(outcome)
        return Outcome(status, text, traceback, EXPECTED if is_unlogged else None, wait)

    return list(map(convert, outcomes))


def report_of(ending: Ending, task: Task, batch: Batch, runtime: float) -> Report:
    outcomes = as_text(ending.outcomes, task, batch, ending.errors)
    report = Report(outcomes, runtime, ending.health, pause=ending.pause)
    if ending.cause is None or ending.health is not Health.FAILED:
        return report
    rendered = ending.errors[ending.cause]
    pickled = pickle.dumps(rendered.stored) if batch.keep else None
    return report._replace(cause=rendered.text, error=pickled)
