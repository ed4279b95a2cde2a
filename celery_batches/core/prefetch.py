"""How many messages the worker may hold.

Ordinary tasks live within Celery's prefetch. Each batch task has a budget of its own beside
that, and a request that waits for its ETA counts against neither.
"""

from collections import defaultdict
from dataclasses import dataclass
from enum import Enum

from .inflight import Registry, State


class PrefetchBudget:
    def __init__(self, registry: Registry, automatic: bool) -> None:
        self._registry = registry
        #: When false, batch requests share Celery's prefetch.
        self.automatic = automatic
        #: By batch task.
        self.limits: dict[str, int] = {}
        #: The batch tasks that each queue has delivered on this connection.
        self.queues: defaultdict[str, set[str]] = defaultdict(set)

    def used(self, task: str) -> int:
        counts = self._registry.counts[task]
        return counts[State.READY] + counts[State.DISPATCHED] + counts[State.RUNNING]

    def exempt(self, task: str) -> int:
        """Count the requests that wait for an ETA, or that an override of ``flush`` keeps."""
        counts = self._registry.counts[task]
        return counts[State.SCHEDULED] + counts[State.HELD]

    def limit(self, queue: str) -> int:
        return sum(self.limits[task] for task in self.queues[queue])

    def room(self, queue: str) -> int:
        """How many more messages a queue may deliver, whichever of its tasks they are for."""
        return min(self.limits[task] - self.used(task) for task in self.queues[queue])

    def beyond_prefetch(self) -> int:
        """Count the unacked messages that do not count against Celery's prefetch."""
        claims = self._registry.claims
        if not self.automatic:
            return sum(min(self.exempt(task), claims[task]) for task in self.limits)
        return sum(
            max(claims[task] - max(self.used(task) - limit, 0), 0)
            for task, limit in self.limits.items()
        )

    def within_prefetch(self) -> int:
        """Count the unacked messages of ours that do."""
        return sum(self._registry.claims.values()) - self.beyond_prefetch()


class WindowState(Enum):
    OPEN = "open"  # it lets the queue's tasks have their budget
    OUTDATED = "outdated"  # the budget has changed
    USED_UP = "used up"  # by messages that wait for an ETA, but there is work for now
    STARVED = "starved"  # the same, and the tasks have room for more


@dataclass
class Window:
    """The prefetch of one AMQP subscription, which RabbitMQ fixes when it is made.

    What an earlier subscription holds does not count against it. That is how any number of
    requests can wait for their ETA without using up a 16-bit count.
    """

    #: The most that is added for ETAs, so that a flood of them needs fewer subscriptions.
    MOST_FOR_ETAS = 1000

    budget: int
    #: What it has beyond the budget: Celery's own prefetch, and room for ETAs.
    slack: int
    exempt_before: int
    #: The messages with an ETA that it has delivered through kombu, for whichever task.
    etas: int = 0

    @classmethod
    def after(cls, old: "Window | None", budget: int, exempt: int, prefetch: int) -> "Window":
        for_etas = min(max(exempt, old.etas if old else 0), cls.MOST_FOR_ETAS)
        return cls(budget, prefetch + for_etas, exempt)

    @property
    def size(self) -> int:
        return self.budget + self.slack

    def state(self, budget: int, exempt: int, room: int, reserved: int) -> WindowState:
        if budget != self.budget:
            return WindowState.OUTDATED
        if max(self.etas, exempt - self.exempt_before) < self.slack:
            return WindowState.OPEN
        # A new window is filled at once, so wait until the last one's work is used up.
        return WindowState.STARVED if room > 0 and reserved < budget else WindowState.USED_UP
