"""How many messages the worker may hold.

Ordinary tasks live within Celery's prefetch. Each batch task has a budget of its own beside
that, and a request that waits for its ETA or for a confirm counts against neither.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from .partitions import Partition
from .registry import Registry, State


class Share(NamedTuple):
    """One batch task's budget."""

    #: How many requests it may hold now.
    limit: int
    #: How many of them it should have on their way at once, and the most that ``limit`` becomes.
    window: int
    most: int
    #: It has a full batch that waits for a slot.
    backlog: bool = False


class Need(NamedTuple):
    """What the batch tasks of one queue need of it."""

    window: int
    most: int
    room: int
    used: int
    exempt: int
    backlog: bool


class PrefetchBudget:
    """It keeps each task's figures, so that an answer costs little however many tasks there are."""

    def __init__(self, registry: Registry, automatic: bool, refresh: Callable[[], None]) -> None:
        """``refresh`` calls ``update`` for the tasks that have changed."""
        self._registry = registry
        self._refresh = refresh
        #: When false, batch requests share Celery's prefetch.
        self.automatic = automatic
        self.tasks: dict[str, Share] = {}
        #: The batch tasks that each queue has delivered on this connection.
        self.queues: defaultdict[str, set[str]] = defaultdict(set)
        self._needs: dict[str, Need] = {}
        self._rooms: dict[str, int] = {}
        self._beyond: dict[str, int] = {}

    def update(self, task: str, share: Share) -> None:
        counts = self._registry.counts[task]
        claims = self._registry.claims[task]
        used = counts[State.READY] + counts[State.DISPATCHED] + counts[State.RUNNING]
        exempt = counts[State.SCHEDULED] + counts[State.HELD] + counts[State.PUBLISHING]
        self.tasks[task] = share
        self._rooms[task] = room = share.limit - used
        self._needs[task] = Need(share.window, share.most, room, used, exempt, share.backlog)
        self._beyond[task] = (
            max(claims + min(room, 0), 0) if self.automatic else min(exempt, claims)
        )

    def room(self, queue: str) -> int:
        """How many more messages a queue may deliver, whichever of its tasks they are for."""
        self._refresh()
        return min(map(self._rooms.__getitem__, self.queues[queue]))

    def need(self, queue: str) -> Need:
        """The next messages are likeliest for the task that holds most, so the window is its."""
        self._refresh()
        needs = map(self._needs.__getitem__, self.queues[queue])
        windows, mosts, rooms, used, exempt, backlogs = zip(*needs, strict=True)
        window = max(zip(used, windows, strict=True))[1]
        return Need(window, max(mosts), min(rooms), sum(used), sum(exempt), any(backlogs))

    def unacked(self) -> int:
        return sum(self._registry.claims.values())

    def beyond_prefetch(self) -> int:
        """Count the unacked messages that do not count against Celery's prefetch."""
        self._refresh()
        return sum(self._beyond.values())

    def within_prefetch(self) -> int:
        """Count the unacked messages of ours that do."""
        return self.unacked() - self.beyond_prefetch()


class WindowState(Enum):
    OPEN = "open"  # it lets the queue's tasks have their budget
    USED_UP = "used up"  # or paused, but there is work for now
    STARVED = "starved"  # the same, and the tasks have room for more
    TOO_LARGE = "too large"  # it has let a task pass its budget, and would go on


@dataclass(eq=False)
class Window:
    """The prefetch of one AMQP subscription, which RabbitMQ fixes when it is made.

    What an earlier subscription holds does not count against it. That is how any number of
    requests can wait for their ETA, or for their key to fill, without a larger window.
    """

    #: The most that is added for ETAs, so that a flood of them needs fewer subscriptions.
    MOST_FOR_ETAS = 1000
    #: The largest prefetch that AMQP can express.
    MOST = 0xFFFF

    budget: int
    #: What it has beyond the budget: Celery's own prefetch, and room for ETAs.
    slack: int
    #: The messages with an ETA that it has delivered through kombu, for whichever task.
    etas: int = 0
    #: The batch requests that it has delivered, and that are not settled.
    unacked: int = 0
    #: It has been cancelled, and there is no room yet for the next.
    paused: bool = False
    #: A quorum queue had taken back its latest message, so more of those may be waiting.
    is_behind: bool = False
    #: What ``unacked`` was when its queue was last found empty.
    when_empty: int | None = None

    def __post_init__(self) -> None:
        self.budget = min(self.budget, self.MOST - self.slack)

    @classmethod
    def after(cls, old: "Window | None", need: Need, prefetch: int) -> "Window":
        for_etas = min(max(need.exempt, old.etas if old else 0), cls.MOST_FOR_ETAS)
        return cls(need.window, prefetch + for_etas)

    @property
    def size(self) -> int:
        return self.budget + self.slack

    def state(self, need: Need, reserved: int) -> WindowState:
        if not self.paused and need.room < 0 and need.window < 0.75 * self.budget:
            return WindowState.TOO_LARGE
        has_etas = max(self.etas, self.unacked - need.used) >= self.slack
        if not (self.paused or has_etas or self.unacked >= self.size):
            return WindowState.OPEN
        # A new window is filled at once, so wait until the last one's work is used up.
        wanted = need.room > 0 and reserved < need.window and (has_etas or not need.backlog)
        return WindowState.STARVED if wanted else WindowState.USED_UP

    def next_for(self, partition: Partition, need: Need, partitions: int) -> "Window | None":
        """Return the window that is to follow one of a partition's, if that is due.

        A quorum queue takes back a message that is on its way at a cancel, and a later one could
        overtake it. So a partition's window is replaced only when it is used up.

        A new owner takes all that the last one returned, for only then can it tell their order.
        """
        budget = -(-need.most // partitions)
        if self.is_behind and self.unacked >= self.size:
            budget = max(budget, min(2 * self.size, self.MOST_FOR_ETAS))
            return Window(budget, self.slack, is_behind=True)
        is_clogged = partition.waiting and partition.flowing < budget
        if self.unacked < self.size or not (is_clogged or (need.room > 0 and not need.backlog)):
            return None
        return Window(max(budget, min(partition.waiting, self.MOST_FOR_ETAS)), self.slack)

    def note_ready(self, count: int) -> None:
        """Learn how many messages its queue has. When it runs empty, the last are on their way."""
        if count == 0 and self.when_empty == self.unacked:
            self.is_behind = False
        self.when_empty = None if count else self.unacked
