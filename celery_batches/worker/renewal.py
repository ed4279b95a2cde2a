"""The threads that renew leases and return dead workers' messages.

They are native threads, each with a connection of its own: Celery's timers stop while the solo
pool runs and while the pool drains, and a patched thread stops under a CPU-bound green task. They
only read the registry, and tell the consumer's thread what they find. There is one, and more only
while it alone would fall behind.
"""

import logging
import random
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence

from ..brokers import PATIENCE, LeaseClient
from ..compat.pool import native
from ..core.chunks import chunks
from ..core.registry import Delivery, Registry, State
from ..options import Options
from .loop import Loop

logger = logging.getLogger(__name__)

_PAUSE = 0.2
_MOST_HELPERS = 7

OnLost = Callable[[list[Delivery]], None]


class Renewer:
    def __init__(self, registry: Registry, loop: Loop, options: Mapping[str, Options]) -> None:
        #: Says whether the consumer has stopped working, so that nothing it holds would end.
        self.is_stuck: Callable[[], bool] = lambda: False
        self._has_swept = False
        self._registry, self._loop, self._options = registry, loop, options
        self._open: Callable[[], LeaseClient] | None = None
        #: The shortest lease of any task.
        self.shortest: float | None = None
        #: The deliveries to renew, a call's worth at a time.
        self._due: deque[Sequence[Delivery]] = deque()
        #: A token for each call under way that could hide a message which is handed back.
        self._calls: set[object] = set()
        self._helpers: list[None] = []
        self._stopped = self._failed = False
        self._next_round = self._next_sweep = 0.0

    def start(self, open_leases: Callable[[], LeaseClient], on_lost: OnLost) -> None:
        """Start, or after a reconnect use this broker the next time a connection is needed."""
        running, self._open, self._on_lost = self._open is not None, open_leases, on_lost
        if not running:
            native("_thread", "start_new_thread")(self._run, (self._lead,))

    def stop(self) -> None:
        self._stopped = True

    def await_renewal(self) -> None:
        calls, deadline = set(self._calls), time.monotonic() + PATIENCE
        while calls & self._calls and time.monotonic() < deadline:
            native("time", "sleep")(0.005)

    def _run(self, step: Callable[[LeaseClient], object], idle_for: float = float("inf")) -> None:
        sleep = native("time", "sleep")
        leases, failing, worked = None, False, time.monotonic()
        while not self._stopped and self._open and time.monotonic() < worked + idle_for:
            try:
                leases = leases or self._open()
                if step(leases):
                    worked = time.monotonic()
                failing = False
            except Exception as exc:
                if not failing and self.shortest:
                    self._loop.post(logger.warning, "Could not renew leases, retrying: %r", exc)
                if leases and not leases.outlasts_errors:
                    leases.close()
                    leases = None
                failing = True
            if failing or not self._due:
                sleep(min(_PAUSE, (self.shortest or 2) / 10))
        if leases:
            leases.close()

    def _lead(self, leases: LeaseClient) -> None:
        if self.shortest and not self.is_stuck():
            period = leases.period(self.shortest)
            self._plan(leases, period)
            began = time.monotonic()
            self._renew(leases)
            needed = len(self._due) * (time.monotonic() - began) / (0.2 * period)
            while len(self._helpers) < min(needed - 1, _MOST_HELPERS):
                self._helpers.append(None)
                native("_thread", "start_new_thread")(self._help, (period,))
        self._sweep(leases)  # between calls, so that a long round does not look like an outage

    def _help(self, period: float) -> None:
        self._run(self._renew, idle_for=period)
        self._helpers.pop()

    def _plan(self, leases: LeaseClient, period: float) -> None:
        now = time.monotonic()
        whole_round = now >= self._next_round
        if self._due or not (whole_round or self._failed or leases.renews_on_arrival):
            return
        self._failed = False
        due = [d for d in self._registry.snapshot() if d.lease and (whole_round or not d.renewed)]
        for delivery in due:
            delivery.renewed = True
        self._due.extend(chunks(due, leases.per_call))
        if whole_round:
            # The jitter keeps workers that started together from renewing together.
            self._next_round = now + period * random.uniform(0.2, 0.3)

    def _renew(self, leases: LeaseClient) -> bool:
        try:
            chunk = self._due.popleft()
        except IndexError:
            return False
        call, now = object(), time.monotonic()
        if leases.renews_on_arrival:
            self._calls.add(call)  # before it is checked that they are still claimed
        try:
            held = [d for d in chunk if d.claimed and d.lease and not self._past_cap(d, now)]
            if lost := leases.renew(held):
                self._loop.post(self._on_lost, lost)
        except Exception:
            for delivery in chunk:
                delivery.renewed = False
            self._failed = True
            raise
        finally:
            self._calls.discard(call)
        return True

    def _past_cap(self, delivery: Delivery, now: float) -> bool:
        cap, running = self._options[delivery.task].lease_max, delivery.state is State.RUNNING
        if not (cap and running and delivery.started and now >= delivery.started + cap):
            return False
        delivery.lease = None
        text = "%s[%s] has run for longer than lease_max (%gs), and will go to another worker"
        self._loop.post(logger.warning, text, delivery.task, delivery.id, cap)
        return True

    def _sweep(self, leases: LeaseClient) -> None:
        if time.monotonic() >= self._next_sweep:
            self._next_sweep = time.monotonic() + 0.35
            count = leases.sweep(self._registry.snapshot, first=not self._has_swept)
            self._has_swept = True
            if count:
                self._loop.post(logger.warning, "Returned %d messages whose lease ran out", count)
