"""Hand work back when the worker shuts down. ``core.drain`` decides what to end, and when.

This runs when the consumer's loop has ended and before Celery closes the pool. The event loop
is kept going meanwhile, so heartbeats, time limits, acks and remote control go on.
"""

import logging
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from celery import signals
from celery.exceptions import WorkerShutdown, WorkerTerminate
from celery.platforms import EX_FAILURE
from celery.worker import state

from ..brokers import PATIENCE
from ..compat import HAS_SOFT_SHUTDOWN, hooks
from ..compat.consumer import clear_hub, terminating, was_reset, wrap_cold_signals
from ..compat.pool import let_idle_processes_exit
from ..core.drain import Drain, JobAction, Phase
from ..core.registry import Delivery, State
from ..core.task_queue import TaskQueue
from ..run import stop_signals
from ..signals import task_rescheduled
from .context import Context, Part
from .partitions import Partitions
from .pool import Job, Pool
from .requests import Requests
from .settle import Settler, describe
from .watchdog import Watchdog

logger = logging.getLogger(__name__)

F = TypeVar("F")


def does_nothing(hook: F) -> F:
    """Mark a task's default hook, for which no request need be built."""
    hook.does_nothing = True  # type: ignore[attr-defined]
    return hook


class Shutdown(Part):
    def __init__(
        self,
        context: Context,
        pool: Pool,
        settler: Settler,
        requests: Requests,
        partitions: Partitions,
        disconnect: Callable[[bool], None],
    ) -> None:
        super().__init__(context)
        self._partitions = partitions
        self._pool = pool
        self._settler = settler
        self._requests = requests
        self._disconnect = partial(disconnect, False)
        self._enabled = self.settings.hands_back
        #: kombu's event loop, while we turn it, and whether the broker has been taken out of it.
        self._turns: Any = None
        self._hears_only_pool = False
        #: Celery's handlers for the cold signals that have come.
        self._postponed: list[Callable[[], None]] = []
        self._drained = False
        self.finished = threading.Event()
        self.watchdog = Watchdog(
            self.loop, self.connector, self._waits_for_work, self._has_work_to_ack
        )
        signals.worker_shutting_down.connect(self._on_stop)

    def run(self, cold: bool = False) -> None:
        if self.loop.stopping:
            return
        self.loop.stopping = True
        self.engine.flush_only([])
        try:
            self._on_stop()
            if self._enabled and self.connector.latest:
                self._drain(cold)
                self._drained = True
                let_idle_processes_exit(self.consumer.pool)
        finally:
            self.engine.flush_only([])
            signals.worker_shutting_down.disconnect(self._on_stop)
            stop_signals.enter(stop_signals.Phase.DRAINED)
            self.finished.set()
        if self._postponed:
            hooks.SOFT_SHUTDOWN.replace(self.consumer.controller, lambda: None)
            self._postponed[0]()

    def finish(self) -> None:
        """Settle what the pool finished last, and return the rest as kombu would."""
        settler = self._settler
        self.loop.adopt()
        self._wait_while(lambda: any(job.recording for job in self._pool.jobs))
        for job in self._pool.jobs:
            self._pool.end(job)
        held = self.registry.snapshot()
        settler.hand_back([delivery for delivery in held if delivery.returnable])
        if not settler.has_timed_out:
            settler.end_backoffs(letters=not self._drained)
            self._wait_while(lambda: bool(settler.calls))
        if lost := self.settlement.stop_publishing():
            logger.error(
                "The broker has taken no copy or dead letter of %d messages, which are lost: %s",
                *(len(lost), describe(lost, len(lost))),  # all, for this is their last trace
            )
        if not settler.has_timed_out:
            self._wait_while(lambda: bool(settler.calls))
        settler.give_up()
        broker = self.connector.latest
        try:
            if broker and not settler.has_timed_out:
                broker.restore_orphans()
                self._partitions.close(broker)
        except Exception as exc:
            logger.error("Other messages stay held until their visibility timeout: %r", exc)

    def _wait_while(self, is_busy: Callable[[], bool]) -> None:
        """Hear the other threads for a while, and send what comes of that."""
        deadline = time.monotonic() + PATIENCE
        while True:
            self.loop.run_posted()
            if not self._settler.has_timed_out:
                self._settler.send()
            is_late = time.monotonic() > deadline and not self._settler.is_progressing
            if is_late or not is_busy():
                return
            time.sleep(0.01)

    def postpone_cold_signals(self) -> None:
        """From 5.5 a cold signal's handler stops the pool, wherever it has interrupted us."""
        if self._enabled:
            wrap_cold_signals(self._on_cold_signal)

    def _on_cold_signal(self, handler: Any, *args: Any) -> None:
        if self.finished.is_set() or not (len(self.registry) or self.loop.stopping):
            handler(*args)
            return
        self._postponed.append(partial(handler, *args))
        state.should_terminate = EX_FAILURE
        self._on_stop()
        self.loop.wake()

    def _on_stop(self, **_: object) -> None:
        """Learn of the shutdown at once, perhaps in a signal handler."""
        if self._enabled:
            stop_signals.enter(stop_signals.Phase.DRAINING)
            self.watchdog.start()

    def _waits_for_work(self) -> bool:
        """Say whether there are no ticks because of a task, not because of the broker."""
        blocks = self._pool.inline or self.finished.is_set()
        return blocks and bool(self._pool.jobs or state.active_requests)

    def _has_work_to_ack(self) -> bool:
        names = {each.task.name for each in (*self._pool.jobs, *list(state.active_requests))}
        return any(name not in self.tasks or self._pool.grace(name) != 0 for name in names)

    def _drain(self, cold: bool) -> None:
        """Stop fetching, return what waits, let running work end or end it, and tell the broker."""
        began = time.monotonic()
        drain = Drain(began)
        self.postpone_cold_signals()  # the first Ctrl-C installs a new one
        self._pool.clear_claims()
        self._settler.end_backoffs()
        for queue in self.engine.queues.values():
            queue.waits.repeat()
        self._stop_fetching()  # first, or this worker would take back what it returns
        phase = Phase.WORKING
        while phase is not Phase.DONE:
            is_cold = self._turn_loop() or cold or terminating()
            now = time.monotonic()
            if is_cold:
                drain.turn_cold(now, self._soft_timeout())

            # What has finished is acked, and so is not among what is returned.
            self.loop.run_posted()
            queues = self.engine.queues.values()
            self.engine.flush_only([queue for queue in queues if self._flushes(queue, drain, now)])
            self._settler.send()
            returned = self.engine.not_to_run(began)
            for job in self._pool.jobs:
                returned += self._end(job, drain.action(now, job.grace))

            # The run has ended and the hooks have released its locks before another can begin.
            self._announce(returned)
            self._settler.hand_back(returned)
            self._settler.send()
            phase = self._phase(drain, now)
        # While there is a connection: whoever gets these next is to publish their letters.
        self.settlement.leave_letters()
        self._settler.send()

    def _phase(self, drain: Drain, now: float) -> Phase:
        broker = self.connector.live
        counts = self.registry.counts
        to_flush = any(counts[queue.name][State.READY] for queue in self.engine.flushing or ())
        working = bool(to_flush or self._pool.jobs or (drain.is_cold and state.active_requests))
        is_open = bool(broker and broker.fetching) or self._settler.is_progressing
        polling = is_open and len(self._postponed) < 2
        owing = self._settler.is_owing and not self._settler.has_timed_out
        return drain.phase(now, working, polling, owing)

    def _soft_timeout(self) -> float:
        is_soft = len(self._postponed) == 1 and HAS_SOFT_SHUTDOWN  # a second signal ends that
        return float(self.consumer.app.conf.worker_soft_shutdown_timeout) if is_soft else 0

    def _flushes(self, queue: TaskQueue, drain: Drain, now: float) -> bool:
        in_time = drain.action(now, self._pool.grace(queue.name)) is JobAction.WAIT
        warm = self.connector.live is not None and not drain.is_cold
        return self.tasks.options[queue.name].flush_on_shutdown and warm and in_time

    def _stop_fetching(self) -> None:
        hub = self.consumer.hub
        # An error resets the hub, and may have closed the channel.
        if self.watchdog.has_cut or (hub and was_reset(hub)):
            self._disconnect()
        try:
            if broker := self.connector.live:
                broker.stop_fetching()
        except WorkerShutdown:
            pass
        except Exception as exc:
            logger.warning("Lost the broker while shutting down: %r", exc)
            self._disconnect()

    def _end(self, job: Job, action: JobAction) -> list[Delivery]:
        """End a job whose time is up, and return its deliveries if they may run again."""
        if action is JobAction.WAIT:
            return []
        ordinary = job.task.name not in self.tasks.batches
        if action is JobAction.HAND_BACK:
            ended = self._pool.abort(job)
            if ordinary and job.task.acks_late:
                # Its late ack means that it finished, though the pool has yet to say so.
                self.settlement.forget([d for d in ended if d.request.acknowledged])
            return [delivery for delivery in ended if delivery.state is not State.DONE]
        if ordinary and not any(delivery.claimed for delivery in job.deliveries):
            self._pool.end(job)  # Celery cancels it, and stores that
            self.settlement.forget(job.deliveries)
            return []
        ended = self._pool.abort(job)
        if acked := [delivery for delivery in ended if not delivery.claimed]:
            logger.warning("The cold shutdown ended work that was acked: %s", describe(acked))
            self.settlement.forget(acked)
        return [delivery for delivery in ended if delivery.claimed]

    def _announce(self, deliveries: list[Delivery]) -> None:
        if not deliveries:
            return
        logger.info("Handing back %d messages", len(deliveries))
        own = {name: getattr(task, "on_reschedule", None) for name, task in self.tasks.items()}
        own = {
            name: hook for name, hook in own.items() if hook and not hasattr(hook, "does_nothing")
        }
        wanted = (d for d in deliveries if d.task in own or task_rescheduled.receivers)
        for request in self._requests.readable(wanted):
            try:
                if hook := own.get(request.task):
                    hook(request)
            except Exception:
                logger.exception("on_reschedule raised for %s[%s]", request.task, request.id)
            task_rescheduled.send(sender=self.tasks[request.task], request=request)

    def _turn_loop(self) -> bool:
        """Hear the pool and the broker once, and say whether the worker was told to terminate."""
        hub = self.consumer.hub
        try:
            if hub is None:
                time.sleep(0.02)
                self.loop.run_tick()
                return False
            if not (self.connector.live or self._hears_only_pool):
                self._hears_only_pool = True
                self._turns = None
                clear_hub(hub)
                self.consumer.controller.register_with_event_loop(hub)
                self.loop.join_hub(hub)
            self._turns = self._turns or hub.create_loop()
            self.loop.wake_at(time.monotonic() + 0.03)
            next(self._turns)
        except (WorkerShutdown, WorkerTerminate, StopIteration) as exc:
            self._turns = None
            return isinstance(exc, WorkerTerminate)
        except Exception as exc:
            self._turns = None
            if self.connector.live:
                logger.warning("Lost the broker while shutting down: %r", exc)
                self._disconnect()
        return False
