"""Our jobs in the pool. Each ends exactly once, whether or not the pool says so."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from .. import compat
from ..core.inflight import IN_POOL, Delivery, Event, Registry
from .settlement import Settlement

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class Job:
    task: Any
    id: str
    deliveries: list[Delivery]
    #: Makes the run drop the outcomes of the deliveries at these positions.
    withdraw: Callable[[list[int]], None]
    #: Called when the job has ended without a word from the pool.
    on_abort: Callable[[], None]
    #: What the pool returned for it.
    handle: Any = None
    pid: int | None = None

    @property
    def live(self) -> list[Delivery]:
        return [delivery for delivery in self.deliveries if delivery.state in IN_POOL]


class Jobs:
    def __init__(self, pool: Any, registry: Registry, settlement: Settlement) -> None:
        self._pool, self._registry, self._settlement = pool, registry, settlement
        self._jobs: dict[Job, None] = {}
        self._next_look = 0.0

    def __len__(self) -> int:
        return len(self._jobs)

    def __iter__(self) -> Iterator[Job]:
        return iter(list(self._jobs))

    def __contains__(self, job: Job) -> bool:
        return job in self._jobs

    def add(self, job: Job) -> None:
        self._jobs[job] = None
        self._registry.move(job.deliveries, Event.DISPATCH)

    def start(self, job: Job, pid: int) -> list[Delivery]:
        """Note that the pool has accepted a job, and return the deliveries that now run."""
        if job not in self._jobs or job.pid is not None:
            return []
        job.pid, now = pid, time.monotonic()
        started = self._registry.move(job.deliveries, Event.START)
        for delivery in started:
            delivery.started = now
        return started

    def end(self, job: Job) -> bool:
        """Take a job's deliveries out of the pool's hands, unless that has been done."""
        if job not in self._jobs:
            return False
        del self._jobs[job]
        self._registry.move(job.deliveries, Event.END)
        return True

    def abort(self, job: Job) -> list[Delivery]:
        """End a job early, and return the deliveries that are left for the caller to settle."""
        live = job.live
        if self.end(job):
            self.withdraw(job, job.deliveries)
            try:
                compat.kill_job(self._pool, job.handle, job.pid)
            except Exception:
                logger.exception("Could not end %s[%s]", job.task.name, job.id)
            job.on_abort()
        return live

    def recall(self, job: Job) -> None:
        """End a job that is not to blame for it, and return what has not been acked."""
        live = self.abort(job)
        self._settlement.hand_back([delivery for delivery in live if delivery.returnable])
        self._settlement.forget(live)

    def withdraw(self, job: Job, deliveries: list[Delivery]) -> None:
        chosen = set(deliveries)
        try:
            job.withdraw([n for n, delivery in enumerate(job.deliveries) if delivery in chosen])
        except OSError as exc:
            logger.warning("%s[%s] may still store an outcome: %r", job.task.name, job.id, exc)

    def look_for_dead_processes(self, now: float) -> None:
        """The pool often misses a death as it happens, and looks again only every 5 seconds."""
        if self._jobs and now >= self._next_look and compat.is_tended_by_event_loop(self._pool):
            self._next_look = now + 0.2
            self._pool.maintain_pool()

    def dropped(self, after_flush: bool = False) -> list[Job]:
        """List the jobs from which the pool will never call back."""
        if after_flush:
            return [job for job in self if not compat.recover_after_flush(self._pool, job.handle)]
        return [job for job in self if compat.is_dropped(job.handle)]
