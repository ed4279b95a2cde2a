"""One consumer's parts, wired together: the tick that drives them, and its connections' ends."""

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
from ..core.prefetch import PrefetchBudget
from ..core.registry import IN_POOL, Registry, State
from ..options import Settings
from ..run.backend import watch_app
from ..telemetry import metrics
from . import startup
from .control import Commands
from .dispatch import Dispatcher
from .leases import Leases
from .letters import Letters
from .loop import TICK, Loop
from .ordinary import Ordinary
from .pool import Pool
from .receive import Receiver
from .redelivery import Redeliveries
from .renewal import Renewer
from .report import Reporter
from .requests import Requests
from .settle import Settler
from .shutdown import Shutdown
from .task_queue import TaskQueue, TaskTable

logger = logging.getLogger(__name__)

#: Seconds without a tick after which leases are left to run out, and the same between connections.
_STUCK = 10
_AWAY = 90


class Runtime:
    def __init__(self, consumer: Any, connections: Collection[Any]) -> None:
        """Call once the pool has started. ``connections`` are all that Celery has open."""
        self._consumer = consumer
        settings, registry = Settings.of(consumer.app), Registry()
        self.registry, self.tasks = registry, TaskTable()
        self.loop = loop = Loop(self._tick)
        self._budget = budget = PrefetchBudget(registry, settings.auto_prefetch)
        tasks = self.tasks
        host = Host(
            consumer, settings, budget, tasks.leases, loop.wake, loop.wake_at, self._receivers
        )
        # Each part is given those that it calls, so it can know only the ones above it here.
        self._connector = connector = Connector(host)
        self._renewer = renewer = Renewer(registry, loop, tasks.options)
        self._settler = settler = Settler(registry, loop, connector, tasks, renewer)
        self._requests = requests = Requests(consumer, tasks, settler)
        self._pool = pool = Pool(consumer, settings, settler)
        self._leases = leases = Leases(tasks, renewer, pool, requests)
        self._letters = letters = Letters(consumer.app, settler)
        self._receiver = receiver = Receiver(consumer, tasks, settler, requests)
        self._redeliveries = Redeliveries(pool, receiver, letters)
        self._reporter = reporter = Reporter(settings, pool, requests, letters)
        self._dispatcher = Dispatcher(tasks, pool, requests, leases, reporter, receiver)
        self._ordinary = Ordinary(tasks, pool, settler, requests, leases)
        self.shutdown = Shutdown(tasks, pool, settler, requests, letters, self.disconnect)
        self.shutdown.watchdog.connections = connections
        self.commands = Commands(consumer, tasks, pool, settler, requests)

        renewer.is_stuck = self._is_stuck
        self._prefetch_owed: deque[None] = deque()
        consumers.mend(consumer, self._owe_prefetch)
        watch_app(consumer.app)

    def add_batch_task(
        self, task: Any, own_flush: bool
    ) -> tuple[Callable[..., None], Callable[[Collection[Any]], Any]]:
        """Return the task's message handler, and its way into the pool.

        Celery adds every task on each connection, and again on ``pool_restart``. The queue of a
        lost connection is empty by now. On a live one it keeps its requests.
        """
        self._add(task)
        if task.name not in self.tasks.queues:
            self.tasks.queues[task.name] = TaskQueue(self._consumer, task)
        queue = self.tasks.queues[task.name]
        queue.own_flush = own_flush
        self.loop.call(self._configure, queue)
        return self._receiver.strategy(queue), partial(self._dispatcher.flush, queue)

    def add_ordinary_task(self, task: Any, handler: Callable[..., Any]) -> Callable[..., Any]:
        """Return the message handler for a task with a mixin."""
        if task.name in self.tasks.queues:
            return handler
        self._add(task)
        return self._ordinary.strategy(task.name, handler)

    def connect(self) -> None:
        consumer, pool = self._consumer, self._pool
        self.loop.adopt()
        first = self._connector.latest is None
        broker = self._connector.connect()
        for queue in self.tasks.queues.values():
            self._configure(queue)
        self._leases.connected(broker)
        if first:
            self._check_queues(broker)
        self.tasks.can_hand_back = broker.hands_back
        for caveat in broker.caveats:
            warn_once(caveat)
        if first:
            startup.describe(self.tasks, broker, pool.inline)
        hooks.ON_DECODE_ERROR.wrap(consumer.task_consumer, self._receiver.on_decode_error)
        if consumer.hub is None:
            consumers.guard_event_connection(consumer.event_dispatcher)
            self.loop.join_polling(consumer.connection, pool.is_busy, broker.limit_wait)
        self.shutdown.postpone_cold_signals()

    def disconnect(self, flushed: bool = True) -> None:
        """Let go of all that waited on a connection that is lost. Running work goes on."""
        broker, self._connector.live = self._connector.live, None
        if broker is None:  # lost again before we joined it, but the pool is flushed each time
            if flushed:
                self._pool.recover(flushed)
            return
        broker.lost(self.registry.snapshot())
        # Their messages will be delivered again, and 5.6 may leave the timers running.
        consumers.cancel_etas(self._consumer, lambda request: True)
        self.loop.run_posted()
        if not broker.keeps_claims:
            self._letters.leave_to_others(lambda delivery: delivery.claimed)
            self._settler.forget_claims()
        self._pool.recover(flushed)
        if not self.loop.stopping:
            waiting = [d for d in self.registry.snapshot() if d.state not in IN_POOL]
            self._settler.hand_back([d for d in waiting if d not in self._letters])
        self._pool.clear_claims()
        self._budget.queues.clear()
        for queue in self.tasks.queues.values():
            queue.claiming = False

    def close(self) -> None:
        self.shutdown.finish()
        self._renewer.stop()  # last, for until now another worker must not take what we hold
        self.loop.close()
        self._connector.close()

    def _add(self, task: Any) -> None:
        self._leases.add(task, self.tasks.add(task))
        self.registry.counts.setdefault(task.name, dict.fromkeys(State, 0))  # for its gauge
        if broker := self._connector.live:
            self._leases.connected(broker)

    def _configure(self, queue: TaskQueue) -> None:
        options = self.tasks.options[queue.name]
        queue.configure(self.tasks[queue.name], options, self._leases.longest_wait())
        self._dispatcher.update_budget()
        self.loop.wake()

    def _follow_options(self, broker: Broker, queue: TaskQueue) -> None:
        """Take up a size, interval or limit that was changed on a live task."""
        if queue.is_outdated:
            try:
                self._add(queue.task)
            except ImproperlyConfigured as exc:
                logger.error("%s; the old value stays", exc)
            self._configure(queue)
            interval = queue.options.flush_interval
            startup.warn_of_wait(broker, queue.name, queue.options, interval, "flush_interval")

    def _check_queues(self, broker: Broker) -> None:
        names = list(filter(self.tasks.needs_copies, self.tasks))
        missing = broker.refuses_copies() if names else None
        self.tasks.can_copy = missing is None
        routes = consumers.queues_by_task(self._consumer.app)
        consumed = {queue.name for queue in broker.consumer.queues}
        tasks_in = Counter(routes.values())
        for name, queue in self.tasks.queues.items():
            queue.shares_queue = tasks_in[routes.get(name, "")] > 1
        ours = [queue for name, queue in self.tasks.queues.items() if routes.get(name) in consumed]
        self._letters.check([queue for queue in ours if queue.options.dead_letter_queue], missing)
        if missing:
            logger.warning(
                "The broker's user lacks %s, which %s need to queue a message again. Until it is "
                "granted, a shutdown cannot hand back work that has been acked, and lets it run "
                "to its end; and dead letters and copies are refused.",
                *(missing, ", ".join(names)),
            )

    def _is_stuck(self) -> bool:
        """Say whether there are no ticks, for no good reason. The lease thread asks."""
        if self.shutdown.finished.is_set() or self._pool.runs_in_consumer():
            return False
        limit = max((self._renewer.shortest or 0) / 3, _STUCK if self._connector.live else _AWAY)
        return time.monotonic() > self.loop.last_tick + limit

    def _owe_prefetch(self) -> None:
        """Have the next tick restore a step of the prefetch. Safe from any thread."""
        self._prefetch_owed.append(None)
        self.loop.wake()

    def _receivers(self) -> dict[bytes, Receive]:
        return self._receiver.receivers()

    def _tick(self) -> None:
        self._pool.look_for_dead_processes()
        self.loop.run_posted()
        self._pool.cancel_dropped()
        broker = self._connector.live
        if self.loop.stopping or broker is None:
            if flushing := self.shutdown.flushing:
                for queue in flushing if broker else ():
                    self._sort_out(broker, queue)
                self._dispatcher.dispatch(flushing)
            self._letters.send()
            self._settler.send()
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

    def _sort_out(self, broker: Any, queue: TaskQueue) -> None:
        if queue.arrivals:
            self._redeliveries.sort_out(broker, queue)

    def _work(self, broker: Broker) -> None:
        loop, settler, queues = self.loop, self._settler, self.tasks.queues.values()
        metrics.watch(self.registry)
        self._ordinary.requeue_unrecorded()
        settler.send(fatal=broker.connection_errors)
        for queue in queues:
            self._follow_options(broker, queue)
        self._dispatcher.update_budget()
        if queues and not self._budget.automatic:
            self._prefetch_owed.append(None)
        while self._prefetch_owed:
            self._prefetch_owed.pop()
            consumers.restore_prefetch(self._consumer)
        broker.fetch()
        for queue in queues:
            self._sort_out(broker, queue)
        self._leases.outrun_consumer_timeout(broker)
        self._dispatcher.dispatch(queues)
        settler.send(fatal=broker.connection_errors)

        now = time.monotonic()
        self._letters.send()
        self._letters.review(now)
        # Without an event loop a tick cuts a poll of the broker short, so there they are rationed.
        if self._consumer.hub or len(self.registry) or settler.owing or self._budget.queues:
            loop.wake_at(now + TICK)
        for queue in () if self._pool.is_reserved else queues:
            loop.wake_at(queue.next_event(now))
