"""How many messages the worker may hold.

Ordinary tasks live within Celery's prefetch. Each batch task has a budget of its own beside
that, and a request that waits for its ETA counts against neither.
"""

from __future__ import annotations

from collections import defaultdict

from .inflight import Registry, State


class Allowance:
    def __init__(self, registry: Registry, automatic: bool) -> None:
        self._registry = registry
        #: When false, batch requests share Celery's prefetch.
        self.automatic = automatic
        #: By batch task.
        self.budgets: dict[str, int] = {}
        #: The batch tasks that each queue has delivered on this connection.
        self.queues: defaultdict[str, set[str]] = defaultdict(set)

    def live(self, task: str) -> int:
        """Count the requests that use up a task's budget."""
        counts = self._registry.counts[task]
        return counts[State.READY] + counts[State.DISPATCHED] + counts[State.RUNNING]

    def parked(self, task: str) -> int:
        counts = self._registry.counts[task]
        return counts[State.SCHEDULED] + counts[State.HELD]

    def budget(self, queue: str) -> int:
        return sum(self.budgets[task] for task in self.queues[queue])

    def room(self, queue: str) -> int:
        """How many more messages a queue may deliver, whichever of its tasks they are for."""
        return min(self.budgets[task] - self.live(task) for task in self.queues[queue])

    def credit(self) -> int:
        """Count the unacked messages that do not count against Celery's prefetch."""
        claims = self._registry.claims
        if not self.automatic:
            return sum(min(self.parked(task), claims[task]) for task in self.budgets)
        return sum(
            max(claims[task] - max(self.live(task) - budget, 0), 0)
            for task, budget in self.budgets.items()
        )

    def charged(self) -> int:
        """Count the unacked messages of ours that do."""
        return sum(self._registry.claims.values()) - self.credit()
