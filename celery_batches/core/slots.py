"""The queue for pool slots, which batch and ordinary tasks share first come, first served.

What waits here is a claim, not a batch. The batch is formed when the claim is granted, so until
then its requests can still be merged, revoked or handed back.
"""

from collections import deque
from enum import Enum
from typing import Generic, TypeVar

T = TypeVar("T")


class PoolKind(Enum):
    PREFORK = "prefork"  # or any other whose jobs run in another process
    THREADS = "threads"
    GREEN = "green"
    SOLO = "solo"


class Occupancy(Enum):
    FREE = "free"  # a job would start at once
    FULL = "full"  # every slot is in use
    CONTENDED = "contended"  # claims are waiting


class Slots(Generic[T]):
    def __init__(self, kind: PoolKind) -> None:
        self.kind = kind
        self.claims: deque[T] = deque()
        #: A token for each job that has a slot. Any thread may add and discard.
        self.in_use: set[object] = set()

    def occupancy(self, size: int) -> Occupancy:
        if self.claims:
            return Occupancy.CONTENDED
        return Occupancy.FREE if len(self.in_use) < size else Occupancy.FULL

    def grant(self, size: int) -> T | None:
        """Remove and return the first claim, if there is a slot for it."""
        return self.claims.popleft() if self.claims and len(self.in_use) < size else None

    def must_claim(self, size: int, holding: bool) -> bool:
        """Say whether a task that is not ours has to wait here, not go straight to the pool."""
        if self.kind in (PoolKind.PREFORK, PoolKind.SOLO):  # Celery queues them, or runs them
            return False
        occupancy = self.occupancy(size)
        # A full green pool would block the consumer, and with it the acks of what we hold.
        blocks = holding and self.kind is PoolKind.GREEN and occupancy is Occupancy.FULL
        return blocks or occupancy is Occupancy.CONTENDED
