"""Hand work back when the worker shuts down.

This runs when the consumer's loop has ended and before Celery closes the pool. The event loop
is kept turning meanwhile, so heartbeats, time limits, acks and remote control go on.
"""

from __future__ import annotations

import contextlib
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from celery.exceptions import WorkerShutdown, WorkerTerminate
from celery.platforms import EX_FAILURE
from celery.utils.log import get_logger
from celery.worker import state

from .. import compat
from ..core.inflight import IN_POOL, Delivery, State
from ..signals import task_rescheduled
from . import messages
from .jobs import Job
from .settlement import describe

if TYPE_CHECKING:
    from .runtime import Runtime

logger = get_logger(__name__)

#: How long a broker that does not answer is tried, once nothing else is left to wait for.
_LAST_TRIES = 3


class Shutdown:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.enabled = os.environ.get("CELERY_BATCHES_RESCHEDULE", "1").strip() != "0"
        self.finished = threading.Event()
        #: Celery's handlers for the cold signals that have come.
        self._postponed: list[Callable[[], None]] = []
        self._cold_at = math.inf

    def run(self, cold: bool = False) -> None:
        runtime = self._runtime
        if runtime.stopping:
            return
        runtime.stopping = True
        try:
            if self.enabled and runtime.tasks and runtime.broker:
                self._drain(cold)
        finally:
            self.finished.set()
        if self._postponed:
            runtime.consumer.controller.wait_for_soft_shutdown = lambda: None  # that is done
            self._postponed[0]()

    def finish(self) -> None:
        """Settle what the pool finished last, and return the rest as kombu would."""
        runtime = self._runtime
        runtime.loop.adopt()
        runtime.loop.run_posted()
        for job in runtime.jobs:
            runtime.jobs.end(job)
        left = runtime.registry.snapshot()
        runtime.settlement.hand_back([delivery for delivery in left if delivery.returnable])
        runtime.send()
        runtime.settlement.give_up()
        try:
            if runtime.broker:
                runtime.broker.return_strays()
        except Exception as exc:
            logger.error("Other messages stay held until their visibility timeout: %r", exc)
        runtime.close()  # leases stop last

    def postpone_cold_signals(self) -> None:
        """From 5.5 a cold signal's handler stops the pool, wherever it has interrupted us."""
        if self.enabled:
            for name in ("SIGQUIT", "SIGTERM", "SIGINT"):
                handler = hasattr(signal, name) and signal.getsignal(getattr(signal, name))
                if compat.is_cold_handler(handler):
                    with contextlib.suppress(ValueError):  # not the main thread
                        signal.signal(getattr(signal, name), partial(self._on_cold_signal, handler))

    def _on_cold_signal(self, handler: Any, *args: Any) -> None:
        runtime = self._runtime
        if self.finished.is_set() or not (len(runtime.registry) or runtime.stopping):
            handler(*args)
            return
        self._postponed.append(partial(handler, *args))
        state.should_terminate = EX_FAILURE
        runtime.loop.wake()

    def _drain(self, cold: bool) -> None:
        runtime, began = self._runtime, time.monotonic()
        self.postpone_cold_signals()  # the first Ctrl-C installs a new one
        runtime.slots.clear()
        hub = runtime.consumer.hub
        if hub and not hub.readers:  # an error has ended the loop, and may have closed the channel
            runtime.disconnect(flushed=False)
        # First, or this worker would take back what it returns.
        try:
            if runtime.connected and runtime.broker:
                runtime.broker.stop_fetching()
        except WorkerShutdown:
            pass
        except Exception as exc:
            logger.warning("Lost the broker while shutting down: %r", exc)
            runtime.disconnect(flushed=False)

        give_up_at = math.inf
        for terminate in self._spin():
            now = time.monotonic()
            if cold or terminate or compat.terminating():
                self._turn_cold(now)
            # What has finished is acked, and so is not among what is returned.
            runtime.loop.run_posted()
            returned = [d for d in runtime.registry.snapshot() if d.state not in IN_POOL]
            for job in runtime.jobs:
                returned += self._end_if_due(job, began, now)
            # The run has ended and the hooks have released its locks before another can begin.
            self._announce(returned)
            runtime.settlement.hand_back(returned)
            runtime.send()

            soft_wait = now < self._cold_at < math.inf and state.active_requests
            polling = runtime.connected and runtime.broker and runtime.broker.fetching
            if not (len(runtime.jobs) or soft_wait or polling) or now >= self._cold_at:
                give_up_at = min(give_up_at, now + _LAST_TRIES)
                if not runtime.settlement.owing or time.monotonic() >= give_up_at:
                    return

    def _turn_cold(self, now: float) -> None:
        consumer = self._runtime.consumer
        soft = len(self._postponed) == 1 and compat.HAS_SOFT_SHUTDOWN
        wait = consumer.app.conf.worker_soft_shutdown_timeout if soft else 0
        self._cold_at = min(self._cold_at, now + wait)

    def _end_if_due(self, job: Job, began: float, now: float) -> list[Delivery]:
        """End a job whose time is up, and return its deliveries if they may run again."""
        runtime, options = self._runtime, self._runtime.options[job.task.name]
        if options.reschedule_on_shutdown:
            due = now >= min(began + options.shutdown_grace, self._cold_at)
            if not due:
                return []
            ended = runtime.jobs.abort(job)
            if job.task.acks_late and job.task.name not in runtime.lanes:
                # Its late ack means that it finished, though the pool has yet to say so.
                runtime.settlement.forget([d for d in ended if d.request.acknowledged])
            return [delivery for delivery in ended if delivery.state is not State.DONE]
        if now < self._cold_at:
            return []
        if job.task.name not in runtime.lanes and not any(d.claimed for d in job.deliveries):
            runtime.jobs.end(job)  # Celery cancels it, and stores that
            runtime.settlement.forget(job.deliveries)
            return []
        ended = runtime.jobs.abort(job)
        if acked := [delivery for delivery in ended if not delivery.claimed]:
            logger.warning("The cold shutdown ended work that was acked: %s", describe(acked))
            runtime.settlement.forget(acked)
        return [delivery for delivery in ended if delivery.claimed]

    def _announce(self, deliveries: list[Delivery]) -> None:
        if not deliveries:
            return
        runtime = self._runtime
        logger.info("Handing back %d messages", len(deliveries))
        for request in messages.readable(runtime, deliveries):
            task = runtime.tasks[request.task]
            try:
                if hasattr(task, "on_reschedule"):
                    task.on_reschedule(request)
            except Exception:
                logger.exception("on_reschedule raised for %s[%s]", task.name, request.id)
            task_rescheduled.send(sender=task, request=request)

    def _spin(self) -> Iterator[bool]:
        """Hear the pool and the broker between yields. Yields true when told to terminate."""
        runtime, hub = self._runtime, self._runtime.consumer.hub
        turns, pool_only = None, False
        while True:
            terminate = False
            try:
                if hub is None:
                    time.sleep(0.02)
                    runtime.loop.run_turn()
                else:
                    if not (runtime.connected or pool_only):
                        turns, pool_only = None, True
                        self._listen_to_pool_only(hub)
                    turns = turns or hub.create_loop()
                    runtime.loop.wake_at(time.monotonic() + 0.03)
                    next(turns)
            except (WorkerShutdown, WorkerTerminate, StopIteration) as exc:
                turns, terminate = None, isinstance(exc, WorkerTerminate)
            except Exception as exc:
                turns = None
                if runtime.connected:
                    logger.warning("Lost the broker while shutting down: %r", exc)
                    runtime.disconnect(flushed=False)
            yield terminate

    def _listen_to_pool_only(self, hub: Any) -> None:
        with contextlib.suppress(Exception):  # it runs the acks that Celery had queued
            compat.reset_hub(hub)
        hub.on_tick.clear()
        self._runtime.consumer.controller.register_with_event_loop(hub)
        self._runtime.loop.join_hub(hub)
