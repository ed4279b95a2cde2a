"""Requests whose run has died, and the ever smaller batches in which they run again.

A worker that dies cannot say what it was running. So before a redelivered request runs, the worker
records in the broker what its ``Crashes`` will be if this run dies too, and takes that back when
the run has ended. A first run costs nothing, and a first death is not counted.

Other work may be what kills a worker. So the run that would bring a request to ``max_crashes``,
its *last chance*, has the worker to itself.
"""

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from .buffer import Buffer, Limits
from .clock import Backoff
from .flush import Flush, Reason

T = TypeVar("T", bound=Hashable)

#: The header in which a copy of a message carries its ``Crashes``, as three numbers.
HEADER = "x-batches-crashes"


class Crashes(NamedTuple):
    #: How many of its runs have died.
    held: int = 0
    #: In how many of those it was the only request.
    alone: int = 0
    #: Where the broker keeps no record: this copy was published for its last chance. If it is
    #: delivered a second time, it has killed its worker.
    on_trial: int = 0

    @classmethod
    def from_header(cls, header: Any, redeliveries: int) -> "Crashes":
        numbers = header if isinstance(header, (list, tuple)) else ()
        if len(numbers) != 3 or not all(isinstance(n, int) and n >= 0 for n in numbers):
            return cls()
        known = cls(*numbers)
        return known.after_crash(alone=True) if known.on_trial and redeliveries else known

    @classmethod
    def estimated(cls, deaths: int, size: int, max_crashes: int | None) -> "Crashes":
        """Guess from a count of deliveries alone. A guess never uses up the last chance."""
        crashes = cls()
        for _ in range(min(deaths, 100)):
            crashes = crashes.after_crash(size == 1 and crashes.held > 0, max_crashes)
            size = smaller(size)
        return crashes

    def after_crash(self, alone: bool, short_of: int | None = None) -> "Crashes":
        """Count a death. With ``short_of``, it does not bring ``alone`` up to that."""
        counts = alone and (short_of is None or self.alone + 1 < short_of)
        return Crashes(self.held + 1, self.alone + counts)

    def is_last_chance(self, max_crashes: int | None) -> bool:
        return bool(max_crashes and self.held and self.alone + 1 >= max_crashes)

    @property
    def backoff(self) -> float:
        """Seconds that it waits before it runs again."""
        return float(min(2 ** min(self.alone - 1, 10), Backoff.LONGEST)) if self.alone else 0


def smaller(size: int) -> int:
    """Return the size in which a batch that died runs again. A death costs far more than a run."""
    return size // 8 if size >= 32 else 1


@dataclass
class Suspect(Generic[T]):
    """A request whose worker has died."""

    item: T
    crashes: Crashes
    key: Hashable = None
    weight: float = 0


def narrow(suspects: Sequence[Suspect[T]], limits: Limits, keep_order: bool) -> list[Flush[T]]:
    """Divide suspects into batches. Unless their order matters, the likeliest to pass go first."""
    if not keep_order:
        suspects = sorted(suspects, key=lambda each: (each.crashes.alone, each.crashes.held))
    batches: list[Flush[T]] = []
    for crashes, group in itertools.groupby(suspects, lambda each: each.crashes):
        members = list(group)
        # Where all that a dead worker held are suspects, those behind the fatal one never ran.
        backwards = crashes.held % 2 and not keep_order
        died = min(len(members), limits.size >> min(3 * max(crashes.held - 1, 0), 64))
        buffer: Buffer[T] = Buffer(Limits(1 if crashes.alone else smaller(died), 0, limits.weight))
        for each in members:
            buffer.add(each.item, 0, each.key, each.weight)
        parts = [replace(f, reason=Reason.ISOLATION) for f in iter(partial(buffer.take, 0), None)]
        batches += reversed(parts) if backwards else parts
    return batches
