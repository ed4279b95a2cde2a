"""The threads that renew leases and return dead workers' messages.

They are native threads, each with a connection of its own: Celery's timers stop while the solo
pool runs and while the pool drains, and a patched thread stops under a CPU-bound green task. They
only read the registry, and tell the consumer's thread what they find. There is one, and more only
while it alone would fall behind.
"""

import logging
import math
import random
import time
from collections import deque
from collections.abc import Callable, Sequence

from ..brokers import LOST, PATIENCE, LeaseClient
from ..compat.pool import native
from ..core.chunks import chunks
from ..core.registry import Delivery, State
from .context import Context, Part

logger = logging.getLogger(__name__)

_PAUSE = 0.2
_MOST_HELPERS = 7

#: Is given the deliveries that could not be renewed. Some may have been acked meanwhile.
OnLost = Callable[[list[Delivery]], object]


class Renewer(Part):
    def __init__(self, context: Context, is_stuck: Callable[[], bool]) -> None:
        """``is_stuck`` says whether the consumer has stopped, and would end nothing it holds."""
        super().__init__(context)
        self._is_stuck = is_stuck
        self._has_swept = False
        #: When each claim ends. The deliveries learn that only at the consumer's next tick.
        self._ends: dict[Delivery, float] = {}
        #: Those that have been taken up in this round, and have not failed.
        self._renewed: set[Delivery] = set()
        self._open: Callable[[], LeaseClient] | None = None
        #: The shortest lease of any task.
        self.shortest: float | None = None
        #: The deliveries to renew, a call's worth at a time.
        self._due: deque[Sequence[Delivery]] = deque()
        #: A token for each call under way that could hide a message which is handed back.
        self._calls: set[object] = set()
        self._helpers: list[None] = []
        self._stopped = False
        self._failed = False
        self._next_round = 0.0
        self._next_sweep = 0.0

    def start(self, open_leases: Callable[[], LeaseClient], on_lost: OnLost) -> None:
        """Start, or after a reconnect use this broker the next time a connection is needed."""
        running = self._open is not None
        self._open = open_leases
        self._on_lost = on_lost
        if not running:
            native("_thread", "start_new_thread")(self._run, (self._lead,))

    def stop(self) -> None:
        self._stopped = True

    def await_renewal(self) -> None:
        calls = set(self._calls)
        deadline = time.monotonic() + PATIENCE
        while calls & self._calls and time.monotonic() < deadline:
            native("time", "sleep")(0.005)

    def _run(self, step: Callable[[LeaseClient], object], idle_for: float = math.inf) -> None:
        sleep = native("time", "sleep")
        leases = None
        failing = False
        worked = time.monotonic()
        while not self._stopped and self._open and time.monotonic() < worked + idle_for:
            try:
                leases = leases or self._open()
                if step(leases):
                    worked = time.monotonic()
                failing = False
            except Exception as exc:
                if not failing and self.shortest:
                    self.loop.post(logger.warning, "Could not renew leases, retrying: %r", exc)
                if leases and not leases.outlasts_errors:
                    leases.close()
                    leases = None
                failing = True
            if failing or not self._due:
                sleep(min(_PAUSE, (self.shortest or 2) / 10))
        if leases:
            leases.close()

    def _lead(self, leases: LeaseClient) -> None:
        if self.shortest and not self._is_stuck():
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
        held = [each for each in self.registry.snapshot() if each.lease and each.claimed]
        due = [delivery for delivery in held if whole_round or delivery not in self._renewed]
        self._renewed = set(held)
        self._due.extend(chunks(due, leases.per_call))
        if whole_round:
            # The jitter keeps workers that started together from renewing together.
            self._next_round = now + period * random.uniform(0.2, 0.3)

    def _renew(self, leases: LeaseClient) -> bool:
        try:
            chunk = self._due.popleft()
        except IndexError:
            return False
        call = object()
        if leases.renews_on_arrival:
            self._calls.add(call)  # before it is checked that they are still claimed
        now = time.monotonic()
        held = [delivery for delivery in chunk if self._is_to_keep(delivery, now)]
        ends = {}
        try:
            if leases.renews_on_arrival:  # SQS may honour a superseded handle, so none is used
                ends = {d: LOST for d in held if self._ends.get(d, d.lease_ends) <= now}
            ends |= leases.renew([delivery for delivery in held if delivery not in ends])
        finally:
            self._calls.discard(call)
            if leases.renews_on_arrival:
                self._ends.update(ends)
            if left := [delivery for delivery in held if delivery not in ends]:
                self._renewed.difference_update(left)
                self._failed = True
            if ends or len(held) < len(chunk):
                self.loop.post(self._apply, chunk, ends)
        return True

    def _is_to_keep(self, delivery: Delivery, now: float) -> bool:
        cap = self.tasks.options[delivery.task].lease_max
        started = delivery.state is State.RUNNING and delivery.started
        return bool(
            delivery.claimed and delivery.lease and not (cap and started and now >= started + cap)
        )

    def _apply(self, deliveries: Sequence[Delivery], ends: dict[Delivery, float]) -> None:
        """Take in, on the consumer's thread, what a call has found."""
        now = time.monotonic()
        for delivery in deliveries:
            if delivery in ends:
                delivery.lease_ends = (
                    ends[delivery] if ends[delivery] != LOST else delivery.lease_ends
                )
            elif delivery.claimed and delivery.lease and not self._is_to_keep(delivery, now):
                delivery.lease = None
                logger.warning(
                    "%s[%s] has run for longer than lease_max (%gs), and will go to another worker",
                    *(delivery.task, delivery.id, self.tasks.options[delivery.task].lease_max),
                )
        if lost := [delivery for delivery, end in ends.items() if end == LOST]:
            self._on_lost(lost)

    def _kept(self) -> list[Delivery]:
        now = time.monotonic()
        return [each for each in self.registry.snapshot() if self._is_to_keep(each, now)]

    def _sweep(self, leases: LeaseClient) -> None:
        if time.monotonic() >= self._next_sweep:
            self._next_sweep = time.monotonic() + 0.35
            self._let_go()
            count = leases.sweep(self._kept, first=not self._has_swept)
            self._has_swept = True
            if count:
                self.loop.post(logger.warning, "Returned %d messages whose lease ran out", count)

    def _let_go(self) -> None:
        """Forget what has been settled, for a delivery holds its message."""
        settled = [each for each in (*self._renewed, *self._ends) if not each.claimed]
        self._renewed.difference_update(settled)
        for delivery in settled:
            self._ends.pop(delivery, None)
