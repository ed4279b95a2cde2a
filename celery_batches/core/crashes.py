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
_FEW = 4


class Crashes(NamedTuple):
    #: How often it was held by a worker or a run that died.
    held: int = 0
    #: How often it was that run's only request.
    alone: int = 0
    #: This copy was published in order to run at once and alone. If it is delivered a second
    #: time, it has killed its worker.
    on_trial: int = 0

    @classmethod
    def read(cls, header: Any, redeliveries: int, free: int) -> "Crashes | None":
        """So many redeliveries are ``free``, until a copy says that it is a suspect."""
        numbers = header if isinstance(header, (list, tuple)) else ()
        if len(numbers) != 3 or not all(isinstance(n, int) and n >= 0 for n in numbers):
            held = redeliveries - free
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


def narrow(
    suspects: Sequence[Suspect[T]], limits: Limits, keep_order: bool, reverse: bool | None = None
) -> list[tuple[float, Flush[T]]]:
    """Divide suspects into batches, each with the seconds that it is to wait.

    Each crash turns the order round, so what came after a fatal request comes before it next time.
    Where the count of crashes is not exact, the caller tosses a coin for ``reverse``.
    """
    alike: dict[tuple[bool, int], list[Suspect[T]]] = {}
    for each in suspects:
        rank = (True, 0) if keep_order else (not each.crashes.on_trial, each.crashes.alone)
        alike.setdefault(rank, []).append(each)
    batches = []
    for _, members in sorted(alike.items()):
        worst = Crashes(*map(max, zip(*(each.crashes for each in members), strict=True)))
        size = limits.size
        if worst.alone or worst.on_trial:
            size = 1
        elif worst.held:
            size = max(min(size >> min(2 * worst.held - 1, 64), (len(members) + 1) // 2), 1)
        backwards = worst.held % 2 == 0 if reverse is None else reverse
        members.sort(key=lambda each: repr(each.key) if keep_order else each.id, reverse=backwards)
        buffer: Buffer[T] = Buffer(Limits(size, 0, limits.weight))
        for each in members:
            buffer.add(each.item, 0, each.key, each.weight, each.value)
        # Among many, most are innocent. They would use up the worker's room while they waited.
        waits = size == 1 and (worst.alone or len(members) <= _FEW)
        while flush := buffer.take(0):
            batches.append((worst.backoff if waits else 0, replace(flush, reason=Reason.ISOLATION)))
    return batches
