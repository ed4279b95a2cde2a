"""Hand work back when the worker shuts down. ``core.drain`` decides what to end, and when.

This runs when the consumer's loop has ended and before Celery closes the pool. The event loop
is kept going meanwhile, so heartbeats, time limits, acks and remote control go on.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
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
from ..core.registry import IN_POOL, Delivery, State
from ..run import stop_signals
from ..signals import task_rescheduled
from .letters import Letters
from .pool import Job, Pool
from .requests import Requests
from .settle import Settler, describe
from .task_queue import TaskQueue, TaskTable
from .watchdog import Watchdog

logger = logging.getLogger(__name__)

F = TypeVar("F")


def does_nothing(hook: F) -> F:
    """Mark a task's default hook, for which no request need be built."""
    hook.does_nothing = True  # type: ignore[attr-defined]
    return hook


class Shutdown:
    def __init__(
        self,
        tasks: TaskTable,
        pool: Pool,
        settler: Settler,
        requests: Requests,
        letters: Letters,
        disconnect: Callable[[bool], None],
    ) -> None:
        self._tasks, self._pool, self._settler, self._requests = tasks, pool, settler, requests
        self._consumer, self._loop = requests.consumer, pool.loop
        self._connector = settler.connector
        self._letters = letters
        self._disconnect = partial(disconnect, False)
        self._enabled = self._connector.host.settings.hands_back
        #: Celery's handlers for the cold signals that have come.
        self._postponed: list[Callable[[], None]] = []
        #: The tasks whose ready requests are still being run.
        self.flushing: list[TaskQueue] = []
        self._drained = False
        self.finished = threading.Event()
        self.watchdog = Watchdog(
            self._loop, self._connector, self._waits_for_work, self._has_work_to_ack
        )
        signals.worker_shutting_down.connect(self._on_stop)

    def run(self, cold: bool = False) -> None:
        if self._loop.stopping:
            return
        self._loop.stopping = True
        try:
            self._on_stop()
            if self._enabled and self._connector.latest:
                self._drain(cold)
                self._drained = True
                let_idle_processes_exit(self._consumer.pool)
        finally:
            self.flushing = []
            signals.worker_shutting_down.disconnect(self._on_stop)
            stop_signals.enter(stop_signals.Phase.DRAINED)
            self.finished.set()
        if self._postponed:
            hooks.SOFT_SHUTDOWN.replace(self._consumer.controller, lambda: None)
            self._postponed[0]()

    def finish(self) -> None:
        """Settle what the pool finished last, and return the rest as kombu would."""
        settler, broker = self._settler, self._connector.latest
        self._loop.adopt()
        self._loop.run_posted()
        deadline = time.monotonic() + PATIENCE
        while self._is_recording() and time.monotonic() < deadline:
            time.sleep(0.02)
            self._loop.run_posted()
        for job in self._pool.jobs:
            self._pool.end(job)
        self._letters.give_up()
        settler.hand_back([d for d in settler.registry.snapshot() if d.returnable])
        if not settler.has_timed_out:
            settler.send_last()
        settler.give_up()
        try:
            if broker and not settler.has_timed_out:
                broker.restore_orphans()
        except Exception as exc:
            logger.error("Other messages stay held until their visibility timeout: %r", exc)

    def _is_recording(self) -> bool:
        publishing = self._letters.are_due and not (self._drained or self._settler.has_timed_out)
        return publishing or any(job.recording for job in self._pool.jobs)

    def postpone_cold_signals(self) -> None:
        """From 5.5 a cold signal's handler stops the pool, wherever it has interrupted us."""
        if self._enabled:
            wrap_cold_signals(self._on_cold_signal)

    def _on_cold_signal(self, handler: Any, *args: Any) -> None:
        if self.finished.is_set() or not (len(self._pool.registry) or self._loop.stopping):
            handler(*args)
            return
        self._postponed.append(partial(handler, *args))
        state.should_terminate = EX_FAILURE
        self._on_stop()
        self._loop.wake()

    def _on_stop(self, **_: Any) -> None:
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
        return any(name not in self._tasks or self._tasks.grace(name) != 0 for name in names)

    def _drain(self, cold: bool) -> None:
        pool, settler, began = self._pool, self._settler, time.monotonic()
        drain = Drain(began)
        self.postpone_cold_signals()  # the first Ctrl-C installs a new one
        pool.clear_claims()
        for queue in self._tasks.queues.values():
            queue.claiming = False
        self._letters.send(at_once=True)
        self._stop_fetching()  # first, or this worker would take back what it returns
        for terminate in self._run_loop():
            now = time.monotonic()
            if cold or terminate or terminating():
                soft = len(self._postponed) == 1 and HAS_SOFT_SHUTDOWN  # a second signal ends that
                drain.turn_cold(
                    now, self._consumer.app.conf.worker_soft_shutdown_timeout if soft else 0
                )
            # What has finished is acked, and so is not among what is returned.
            self._loop.run_posted()
            self.flushing = [q for q in self._tasks.queues.values() if self._flushes(q, drain, now)]
            waiting = [d for d in pool.registry.snapshot() if d.state not in IN_POOL]
            waiting = [d for d in waiting if d not in self._letters]
            kept = self._to_flush(waiting, began)
            returned = [delivery for delivery in waiting if delivery not in kept]
            for job in pool.jobs:
                returned += self._end(job, drain.action(now, job.grace))
            # The run has ended and the hooks have released its locks before another can begin.
            self._announce(returned)
            settler.hand_back(returned)
            settler.send()

            broker = self._connector.live
            working = bool(kept or pool.jobs or (drain.is_cold and state.active_requests))
            polling = bool(broker and broker.fetching) and len(self._postponed) < 2
            owing = (settler.owing or self._letters.are_due) and not settler.has_timed_out
            if drain.phase(now, working, polling, owing) is Phase.DONE:
                self._letters.leave_to_others(lambda delivery: delivery.claimed)
                settler.send()
                return

    def _flushes(self, queue: TaskQueue, drain: Drain, now: float) -> bool:
        in_time = drain.action(now, self._tasks.grace(queue.name)) is JobAction.WAIT
        warm = self._connector.live is not None and not drain.is_cold
        return queue.options.flush_on_shutdown and warm and in_time

    def _to_flush(self, waiting: list[Delivery], began: float) -> set[Delivery]:
        """Choose what is still to run here. Nothing overtakes a request that is handed back."""
        queues, kept = {queue.name: queue for queue in self.flushing}, set()
        paused = {name: queue.schedule.waiting_out() for name, queue in queues.items()}
        for d in waiting:
            queue = queues.get(d.task)
            if not queue or d.state is State.SCHEDULED or d.key in queue.returned_keys:
                continue
            is_held_up = d.key in paused[d.task] or (d.crashes and d.crashes.held)
            if d.state is State.READY and not is_held_up and d.received <= began:
                kept.add(d)
            elif queue.keeps_order:
                queue.returned_keys.add(d.key)
        return kept

    def _stop_fetching(self) -> None:
        hub = self._consumer.hub
        # An error resets the hub, and may have closed the channel.
        if self.watchdog.has_cut or (hub and was_reset(hub)):
            self._disconnect()
        try:
            if broker := self._connector.live:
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
        ordinary = job.task.name not in self._tasks.queues
        if action is JobAction.HAND_BACK:
            ended = self._pool.abort(job)
            if ordinary and job.task.acks_late:
                # Its late ack means that it finished, though the pool has yet to say so.
                self._settler.forget([d for d in ended if d.request.acknowledged])
            return [delivery for delivery in ended if delivery.state is not State.DONE]
        if ordinary and not any(delivery.claimed for delivery in job.deliveries):
            self._pool.end(job)  # Celery cancels it, and stores that
            self._settler.forget(job.deliveries)
            return []
        ended = self._pool.abort(job)
        if acked := [delivery for delivery in ended if not delivery.claimed]:
            logger.warning("The cold shutdown ended work that was acked: %s", describe(acked))
            self._settler.forget(acked)
        return [delivery for delivery in ended if delivery.claimed]

    def _announce(self, deliveries: list[Delivery]) -> None:
        if not deliveries:
            return
        logger.info("Handing back %d messages", len(deliveries))
        own = {name: getattr(task, "on_reschedule", None) for name, task in self._tasks.items()}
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
            task_rescheduled.send(sender=self._tasks[request.task], request=request)

    def _run_loop(self) -> Iterator[bool]:
        """Hear the pool and the broker between yields. Yields true when told to terminate."""
        hub, loop = self._consumer.hub, self._loop
        steps, pool_only = None, False
        while True:
            terminate = False
            try:
                if hub is None:
                    time.sleep(0.02)
                    loop.run_tick()
                else:
                    if not (self._connector.live or pool_only):
                        steps, pool_only = None, True
                        clear_hub(hub)
                        self._consumer.controller.register_with_event_loop(hub)
                        loop.join_hub(hub)
                    steps = steps or hub.create_loop()
                    loop.wake_at(time.monotonic() + 0.03)
                    next(steps)
            except (WorkerShutdown, WorkerTerminate, StopIteration) as exc:
                steps, terminate = None, isinstance(exc, WorkerTerminate)
            except Exception as exc:
                steps = None
                if self._connector.live:
                    logger.warning("Lost the broker while shutting down: %r", exc)
                    self._disconnect()
            yield terminate
