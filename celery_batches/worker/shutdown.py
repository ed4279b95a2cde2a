"""Hand work back when the worker shuts down.

This runs when the consumer's loop has ended and before Celery closes the pool. The event loop
is kept turning meanwhile, so heartbeats, time limits, acks and remote control go on.
"""

from __future__ import annotations

import logging
import math
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from celery import signals
from celery.exceptions import WorkerShutdown, WorkerTerminate
from celery.worker import state

from .. import compat
from ..brokers import PATIENCE
from ..core.inflight import IN_POOL, Delivery, State
from ..signals import task_rescheduled
from . import group_signals
from .cold import ColdSignals
from .jobs import Job, Jobs
from .link import Link
from .messages import Messages
from .settlement import Settlement, describe
from .shared import Shared
from .slots import Slots
from .watchdog import Watchdog

logger = logging.getLogger(__name__)

#: How long a broker that does not answer is tried, once nothing else is left to wait for.
_LAST_TRIES = 3


@dataclass
class Shutdown:
    shared: Shared
    settlement: Settlement
    messages: Messages
    jobs: Jobs
    slots: Slots
    link: Link

    def __post_init__(self) -> None:
        self.finished = threading.Event()
        self._enabled = self.shared.hands_back
        self._signals = ColdSignals(self.shared, self.finished.is_set, self._on_stop)
        self.watchdog = Watchdog(self.shared, self._waits_for_work, self._has_work_to_ack)
        signals.worker_shutting_down.connect(self._on_stop)
        self._cold_at = math.inf

    def run(self, cold: bool = False) -> None:
        shared = self.shared
        if shared.stopping:
            return
        shared.stopping = True
        try:
            self._on_stop()
            if self._enabled and shared.tasks and shared.broker:
                self._drain(cold)
        finally:
            signals.worker_shutting_down.disconnect(self._on_stop)
            group_signals.enter(group_signals.Phase.DRAINED)
            self.finished.set()
        self._signals.pass_on()

    def finish(self) -> None:
        """Settle what the pool finished last, and return the rest as kombu would."""
        shared = self.shared
        shared.loop.adopt()
        shared.loop.run_posted()
        for job in self.jobs:
            self.jobs.end(job)
        left = shared.registry.snapshot()
        self.settlement.hand_back([delivery for delivery in left if delivery.returnable])
        if not self._has_timed_out():
            self.settlement.send_last()
        self.settlement.give_up()
        try:
            if shared.broker and not self._has_timed_out():
                shared.broker.return_strays()
        except Exception as exc:
            logger.error("Other messages stay held until their visibility timeout: %r", exc)
        self.link.close()  # leases stop last

    def postpone_cold_signals(self) -> None:
        if self._enabled:
            self._signals.postpone()

    def _on_stop(self, **_: Any) -> None:
        """Learn of the shutdown at once, perhaps in a signal handler."""
        if self._enabled and self.shared.tasks:
            group_signals.enter(group_signals.Phase.DRAINING)
            self.watchdog.start()

    def _waits_for_work(self) -> bool:
        """Say whether there are no turns because of a task, not because of the broker."""
        blocks = self.slots.inline or self.finished.is_set()
        return blocks and bool(len(self.jobs) or state.active_requests)

    def _has_work_to_ack(self) -> bool:
        options = self.shared.options
        ended_at_once = {
            n for n, o in options.items() if o.reschedule_on_shutdown and not o.shutdown_grace
        }
        running = [*self.jobs, *list(state.active_requests)]
        return any(each.task.name not in ended_at_once for each in running)

    def _has_timed_out(self) -> bool:
        return time.monotonic() < self.settlement.timed_out + PATIENCE

    def _drain(self, cold: bool) -> None:
        shared, began = self.shared, time.monotonic()
        self.postpone_cold_signals()  # the first Ctrl-C installs a new one
        self.slots.clear()
        hub = shared.consumer.hub
        # An error resets the hub, and may have closed the channel.
        if self.watchdog.has_cut or (hub and compat.was_reset(hub)):
            self.link.disconnect(flushed=False)
        # First, or this worker would take back what it returns.
        try:
            if broker := shared.live_broker:
                broker.stop_fetching()
        except WorkerShutdown:
            pass
        except Exception as exc:
            logger.warning("Lost the broker while shutting down: %r", exc)
            self.link.disconnect(flushed=False)

        give_up_at = math.inf
        for terminate in self._spin():
            now = time.monotonic()
            if cold or terminate or compat.terminating():
                self._cold_at = min(self._cold_at, now + self._signals.grace)
            # What has finished is acked, and so is not among what is returned.
            shared.loop.run_posted()
            returned = [d for d in shared.registry.snapshot() if d.state not in IN_POOL]
            for job in self.jobs:
                returned += self._end_if_due(job, began, now)
            # The run has ended and the hooks have released its locks before another can begin.
            self._announce(returned)
            self.settlement.hand_back(returned)
            self.settlement.send()

            soft_wait = now < self._cold_at < math.inf and state.active_requests
            working = (len(self.jobs) or soft_wait) and now < self._cold_at
            # An open poll takes what was just handed back, so even a cold shutdown waits for it.
            polling = shared.live_broker and shared.live_broker.fetching
            if not working and (self._signals.repeated or not polling):
                give_up_at = min(give_up_at, now + _LAST_TRIES)
                if not self.settlement.owing or self._has_timed_out() or now >= give_up_at:
                    return

    def _end_if_due(self, job: Job, began: float, now: float) -> list[Delivery]:
        """End a job whose time is up, and return its deliveries if they may run again."""
        shared, options = self.shared, self.shared.options[job.task.name]
        if shared.may_interrupt(job.task):
            due = now >= min(began + options.shutdown_grace, self._cold_at)
            if not due:
                return []
            ended = self.jobs.abort(job)
            if job.task.acks_late and job.task.name not in shared.lanes:
                # Its late ack means that it finished, though the pool has yet to say so.
                self.settlement.forget([d for d in ended if d.request.acknowledged])
            return [delivery for delivery in ended if delivery.state is not State.DONE]
        if now < self._cold_at:
            return []
        if job.task.name not in shared.lanes and not any(d.claimed for d in job.deliveries):
            self.jobs.end(job)  # Celery cancels it, and stores that
            self.settlement.forget(job.deliveries)
            return []
        ended = self.jobs.abort(job)
        if acked := [delivery for delivery in ended if not delivery.claimed]:
            logger.warning("The cold shutdown ended work that was acked: %s", describe(acked))
            self.settlement.forget(acked)
        return [delivery for delivery in ended if delivery.claimed]

    def _announce(self, deliveries: list[Delivery]) -> None:
        if not deliveries:
            return
        shared = self.shared
        logger.info("Handing back %d messages", len(deliveries))
        for request in self.messages.readable(deliveries):
            task = shared.tasks[request.task]
            try:
                if hasattr(task, "on_reschedule"):
                    task.on_reschedule(request)
            except Exception:
                logger.exception("on_reschedule raised for %s[%s]", task.name, request.id)
            task_rescheduled.send(sender=task, request=request)

    def _spin(self) -> Iterator[bool]:
        """Hear the pool and the broker between yields. Yields true when told to terminate."""
        shared, hub = self.shared, self.shared.consumer.hub
        turns, pool_only = None, False
        while True:
            terminate = False
            try:
                if hub is None:
                    time.sleep(0.02)
                    shared.loop.run_turn()
                else:
                    if not (shared.connected or pool_only):
                        turns, pool_only = None, True
                        self._listen_to_pool_only(hub)
                    turns = turns or hub.create_loop()
                    shared.loop.wake_at(time.monotonic() + 0.03)
                    next(turns)
            except (WorkerShutdown, WorkerTerminate, StopIteration) as exc:
                turns, terminate = None, isinstance(exc, WorkerTerminate)
            except Exception as exc:
                turns = None
                if shared.connected:
                    logger.warning("Lost the broker while shutting down: %r", exc)
                    self.link.disconnect(flushed=False)
            yield terminate

    def _listen_to_pool_only(self, hub: Any) -> None:
        compat.clear_hub(hub)
        self.shared.consumer.controller.register_with_event_loop(hub)
        self.shared.loop.join_hub(hub)
