"""Which worker owns which partition of a task.

A partition is a queue, and only the worker that has its *lock* consumes it. Order rests on those
locks alone. All the rest is about sharing them out evenly, with no leader and no messages between
workers: the broker counts the workers, each locks a *seat* with a number below that count, and the
seat says which partitions to want.

A partition's messages go back only all together, in their order, just before its lock is released.
So to hand back one of them is to *leave* the partition: nothing more of it begins, what runs comes
to its end, and whoever takes the lock next starts with the oldest message. That may be this worker.
"""

import functools
import heapq
import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from .clock import Clock
from .registry import IN_POOL, Delivery, Registry, State
from .settlement import Settlement

#: Seconds for which any new owner waits. So a key's wait that is no longer need not be shared.
BRIEF = 0.25
#: Seconds between two rounds, and the same while a partition is changing hands.
_ROUND = 0.5
_HURRY = 0.1
#: Seconds for which a round goes on taking locks. The rest are left to the next.
_LONGEST_ROUND = 0.25
#: Seconds that the last acks get to arrive. RabbitMQ loses those that a quorum queue has yet to
#: take when their channel closes.
_ACKS_ARRIVE = 0.25
#: Seconds for which a dead letter holds up a release. After that the next owner publishes it.
_LETTERS_WAIT = 5


def queue_name(task: str, partition: int) -> str:
    return f"{task}.{partition}"


@functools.lru_cache(maxsize=64)
def shares(partitions: int, workers: int) -> list[list[int]]:
    """List each seat's partitions.

    Seats are added one at a time, and each takes its share from those that have most. So shares
    differ by one at most, and one more worker moves nothing but its own share.
    """
    seats = [list(range(partitions))]
    fullest = [(-partitions, 0)]
    for seat in range(1, workers):
        taken = []
        for _ in range(partitions // (seat + 1)):
            count, other = fullest[0]
            taken.append(seats[other].pop())
            heapq.heapreplace(fullest, (count + 1, other))
        seats.append(taken)
        heapq.heappush(fullest, (-len(taken), seat))
    return seats


class Roll(NamedTuple):
    #: How many workers serve the task.
    workers: int
    #: The locks that this worker has lost.
    lost: Collection[str] = ()


class Locks(Protocol):
    """What a broker does for one task's partitions. Each one's lock has the name of its queue."""

    def prepare(self, count: int) -> int:
        """See that this many partitions exist, and return how many do."""

    def attend(self, is_serving: bool) -> Roll:
        """Be counted among the workers, or cease to be, and keep the locks that are held."""

    def lock(self, name: str) -> bool:
        """Try to take a lock. Whatever its last owner held is then back in the queue, in order."""

    def unlock(self, name: str) -> None:
        """Return all the messages that are held under a lock, in order, and release it."""

    def consume(self, partition: "Partition") -> None: ...

    def cancel(self, partition: "Partition") -> None:
        """Take no more messages, as far as that can be done without giving up the lock."""


@dataclass(eq=False)
class Partition:
    """One whose lock this worker has."""

    task: str
    number: int
    queue: str
    opens_at: float
    is_open: bool = False
    #: Since when it is being left, and since when nothing of it has been running or owed.
    left_at: float = math.inf
    idle_since: float = math.inf
    #: How many of its requests wait for their key or their ETA, and how many do not. These are
    #: counted only while some wait, and only once in a round.
    waiting: int = 0
    flowing: int = 0


class Ownership:
    """This worker's part in one task's partitions."""

    def __init__(self, task: str, clock: Clock, registry: Registry, settlement: Settlement) -> None:
        self.task = task
        self._clock = clock
        self._registry = registry
        self._settlement = settlement
        #: How many partitions the task has, and how many there are. The rest remain from a time
        #: when it had more, and may still have messages.
        self.count = 0
        self.existing = 0
        #: Seconds for which a new owner waits, so that the last one's rate limit holds.
        self.delay = 0.0
        self.workers = 0
        self.seat: int | None = None
        #: The seats that are still to be unlocked, if that has failed.
        self._left_seats: list[int] = []
        self.owned: dict[str, Partition] = {}
        self._next_round = -math.inf

    def served(self) -> set[int]:
        """Return the numbers of the partitions that are open, and are not being left."""
        staying = self.owned.keys() - self._settlement.leaving
        return {self.owned[queue].number for queue in staying if self.owned[queue].is_open}

    def next_round(self) -> float:
        """A partition that has just been left is seen to at once, or it would go on delivering."""
        leaving = (self.owned.get(queue) for queue in self._settlement.leaving)
        is_new = any(each and each.left_at == math.inf for each in leaving)
        return -math.inf if is_new else self._next_round

    def go_round(self, locks: Locks, is_serving: bool = True, keeps: bool = False) -> bool:
        """Release and take locks, and say whether any partition has been opened.

        A worker that no longer ``is_serving`` leaves all its partitions, unless it ``keeps`` them.
        """
        began = self._clock.now
        self._next_round = began + _ROUND
        self.workers, lost = locks.attend(is_serving)
        self._lose(lost, locks)
        self._find_seat(locks, is_serving)
        wanted = self._wanted() if is_serving else set(range(self.existing) if keeps else ())
        unwanted = [queue for queue, each in self.owned.items() if each.number not in wanted]
        self._release(locks, [*unwanted, *self._settlement.leaving.intersection(self.owned)])
        for number in sorted(wanted) if is_serving else ():
            queue = queue_name(self.task, number)
            if self._clock.now > began + _LONGEST_ROUND:
                self._hurry()
            elif queue not in self.owned and locks.lock(queue):
                # The last owner has told nobody of its brief waits.
                opens_at = self._clock.now + max(self.delay, BRIEF)
                self.owned[queue] = Partition(self.task, number, queue, opens_at)
                self._settlement.partitions.add(queue)
        return is_serving and self._open(locks)

    def disconnect(self, keeps_locks: bool) -> None:
        """Learn that the connection is lost, and with it the order of what was on its way."""
        self._next_round = -math.inf
        self._settlement.leave(self.owned)
        if not keeps_locks:
            self.seat = None
            self._left_seats.clear()
            for queue in list(self.owned):
                self._strike_off(queue)

    def close(self, locks: Locks) -> None:
        """Release all at once. Nothing runs any more, and all that could be has been settled."""
        locks.attend(False)
        self._find_seat(locks, False)
        for queue in list(self.owned):
            locks.unlock(queue)
            self._strike_off(queue)

    def count_waiting(self, held_keys: Collection[object] | None) -> None:
        """Bring each partition's ``waiting`` up to date. With ``None``, no more may wait."""
        for partition in self.owned.values():
            partition.waiting = partition.flowing = 0
        scheduled = self._registry.counts[self.task][State.SCHEDULED]
        if held_keys is not None and (held_keys or scheduled):
            for delivery in self._deliveries(self.owned):
                partition = self.owned[delivery.queue or ""]
                if delivery.state is State.SCHEDULED or delivery.key in held_keys:
                    partition.waiting += 1
                else:
                    partition.flowing += 1

    def _seat_name(self, seat: int) -> str:
        return f"{self.task}.seat.{seat}"

    def _lose(self, lost: Collection[str], locks: Locks) -> None:
        if self.seat is not None and self._seat_name(self.seat) in lost:
            self._left_seats.append(self.seat)
            self.seat = None
        if queues := self.owned.keys() & lost:
            self._settlement.lose(self._deliveries(queues))
            self._settlement.leave(queues)

    def _find_seat(self, locks: Locks, is_serving: bool) -> None:
        """When a worker goes, the one in the last seat takes its seat."""
        self._unlock_seats(locks)
        old = self.seat
        if is_serving and old is not None and old < self.workers:
            return
        seats = reversed(range(self.workers if is_serving else 0))
        free = (seat for seat in seats if locks.lock(self._seat_name(seat)))
        self.seat = next(free, old if is_serving else None)
        if old is not None and old != self.seat:
            self._left_seats.append(old)
            self._unlock_seats(locks)

    def _unlock_seats(self, locks: Locks) -> None:
        while self._left_seats:
            locks.unlock(self._seat_name(self._left_seats[-1]))
            self._left_seats.pop()

    def _wanted(self) -> set[int]:
        if self.seat is None or self.seat >= self.workers:  # the count is changing
            return {partition.number for partition in self.owned.values()}
        count = self.count or self.existing
        own = shares(count, self.workers)[self.seat]
        return {number for first in own for number in range(first, self.existing, count)}

    def _release(self, locks: Locks, queues: list[str]) -> None:
        if not queues:
            return
        self._hurry()
        now = self._clock.now
        settlement = self._settlement
        leaving = {queue: self.owned[queue] for queue in queues}
        settlement.leave(leaving, again=True)  # a run that has ended may have left something
        for partition in leaving.values():
            if partition.left_at == math.inf:
                locks.cancel(partition)
                partition.left_at = now
        busy = {each.queue for owed in settlement.owed.values() for each in owed}
        for delivery in self._deliveries(leaving):
            if (
                delivery.state in IN_POOL
                or now < leaving[delivery.queue or ""].left_at + _LETTERS_WAIT
            ):
                busy.add(delivery.queue)
            elif delivery.state is State.PUBLISHING:
                settlement.forget([delivery])
                busy.add(delivery.queue)
        for queue, partition in leaving.items():
            partition.idle_since = math.inf if queue in busy else min(partition.idle_since, now)
            if now >= partition.idle_since + _ACKS_ARRIVE:
                locks.unlock(queue)
                self._strike_off(queue)

    def _open(self, locks: Locks) -> bool:
        began = self._clock.now
        has_opened = False
        for queue, partition in self.owned.items():
            if partition.is_open or queue in self._settlement.leaving:
                continue
            self._hurry()
            if partition.opens_at <= self._clock.now <= began + _LONGEST_ROUND:
                partition.is_open = has_opened = True
                locks.consume(partition)
        return has_opened

    def _hurry(self) -> None:
        self._next_round = self._clock.now + _HURRY

    def _deliveries(self, queues: Collection[str]) -> list[Delivery]:
        return [each for each in self._registry.snapshot() if each.queue in queues]

    def _strike_off(self, queue: str) -> None:
        del self.owned[queue]
        self._settlement.partitions.discard(queue)
        self._settlement.leaving.discard(queue)
