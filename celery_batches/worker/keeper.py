"""The thread that renews leases and returns dead workers' messages.

It is a native thread with a connection of its own: Celery's timers stop while the solo pool
runs and while the pool drains, and a patched thread stops under a CPU-bound green task. It only
reads the registry, and tells the consumer's thread what it finds.
"""

from __future__ import annotations

import logging
import random
import time
from collections.abc import Callable
from typing import Any

from .. import compat
from ..brokers import PATIENCE, Leases
from ..core.chunks import chunks
from ..core.inflight import Delivery, Registry
from .loop import Loop

logger = logging.getLogger(__name__)

_PAUSE = 0.2

OnLost = Callable[[list[Delivery]], None]


class Keeper:
    def __init__(self, registry: Registry, loop: Loop) -> None:
        self._registry, self._loop = registry, loop
        self._open: Callable[[], Leases] | None = None
        #: The shortest lease of any task, and each task's ``lease_max``.
        self.shortest: float | None = None
        self.caps: dict[str, float | None] = {}
        # Held from checking that deliveries are still claimed until they are renewed.
        self._renewing: Any = compat.native("_thread", "allocate_lock")()
        self._stopped = False
        self._next_round = self._next_sweep = 0.0

    def start(self, open_leases: Callable[[], Leases], on_lost: OnLost) -> None:
        """Start, or after a reconnect use this broker the next time a connection is needed."""
        running, self._open = self._open is not None, open_leases
        if not running:
            compat.native("_thread", "start_new_thread")(self._run, (on_lost,))

    def stop(self) -> None:
        self._stopped = True

    def await_renewal(self) -> None:
        if self._renewing.acquire(timeout=PATIENCE):
            self._renewing.release()

    def _run(self, on_lost: OnLost) -> None:
        sleep = compat.native("time", "sleep")
        leases, failing = None, False
        while not self._stopped and self._open:
            try:
                leases = leases or self._open()
                self._renew(leases, on_lost)
                self._sweep(leases)
                failing = False
            except Exception as exc:
                if not failing and self.shortest:
                    self._loop.post(logger.warning, "Could not renew leases, retrying: %r", exc)
                if leases:
                    leases.close()
                leases, failing = None, True
            sleep(min(_PAUSE, (self.shortest or 2) / 10))
        if leases:
            leases.close()

    def _renew(self, leases: Leases, on_lost: OnLost) -> None:
        now, shortest = time.monotonic(), self.shortest
        whole_round = now >= self._next_round
        if not (shortest and (whole_round or leases.renews_on_arrival)):
            return
        due = [
            delivery
            for delivery in self._registry.snapshot()
            if delivery.lease and (whole_round or not delivery.renewed)
        ]
        for chunk in chunks(due, 50 if leases.renews_on_arrival else 1000):
            with self._renewing:
                renewed = [d for d in chunk if d.claimed and not self._past_cap(d, now)]
                if lost := leases.renew(renewed):
                    self._loop.post(on_lost, lost)
        if whole_round:
            # The jitter keeps workers that started together from renewing together.
            self._next_round = now + leases.period(shortest) * random.uniform(0.2, 0.3)

    def _past_cap(self, delivery: Delivery, now: float) -> bool:
        cap = self.caps.get(delivery.task)
        if cap is None or delivery.started is None or now < delivery.started + cap:
            return False
        delivery.lease = None
        text = "%s[%s] has run for longer than lease_max (%gs), and will go to another worker"
        self._loop.post(logger.warning, text, delivery.task, delivery.id, cap)
        return True

    def _sweep(self, leases: Leases) -> None:
        if time.monotonic() >= self._next_sweep:
            self._next_sweep = time.monotonic() + 0.35
            if count := leases.sweep():
                self._loop.post(logger.warning, "Returned %d messages whose lease ran out", count)
