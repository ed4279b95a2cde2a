"""Requests that may have killed a worker, and the ever smaller batches in which they run again.

A broker tells only how often a message was delivered, not whether it was running when its worker
died. So all that a dead worker held are suspects, and only ``on_trial`` proves anything.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, TypeVar

from .backoff import Backoff
from .buffer import DISTINCT, Buffer, Flush, Limits, Reason

T = TypeVar("T", bound=Hashable)

#: The header in which a copy of a message carries its ``Crashes``, as three numbers.
HEADER = "x-batches-crashes"


class Crashes(NamedTuple):
    #: How often it was held by a worker or a run that died.
    held: int = 0
    #: How often it was that run's only request.
    alone: int = 0
    #: This copy was published in order to run at once and alone. If it is delivered a second
    #: time, it has killed its worker.
    on_trial: int = 0

    @classmethod
    def read(cls, header: Any, redeliveries: int, exact: bool) -> "Crashes | None":
        """Unless the count is ``exact``, it has hand-backs too, so the first does not count."""
        numbers = header if isinstance(header, (list, tuple)) else ()
        if len(numbers) != 3 or not all(isinstance(n, int) and n >= 0 for n in numbers):
            held = redeliveries if exact else redeliveries - 1
            return cls(held) if held > 0 else None
        known = cls(*numbers)
        if redeliveries > 0:
            return cls(known.held + redeliveries, known.alone + bool(known.on_trial))
        return known

    @property
    def backoff(self) -> float:
        """Seconds that it waits before it runs alone."""
        times = 0 if self.on_trial else self.alone or self.held - 2
        return float(min(2 ** min(times - 1, 10), Backoff.LONGEST)) if times > 0 else 0


@dataclass
class Suspect(Generic[T]):
    item: T
    id: str
    crashes: Crashes
    key: Hashable = None
    weight: float = 0
    value: Any = DISTINCT


def narrow(suspects: Sequence[Suspect[T]], limits: Limits, keep_order: bool) -> list[Flush[T]]:
    """Divide suspects into batches, those that are least suspected first.

    Each crash turns the order round, so what came after a fatal request comes before it next time.
    """
    if not suspects:
        return []
    alike: dict[Crashes, list[Suspect[T]]] = {}
    worst = Crashes(max(s.crashes.held for s in suspects), max(s.crashes.alone for s in suspects))
    for suspect in suspects:
        alike.setdefault(worst if keep_order else suspect.crashes, []).append(suspect)
    batches = []
    for crashes in sorted(alike, key=lambda c: (not c.on_trial, c.alone, c.held)):
        members, size = alike[crashes], limits.size
        if crashes.alone or crashes.on_trial:
            size = 1
        elif crashes.held:
            size = max(min(size >> min(2 * crashes.held - 1, 64), (len(members) + 1) // 2), 1)
        members.sort(
            key=lambda s: repr(s.key) if keep_order else s.id, reverse=crashes.held % 2 == 0
        )
        buffer: Buffer[T] = Buffer(Limits(size, 0, limits.weight))
        for each in members:
            buffer.add(each.item, 0, each.key, each.weight, each.value)
        while flush := buffer.take(0):
            batches.append(replace(flush, reason=Reason.ISOLATION))
    return batches
