"""What crosses between the main process and the pool: a batch one way, a report the other."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..core.buffer import Flush
from ..message import Item
from ..request import Outcome, SimpleRequest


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
    withdrawals: Withdrawals = field(default_factory=Withdrawals, repr=False)
    reason: str = ""
    wait: float = 0
    #: With ``coalesce``: how many items in a row have each value. The last of them runs.
    alike: list[int] = field(default_factory=list, repr=False)
    #: If the body raises, leave the requests open, for the batch to be split.
    split: bool = False
    #: Events are on, so the report needs the reprs of results.
    events: bool = False
    fast_path: bool = False
    #: A request that fails is not requeued.
    final: bool = True
    #: With a dead-letter queue: each item's own queue and message, and a stand-in for publishing.
    dead_letter_queue: str | None = None
    sources: list[tuple[str | None, Item]] = field(default_factory=list, repr=False)
    send_letters: Callable[..., None] | None = None
    #: The main process has no provider of metrics, so the run records its own.
    measure: bool = True
    fill: float | None = None
    lag: float | None = None

    def plan(self, flush: Flush[Any], isolating: bool) -> None:
        self.reason, self.wait = flush.reason.value, flush.wait
        self.split = isolating and len(flush.items) > 1
        if flush.replaced:
            self.alike = [len(flush.replaced.get(item, ())) + 1 for item in flush.items]


#: Is told how a run went: what the body raised, if anything, and the outcomes.
Observer = Callable[[Exception | None, Mapping[SimpleRequest, Outcome]], None]


class Report(NamedTuple):
    """An outcome for each of the batch's items. Their values are text, so it always pickles."""

    outcomes: list[Outcome]
    runtime: float
