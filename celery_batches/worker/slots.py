"""The queue for pool slots, which batch and ordinary tasks share first come, first served.

What waits here is a claim, not a batch. The batch is formed when the claim is granted, so until
then its requests can still be merged, revoked or handed back.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

from celery.concurrency import solo, thread

from .. import compat
from .local_pool import LocalPool
from .loop import Loop

#: Uses a slot, and says whether it did.
Start = Callable[[], bool]


class Slots:
    def __init__(self, consumer: Any, loop: Loop, own_jobs: Callable[[], int]) -> None:
        self._pool = pool = consumer.pool
        self._controller = consumer.controller
        self._loop = loop
        self._claims: deque[Start] = deque()
        # On prefork, ordinary tasks queue for this.
        self._semaphore = consumer.controller.semaphore if pool.uses_semaphore else None
        self.inline = isinstance(pool, solo.TaskPool)
        self.in_process = self.inline or pool.is_green or isinstance(pool, thread.TaskPool)
        self._busy = LocalPool(pool, self._on_free).busy if self.in_process else own_jobs

    @property
    def most(self) -> int:
        """The most slots that the pool may come to have."""
        return int(self._controller.max_concurrency or compat.pool_size(self._pool) or 1)

    @property
    def contended(self) -> bool:
        return bool(self._claims)

    def claim(self, start: Start) -> None:
        if self._semaphore:
            self._semaphore.acquire(self._queue, start)
        else:
            self._queue(start)

    def must_queue(self, holding: bool) -> bool:
        """Say whether another's task must wait here rather than go straight to the pool."""
        if not self.in_process or self.inline:
            return False
        # A full green pool would block the consumer, and with it our timers and acks.
        return self.contended or (holding and self._pool.is_green and not self._has_room())

    def grant(self) -> bool:
        """Grant the first claim if there is a slot for it."""
        if not (self._claims and self._has_room()) or compat.stopping():
            return False
        used = False
        try:
            used = self._claims.popleft()()
        finally:
            if self._semaphore and not used:
                self._semaphore.release()
        return True

    def clear(self) -> None:
        """Drop every claim. Celery does the same with its own when the connection is lost."""
        self._claims.clear()
        if self._semaphore:
            compat.forget_waiting_tasks(self._semaphore)

    def _queue(self, start: Start) -> None:
        self._claims.append(start)
        self._loop.wake()

    def _has_room(self) -> bool:
        # Also on prefork: its semaphore is refilled by a reconnect and by each replaced process.
        return self._busy() < compat.pool_size(self._pool)

    def _on_free(self) -> None:
        if self._claims:
            self._loop.post(lambda: None)
