"""What crosses between the main process and the pool: a batch one way, a report the other."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..message import Item
from ..request import Outcome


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


#: Is told how a run went: what the body raised, if anything, and the outcomes.
Observer = Callable[[Exception | None, Sequence[Outcome]], None]


class Report(NamedTuple):
    """An outcome for each of the batch's items. Their values are text, so it always pickles."""

    outcomes: list[Outcome]
    runtime: float
