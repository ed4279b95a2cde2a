"""One consumer's parts, wired together, and the turn that drives them."""

from __future__ import annotations

import logging
import time
from collections import deque
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from .. import brokers, compat
from .autoscale import Demand
from .catalog import Catalog
from .control import Commands
from .dispatch import Dispatcher
from .endings import Endings
from .intake import Intake
from .jobs import Jobs
from .keeper import Keeper
from .leases import LeaseHolder
from .link import Link
from .loop import Loop
from .messages import Messages
from .settlement import Settlement
from .shared import TICK, Shared
from .shutdown import Shutdown
from .single_runs import SingleRuns
from .singles import Singles
from .slots import Slots

logger = logging.getLogger(__name__)


class Runtime:
    def __init__(self, consumer: Any) -> None:
        # Each part is given those that it calls, so it can know only the ones above it here.
        loop = Loop(self._turn)
        self.shared = shared = Shared(consumer, loop)
        keeper = Keeper(shared.registry, loop)
        self._settlement = settlement = Settlement(shared, keeper)
        self._messages = messages = Messages(shared, settlement)
        self._jobs = jobs = Jobs(consumer.pool, shared.registry, settlement)
        self._slots = slots = Slots(consumer, loop, jobs.__len__)
        self._leases = leases = LeaseHolder(shared, keeper, settlement, messages)
        self._catalog = catalog = Catalog(shared, slots, leases)
        self._endings = endings = Endings(shared, settlement, messages, jobs, slots)
        self._dispatcher = Dispatcher(shared, settlement, messages, jobs, slots, leases, endings)
        self._runs = runs = SingleRuns(shared, settlement, messages, jobs, slots, leases)
        self._singles = Singles(shared, settlement, messages, slots, runs)
        self._intakes: dict[str, Intake] = {}
        self._demand = Demand(consumer)
        self._prefetch_owed: deque[None] = deque()
        host = brokers.Host(
            consumer,
            shared.settings,
            shared.allowance,
            shared.leases,
            loop.wake,
            loop.wake_at,
            self._sealed_intakes,
        )
        self.link = Link(shared, settlement, messages, jobs, slots, leases, catalog, host)
        self.shutdown = Shutdown(shared, settlement, messages, jobs, slots, self.link)
        self.commands = Commands(shared, settlement, messages, jobs)

    def open_lane(
        self, task: Any, own_flush: bool
    ) -> tuple[Intake, Callable[[Collection[Any]], Any]]:
        """Return a batch task's message handler, and its way into the pool."""
        lane = self._catalog.enter_batch_task(task, own_flush)
        intake = Intake(self.shared, self._messages, self._catalog, self._endings, lane)
        self._intakes[task.name] = intake
        return intake, partial(self._dispatcher.submit_requests, lane)

    def track(self, task: Any, handler: Callable[..., Any]) -> Callable[..., Any]:
        """Return the message handler for a task with a mixin."""
        if task.name in self.shared.lanes:
            return handler
        self._catalog.enter(task)
        return self._singles.track(task.name, handler)

    def owe_prefetch(self) -> None:
        """Have the next turn restore a step of the prefetch. Safe from any thread."""
        self._prefetch_owed.append(None)
        self.shared.loop.wake()

    def _sealed_intakes(self) -> dict[bytes, Callable[[Any, str, str], bool]]:
        intakes = self._intakes.items()
        return {
            name.encode(): intake.take_sealed for name, intake in intakes if intake.takes_sealed()
        }

    def _turn(self) -> None:
        shared, settlement, jobs = self.shared, self._settlement, self._jobs
        jobs.look_for_dead_processes(time.monotonic())
        shared.loop.run_posted()
        for job in jobs.dropped():
            logger.warning("The pool has dropped %s[%s]", job.task.name, job.id)
            jobs.recall(job)
        broker = shared.live_broker
        if shared.stopping or broker is None:
            settlement.send()
            return

        self._runs.requeue_rested(time.monotonic())
        errors = shared.consumer.connection_errors
        settlement.send(errors)
        self._catalog.set_budgets()  # the pool may have grown
        if shared.lanes and not shared.allowance.automatic:
            self._prefetch_owed.append(None)
        while self._prefetch_owed:
            self._prefetch_owed.pop()
            compat.restore_prefetch(shared.consumer)
        broker.fetch()
        self._leases.outrun_consumer_timeout(broker, time.monotonic())
        self._dispatch()
        settlement.send(errors)

        now = time.monotonic()
        # Without an event loop a turn cuts a poll of the broker short, so there they are rationed.
        active = len(shared.registry) or settlement.owing or shared.allowance.queues
        if active or (shared.tasks and shared.consumer.hub):
            shared.loop.wake_at(now + TICK)
        for lane in shared.lanes.values():
            shared.loop.wake_at(lane.next_event(now))

    def _dispatch(self) -> None:
        lanes, slots = self.shared.lanes, self._slots
        while True:
            now = time.monotonic()
            self._dispatcher.claim_slots(now)
            if self._demand.wanted:
                running = sum(job.task.name in lanes for job in self._jobs)
                waiting = sum(lane.backlog(now) for lane in lanes.values())
                self._demand.set(min(running + waiting, slots.most))
            if not slots.grant():
                return
            if slots.inline:  # it has run, so hear the broker before the next
                self.shared.loop.wake()
                return
