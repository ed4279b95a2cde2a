"""One consumer's parts, wired together: the tick that drives them, and its connections' ends."""

import dataclasses
import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from celery.exceptions import ImproperlyConfigured

from ..brokers import Broker, Connector, Host, Receive
from ..compat import consumer as consumers
from ..compat import hooks
from ..compat.check import warn_once
from ..compat.types import Connection, Consumer, Task, WorkerRequest
from ..core.engine import Engine
from ..core.registry import State
from ..options import Settings
from ..run.backend import watch_app
from ..telemetry import metrics
from . import startup
from .context import Context, Part, SystemClock
from .control import Commands
from .dispatch import Dispatcher
from .etas import Etas
from .leases import Leases
from .letters import Letters
from .loop import TICK, Loop
from .notes import Notes, fingerprint
from .ordinary import Ordinary
from .partitions import Partitions
from .pool import Pool
from .receive import Receiver
from .renewal import Renewer
from .report import Reporter
from .requests import Requests
from .settle import Settler
from .shutdown import Shutdown
from .tasks import BatchTask, TaskTable, config_of

logger = logging.getLogger(__name__)

#: Seconds without a tick after which leases are left to run out, and the same between connections.
_STUCK = 10
_AWAY = 90


class Runtime(Part):
    def __init__(self, consumer: Consumer, connections: Collection[Connection]) -> None:
        """Call once the pool has started. ``connections`` are all that Celery has open."""
        settings = Settings.of(consumer.app)
        engine = Engine(SystemClock(), fingerprint, settings.buffer_bytes, settings.auto_prefetch)
        loop = Loop(self._tick)
        tasks = TaskTable()
        host = Host(
            consumer,
            settings,
            engine.budget,
            tasks.leases,
            loop.wake,
            loop.wake_at,
            self._receivers,
        )
        context = Context(consumer, settings, engine, loop, tasks, Connector(host))
        super().__init__(context)

        # Each part is given those that it calls, so it can know only the ones above it here.
        self._renewer = renewer = Renewer(context, self._is_stuck)
        self._notes = notes = Notes(context)
        self._letters = letters = Letters(context)
        self._settler = settler = Settler(context, notes, letters, renewer)
        self._pool = pool = Pool(context, settler)
        requests = Requests(context)
        self._leases = leases = Leases(context, renewer, pool, settler, requests)
        self._partitions = partitions = Partitions(context, notes)
        self._etas = etas = Etas(context, requests)
        self._receiver = receiver = Receiver(context, requests, notes, partitions, etas)
        settler.readmit = receiver.readmit
        self._reporter = reporter = Reporter(context, pool, settler, notes, requests, letters)
        self._dispatcher = Dispatcher(
            context, pool, settler, notes, requests, receiver, leases, reporter
        )
        self._ordinary = Ordinary(context, pool, settler, requests, leases)
        self.shutdown = Shutdown(context, pool, settler, requests, partitions, self.disconnect)
        self.shutdown.watchdog.connections = connections
        self.commands = Commands(context, pool, requests, partitions, etas)

        self._next_round = 0.0
        self._prefetch_owed: deque[None] = deque()
        consumers.mend(consumer, self._owe_prefetch)
        watch_app(consumer.app)

    # Tasks

    def add_batch_task(
        self, task: Task, own_flush: bool
    ) -> tuple[Callable[..., None], Callable[[Collection[WorkerRequest]], Any]]:
        """Return the task's message handler, and its way into the pool.

        Celery adds every task on each connection, and again on ``pool_restart``. The queue of a
        lost connection is empty by now. On a live one it keeps its requests.
        """
        self._add(task)
        if task.name not in self.tasks.batches:
            options = self.tasks.options[task.name]
            queue = self.engine.configure(task.name, config_of(task, options, 1))
            self.tasks.batches[task.name] = BatchTask(task, options, queue)
        batch_task = self.tasks.batches[task.name]
        batch_task.own_flush = own_flush
        self.loop.call(self._configure, batch_task)
        return self._receiver.strategy(batch_task), partial(self._dispatcher.flush, batch_task)

    def add_ordinary_task(self, task: Task, handler: Callable[..., Any]) -> Callable[..., Any]:
        """Return the message handler for a task with a mixin."""
        if task.name in self.tasks.batches:
            return handler
        self._add(task)
        return self._ordinary.strategy(task.name, handler)

    def follow_options(self, batch_task: BatchTask) -> None:
        """Take up a size, interval or limit that was changed on a live task."""
        if not batch_task.has_changed():
            return
        try:
            self._add(batch_task.task)
        except ImproperlyConfigured as exc:
            logger.error("%s; the old value stays", exc)
        self._configure(batch_task)
        options = batch_task.options
        broker = self.connector.broker
        startup.warn_of_wait(
            broker, batch_task.name, options, options.flush_interval, "flush_interval"
        )

    def _add(self, task: Task) -> None:
        self._leases.add(task, self.tasks.add(task))
        self.registry.counts.setdefault(task.name, dict.fromkeys(State, 0))  # for its gauge
        if broker := self.connector.live:
            self._leases.connected(broker)

    def _configure(self, batch_task: BatchTask) -> None:
        name = batch_task.name
        batch_task.task = self.tasks[name]
        batch_task.options = self.tasks.options[name]
        batch_task.has_changed()
        config = config_of(
            batch_task.task,
            batch_task.options,
            self.consumer.prefetch_multiplier,
            self._leases.longest_wait(),
            batch_task.shares_queue,
        )
        self.engine.slots = self._pool.most_slots
        self.engine.configure(name, config)
        self._notes.share(name)
        self._notes.ask_for_waits(batch_task.queue)
        self._partitions.add(batch_task)
        self._receiver.reset()
        self.loop.wake()

    # Connections

    def connect(self) -> None:
        consumer = self.consumer
        self.loop.adopt()
        is_first = self.connector.latest is None
        broker = self.connector.connect()
        self.engine.is_withheld = broker.withholds
        self._set_traits(keeps_claims=broker.keeps_claims, returns_by_copy=broker.returns_by_copy)
        self._settler.end_backoffs()
        self._leases.connected(broker)
        if is_first:
            self._check_queues(broker)
        for batch_task in self.tasks.batches.values():
            self._configure(batch_task)
        for caveat in broker.caveats:
            warn_once(caveat)
        if is_first:
            startup.describe(self.tasks, broker, self._pool.inline)
        hooks.ON_DECODE_ERROR.wrap(consumer.task_consumer, self._receiver.on_decode_error)
        if consumer.hub is None:
            consumers.guard_event_connection(consumer.event_dispatcher)
            self.loop.join_polling(consumer.connection, self._is_busy, broker.limit_wait)
        self.shutdown.postpone_cold_signals()

    def disconnect(self, flushed: bool = True) -> None:
        """Let go of all that waited on a connection that is lost. Running work goes on.

        ``flushed`` says that Celery has flushed the pool, as it does unless it is shutting down.
        """
        broker = self.connector.live
        self.connector.live = None
        if broker:
            broker.lost(self.registry.snapshot())
            # Their messages will be delivered again, and 5.6 may leave the timers running.
            consumers.cancel_etas(self.consumer, lambda request: True)
            self.loop.run_posted()
            self.engine.disconnect()
            self._partitions.disconnect(broker)
        if broker or flushed:  # it may be lost again before we have joined it
            self._pool.recover(flushed)
        if broker and not self.loop.stopping:
            self._settler.hand_back(self.engine.not_to_run())
        self._pool.clear_claims()

    def close(self) -> None:
        self.shutdown.finish()
        self._renewer.stop()  # last, for until now another worker must not take what we hold
        self.loop.close()
        self.connector.close()

    def _check_queues(self, broker: Broker) -> None:
        names = list(filter(self.tasks.needs_copies, self.tasks))
        lacking = broker.refuses_copies() if names else None
        self._set_traits(takes_copies=lacking is None)
        routes = consumers.queues_by_task(self.consumer.app)
        consumed = {queue.name for queue in broker.consumer.queues}
        tasks_in = Counter(routes.values())
        for name, batch_task in self.tasks.batches.items():
            batch_task.shares_queue = tasks_in[routes.get(name, "")] > 1
        ours = (each for each in self.tasks.batches.values() if routes.get(each.name) in consumed)
        self._partitions.check(broker, lacking)
        self._letters.check([each for each in ours if each.options.dead_letter_queue], lacking)
        if lacking:
            logger.warning(
                "The broker's user lacks %s, which %s need to queue a message again. Until it is "
                "granted, a shutdown cannot hand back work that has been acked, and lets it run "
                "to its end; and dead letters and copies are refused.",
                *(lacking, ", ".join(names)),
            )

    def _set_traits(self, **traits: bool) -> None:
        self.settlement.traits = dataclasses.replace(self.settlement.traits, **traits)

    def _receivers(self) -> dict[bytes, Receive]:
        return self._receiver.receivers()

    def _is_busy(self) -> bool:
        return bool(self._pool.is_busy() or self._settler.calls)

    def _is_stuck(self) -> bool:
        """Say whether there are no ticks, for no good reason. The lease thread asks."""
        if self.shutdown.finished.is_set() or self._pool.runs_in_consumer():
            return False
        limit = max((self._renewer.shortest or 0) / 3, _STUCK if self.connector.live else _AWAY)
        return time.monotonic() > self.loop.last_tick + limit

    def _owe_prefetch(self) -> None:
        """Have the next tick restore a step of the prefetch. Safe from any thread."""
        self._prefetch_owed.append(None)
        self.loop.wake()

    # The tick

    def _tick(self) -> None:
        self._reporter.hear_early_outcomes()
        self._pool.look_for_dead_processes()
        self.loop.run_posted()
        self._pool.cancel_dropped()
        broker = self.connector.live
        if self.loop.stopping or broker is None:
            if self.engine.flushing:
                self._receiver.sort_out_arrivals()
                self._dispatcher.dispatch()
            self._settler.send()
            if broker:
                self._partitions.go_round()
            return
        # Any step may read the connection, and so be the one at which it turns out to be closed.
        # The steps after that fail in all kinds of ways, on which Celery would end the worker.
        try:
            broker.check()
            self._work(broker)
        except broker.connection_errors:
            raise
        except Exception:
            broker.check()
            raise

    def _work(self, broker: Broker) -> None:
        if time.monotonic() >= self._next_round:
            self._go_round()
        self._partitions.prepare(broker)  # before anything is passed on to them
        self._settler.send(fatal=broker.connection_errors)
        self._partitions.go_round()
        self._notes.read_waits()
        if self.tasks.batches and not self.engine.budget.automatic:
            self._prefetch_owed.append(None)
        while self._prefetch_owed:
            self._prefetch_owed.pop()
            consumers.restore_prefetch(self.consumer)
        broker.fetch()
        self._receiver.sort_out_arrivals()
        self._leases.outrun_consumer_timeout(broker)
        self._dispatcher.dispatch()
        self.loop.run_posted()  # on the solo pool a task has run, and its lease has been renewed
        self._settler.send(fatal=broker.connection_errors)

        self.loop.wake_at(self.engine.next_look())
        # Without an event loop a tick cuts a poll of the broker short, so there they are rationed.
        is_active = len(self.registry) or self.settlement.owed or self.engine.last_chances.reserved
        if self.consumer.hub or is_active or self.engine.budget.queues:
            self.loop.wake_at(time.monotonic() + TICK)

    def _go_round(self) -> None:
        """See to what changes without an event. This alone takes longer with more tasks."""
        now = time.monotonic()
        self._next_round = now + 0.9 * TICK
        metrics.watch(self.registry)
        self._ordinary.requeue_unrecorded()
        self._receiver.admit_letters()
        self._etas.review(now)
        self._letters.review(now)
        is_resized = self.engine.slots != self._pool.most_slots
        self.engine.slots = self._pool.most_slots
        for batch_task in self.tasks.batches.values():
            self.follow_options(batch_task)
            self._review_waits(batch_task, now)
            if is_resized or len(batch_task.queue.buffer):  # the broker may have begun to withhold
                self.engine.stir(batch_task.name)

    def _review_waits(self, batch_task: BatchTask, now: float) -> None:
        queue = batch_task.queue
        if queue.waits.review():
            self._notes.ask_for_waits(queue)
        metrics.note_level("waiting_keys", queue.name, len(queue.buffer.held))
        if queue.is_full and now >= batch_task.next_full_warning:
            batch_task.next_full_warning = now + 60
            logger.warning(
                "%s: %d requests that have to wait have filled batches_buffer_bytes. A pool slot "
                "is idle, but what is behind them in the broker cannot be fetched.",
                *(queue.name, len(queue.buffer)),
            )
