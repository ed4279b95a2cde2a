"""One consumer's parts, wired together, and its life from connection to connection."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from celery.exceptions import ImproperlyConfigured
from celery.utils.log import get_logger

from .. import brokers, compat
from ..core.inflight import IN_POOL, Delivery, Registry, Verdict
from ..core.prefetch import Allowance
from ..options import Options, Settings
from . import messages
from .autoscale import Demand
from .dispatch import Dispatcher
from .endings import Endings
from .intake import Intake
from .jobs import Job, Jobs
from .lane import Lane
from .leases import LeaseHolder
from .loop import Loop
from .settlement import Settlement
from .shutdown import Shutdown
from .singles import Singles
from .slots import Slots

logger = get_logger(__name__)


class Runtime:
    #: The longest between turns. Celery notices a signal only when its loop wakes, which on an
    #: idle AMQP connection can take seconds.
    TICK = 0.25

    def __init__(self, consumer: Any) -> None:
        self.consumer = consumer
        self.settings = Settings.of(consumer.app)
        self.tasks: dict[str, Any] = {}
        self.options: dict[str, Options] = {}
        self.lanes: dict[str, Lane] = {}
        self._intakes: dict[str, Intake] = {}
        #: The adapter of the latest connection, kept when that is lost.
        self.broker: brokers.Broker | None = None
        self.connected = self.stopping = False

        self.registry = Registry()
        self.loop = Loop(self._turn)
        self.allowance = Allowance(self.registry, self.settings.auto_prefetch)
        self.host = brokers.Host(
            consumer,
            self.settings,
            self.allowance,
            self.loop.wake,
            self.loop.wake_at,
            self._sealed_intakes,
        )
        self.leases = LeaseHolder(self)
        self.settlement = Settlement(
            self.registry, self.loop.wake, self._unbuffer, self.leases.keeper.await_renewal
        )
        self.jobs = Jobs(consumer.pool, self.registry)
        self.slots = Slots(consumer, self.loop, self.jobs.__len__)
        self.endings = Endings(self)
        self.dispatcher = Dispatcher(self)
        self.singles = Singles(self)
        self.shutdown = Shutdown(self)
        self._demand = Demand(consumer)

    # Tasks. Celery asks for their strategies on each connection, and again on ``pool_restart``.

    def open_lane(
        self, task: Any, own_flush: bool
    ) -> tuple[Intake, Callable[[Collection[Any]], Any]]:
        """Return a batch task's message handler, and its way into the pool.

        The lane of a lost connection is empty by now. On a live one it keeps its requests.
        """
        options = self._configure(task)
        if task.name not in self.lanes:
            self.lanes[task.name] = Lane(self.consumer, task, options, own_flush)
        lane = self.lanes[task.name]
        self.loop.call(self._configure_lane, lane, task, own_flush)
        intake = self._intakes[task.name] = Intake(self, lane)
        return intake, partial(self.dispatcher.submit_requests, lane)

    def track(self, task: Any, handler: Callable[..., Any]) -> Callable[..., Any]:
        """Return the message handler for a task with a mixin."""
        if task.name in self.lanes:
            return handler
        self._configure(task)
        return self.singles.track(task.name, handler)

    def reconfigure(self, lane: Lane) -> None:
        """Follow options that were changed on a live task."""
        try:
            self._configure(lane.task)
        except ImproperlyConfigured as exc:
            logger.error("%s; the old value stays", exc)
        self._configure_lane(lane, lane.task, lane.own_flush)

    def _configure(self, task: Any) -> Options:
        options = self.options[task.name] = Options.of(task)
        self.tasks[task.name] = task
        self.leases.configure(task, options)
        if self.connected and self.broker:
            self.leases.connected(self.broker)
        return options

    def _configure_lane(self, lane: Lane, task: Any, own_flush: bool) -> None:
        options = self.options[task.name]
        lane.configure(task, options, own_flush, self.leases.longest_wait(options))
        self._set_budgets()
        self.loop.wake()

    def _set_budgets(self) -> None:
        for name, lane in self.lanes.items():
            self.allowance.budgets[name] = lane.budget(self.slots.most)

    # Connections.

    def connect(self) -> None:
        consumer = self.consumer
        self.loop.adopt()
        if self.broker:
            self.broker.close()
        self.broker = broker = brokers.connect(self.host)
        self.connected = True
        for lane in self.lanes.values():
            self._configure_lane(lane, lane.task, lane.own_flush)
        if self.tasks:
            self.leases.connected(broker)
        self._catch_decode_errors(consumer.task_consumer)
        self.shutdown.postpone_cold_signals()
        if consumer.hub is None:
            self.loop.join_polling(
                consumer.connection,
                lambda: bool(len(self.jobs) or self.slots.contended),
                broker.limit_wait,
            )

    def disconnect(self, flushed: bool = True) -> None:
        """Let go of all that waited on a connection that is lost. Running work goes on."""
        if not (self.connected and self.broker):
            return
        self.connected = False
        self.broker.lost()
        compat.retrack_processes(self.consumer.pool)
        # Their messages will be delivered again, and 5.6 may leave the timers running.
        compat.cancel_etas(self.consumer, lambda request: True)
        self.loop.run_posted()
        if not self.broker.keeps_claims:
            self.settlement.forget_claims()
        cancel = self.consumer.app.conf.worker_cancel_long_running_tasks_on_connection_loss
        doomed = [job for job in self.jobs if cancel and job.task.acks_late]
        for job in doomed + self.jobs.dropped(after_flush=flushed):
            self.recall(job)
        if not self.stopping:
            self.settlement.hand_back(
                [d for d in self.registry.snapshot() if d.state not in IN_POOL]
            )
        self.slots.clear()
        self.allowance.queues.clear()
        for lane in self.lanes.values():
            lane.claiming = False

    def close(self) -> None:
        self.leases.keeper.stop()
        self.loop.close()
        if self.broker:
            self.broker.close()

    def _catch_decode_errors(self, task_consumer: Any) -> None:
        """A body that does not inflate never reaches a strategy, and Celery would ack it."""
        stock = task_consumer.on_decode_error

        def on_decode_error(message: Any, exc: Exception) -> None:
            name = getattr(message, "headers", {}).get("task")
            if isinstance(name, str) and name in self.tasks:
                messages.reject_malformed(self, self.admit(name, message, None), exc)
            else:
                stock(message, exc)

        task_consumer.on_decode_error = on_decode_error

    # Deliveries.

    def admit(self, task: str, message: Any, body: Any) -> Delivery:
        """Enter a message in the registry. ``body`` is given for protocol 1 only."""
        id = str((body or message.headers).get("id"))
        delivery = Delivery(task, id, message, time.monotonic(), lease=self.host.leases[task])
        try:
            assert self.broker is not None
            self.broker.admit(delivery)
        finally:
            # If the broker failed to record it, this is the only copy.
            self.registry.add(delivery)
        if delivery.queue and task in self.lanes:
            tasks = self.allowance.queues[delivery.queue]
            if task not in tasks:
                tasks.add(task)
                self.loop.wake()
        return delivery

    def _sealed_intakes(self) -> dict[bytes, Callable[[Any, str, str], bool]]:
        intakes = self._intakes.items()
        return {
            name.encode(): intake.take_sealed for name, intake in intakes if intake.takes_sealed()
        }

    def settlers(self, delivery: Delivery) -> tuple[Callable[..., None], Callable[..., None]]:
        """Return a ``Request``'s ``on_ack`` and ``on_reject``, which any thread may call."""
        settle = partial(self.loop.call, self.settlement.settle, [delivery])

        def reject(logger: Any, errors: Any, requeue: bool = False) -> None:
            settle(Verdict.REQUEUE if requeue else Verdict.REJECT)

        return lambda *_: settle(Verdict.ACK), reject

    def recall(self, job: Job) -> None:
        """End a job that is not to blame for it, and return what has not been acked."""
        live = self.jobs.abort(job)
        self.settlement.hand_back([delivery for delivery in live if delivery.returnable])
        self.settlement.forget(live)

    def send(self, fatal: tuple[type[BaseException], ...] = ()) -> None:
        if self.broker:
            self.settlement.send(self.broker, fatal)

    def _unbuffer(self, delivery: Delivery) -> None:
        if lane := self.lanes.get(delivery.task):
            lane.buffer.discard(delivery)

    # The turn.

    def _turn(self) -> None:
        self.jobs.look_for_dead_processes(time.monotonic())
        self.loop.run_posted()
        for job in self.jobs.dropped():
            logger.warning("The pool has dropped %s[%s]", job.task.name, job.id)
            self.recall(job)
        if self.stopping or not (self.connected and self.broker):
            self.send()
            return

        errors = self.consumer.connection_errors
        self.send(errors)
        self._set_budgets()  # the pool may have grown
        if self.lanes and not self.allowance.automatic:
            compat.restore_prefetch(self.consumer)
        self.broker.fetch()
        self.leases.outrun_consumer_timeout(self.broker, time.monotonic())
        self._dispatch()
        self.send(errors)

        now = time.monotonic()
        # Without an event loop a turn cuts a poll of the broker short, so there they are rationed.
        active = len(self.registry) or self.settlement.owing or self.allowance.queues
        if active or (self.tasks and self.consumer.hub):
            self.loop.wake_at(now + self.TICK)
        for lane in self.lanes.values():
            self.loop.wake_at(lane.next_event(now))

    def _dispatch(self) -> None:
        while True:
            now = time.monotonic()
            self.dispatcher.claim_slots(now)
            if self._demand.wanted:
                running = sum(job.task.name in self.lanes for job in self.jobs)
                waiting = sum(lane.backlog(now) for lane in self.lanes.values())
                self._demand.set(min(running + waiting, self.slots.most))
            if not self.slots.grant():
                return
            if self.slots.inline:  # it has run, so hear the broker before the next
                self.loop.wake()
                return
