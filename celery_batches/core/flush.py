"""A batch as it leaves the buffer, and the parts into which it may be cut."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


class Reason(str, Enum):
    """Why a batch was flushed."""

    SIZE = "size"
    WEIGHT = "weight"
    INTERVAL = "interval"
    DEBOUNCE = "debounce"
    CROWDED = "crowded"  # part-filled keys took all the room
    MEMORY = "memory"
    BROKER = "broker"  # it gives no more until these are acked
    CONTROL = "control"
    SHUTDOWN = "shutdown"
    ISOLATION = "isolation"
    PROBE = "probe"  # to learn whether an outage is over


@dataclass
class Flush(Generic[T]):
    items: list[T]
    reason: Reason
    #: How long the oldest of them was ready.
    wait: float
    #: The requests that each item has replaced, oldest first.
    replaced: dict[T, list[T]] = field(default_factory=dict)


def members(flush: Flush[T]) -> list[T]:
    """List a batch's requests, each after those that it has replaced."""
    if not flush.replaced:
        return flush.items
    return [each for item in flush.items for each in (*flush.replaced.get(item, ()), item)]


def part_of(flush: Flush[T], items: list[T]) -> Flush[T]:
    """Keep some of a batch's items, each with those that it has replaced."""
    replaced = {item: flush.replaced[item] for item in items if item in flush.replaced}
    return replace(flush, items=items, replaced=replaced)


def only(flush: Flush[T], wanted: Callable[[T], bool]) -> Flush[T]:
    """Keep some of a batch. Where the newest with a value goes, the next newest takes its place."""
    if not flush.replaced:
        return replace(flush, items=list(filter(wanted, flush.items)))
    alike = ([*filter(wanted, (*flush.replaced.get(item, ()), item))] for item in flush.items)
    kept = {each[-1]: each[:-1] for each in alike if each}
    return replace(
        flush, items=list(kept), replaced={item: old for item, old in kept.items() if old}
    )


def swapped(flush: Flush[T], new: dict[T, T]) -> Flush[T]:
    """Return the same batch, with other objects for its requests."""
    replaced = {new[item]: [new[each] for each in old] for item, old in flush.replaced.items()}
    return replace(flush, items=[new[item] for item in flush.items], replaced=replaced)
