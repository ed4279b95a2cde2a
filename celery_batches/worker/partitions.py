"""Serve the partitions of the tasks that have them. ``core.partitions`` decides which."""

import logging
import time
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from celery.exceptions import ImproperlyConfigured

from ..brokers import Broker
from ..client.routing import Router
from ..core.engine import LONGEST_UNSHARED
from ..core.partitions import Locks, Ownership, queue_name
from ..core.registry import Delivery, State
from ..telemetry import metrics
from .context import Context, Part
from .notes import Notes
from .tasks import BatchTask

logger = logging.getLogger(__name__)

#: Seconds for which a new owner holds work back while it cannot read the keys' waits.
_WAITS_PATIENCE = 10


@dataclass
class _Served:
    batch_task: BatchTask
    router: Router
    ownership: Ownership
    #: The plain queues that the task is sent to. Whoever consumes one serves its partitions.
    sources: set[str] = field(default_factory=set)
    #: For this connection. On SQS there are none.
    locks: Locks | None = None
    is_prepared: bool = False
    #: The names of the partitions' queues.
    queues: set[str] = field(default_factory=set)
    #: How many it owned when that was last logged.
    logged: int = 0


class Partitions(Part):
    def __init__(self, context: Context, notes: Notes) -> None:
        super().__init__(context)
        self._notes = notes
        self._served: dict[str, _Served] = {}

    def add(self, batch_task: BatchTask) -> None:
        """Any task with keys may have had partitions once, and messages may be left in them."""
        name = batch_task.name
        if batch_task.options.flush_key and name not in self._served:
            ownership = Ownership(name, self.engine.clock, self.registry, self.settlement)
            router = Router(batch_task.task)
            sources = {router.home.name} if router.home else set()
            self._served[name] = _Served(batch_task, router, ownership, sources)

    def check(self, broker: Broker, lacking: str | None) -> None:
        """Stop a worker that could not keep a task's order."""
        for name, served in self._served.items():
            if not served.router.count:
                continue
            if not broker.has_partitions:
                raise ImproperlyConfigured(
                    f"Task {name!r} has partitions, which need RabbitMQ, SQS, or a Redis that "
                    "runs Lua scripts. On this broker, use max_batches_per_key=1 and one worker."
                )
            if lacking:
                raise ImproperlyConfigured(
                    f"Task {name!r} has partitions, and the broker's user lacks {lacking}"
                )
            if not self._is_serving(served):
                text = "%s: its partitions are left to the workers that consume %s"
                logger.info(text, name, ", ".join(served.sources))

    def pass_on(self, delivery: Delivery, key: Hashable) -> bool:
        """Send a message to its partition unless it came from one, and say whether it goes.

        One that is in the wrong partition runs there. During a deploy that changes their number,
        old and new workers would otherwise pass it back and forth.
        """
        served = self._served[delivery.task]
        if delivery.queue in served.queues or not delivery.claimed:
            return False
        queue, properties = served.router.destination(key)
        served.sources.add(delivery.queue or "")
        delivery.passed_to = queue.name, properties
        self.settlement.copy([delivery])
        self.loop.wake()
        return True

    def prepare(self, broker: Broker) -> None:
        """Declare the partitions, and learn how many there are. Once a connection is enough."""
        for served in list(self._served.values()):
            if not served.is_prepared and (served.locks or self._is_serving(served)):
                self._prepare(served, broker)

    def go_round(self) -> None:
        for served in list(self._served.values()):
            if served.locks and served.ownership.next_round() <= time.monotonic():
                self._go_round(served, served.locks)
            if served.locks:
                self.loop.wake_at(served.ownership.next_round())

    def disconnect(self, broker: Broker) -> None:
        for served in self._served.values():
            served.ownership.disconnect(broker.keeps_claims)
            served.is_prepared = False
            if not broker.keeps_claims:
                served.locks = None

    def close(self, broker: Broker) -> None:
        """Where locks outlast a connection, release them."""
        for served in self._served.values():
            if served.locks and broker.keeps_claims:
                served.ownership.close(served.locks)

    def describe(self, task: str) -> dict[str, Any] | None:
        served = self._served.get(task)
        if not (served and served.locks):
            return None
        ownership = served.ownership
        return {"owned": sorted(ownership.served()), "workers": ownership.workers}

    def _is_serving(self, served: _Served) -> bool:
        consumed = {queue.name for queue in self.consumer.task_consumer.queues}
        is_ours = served.router.home is None or not consumed.isdisjoint(served.sources)
        return is_ours and not self.loop.stopping

    def _prepare(self, served: _Served, broker: Broker) -> None:
        router = served.router
        name = served.batch_task.name
        locks = broker.locks(name, router.queue)
        existing = locks.prepare(router.count) if locks else 0
        served.is_prepared = True
        served.locks = locks if existing else None
        served.queues = {queue_name(name, number) for number in range(existing)}
        if broker.has_partitions and not locks:
            broker.consume(router.queue(0), only_if_there=not router.count)
            served.queues = {router.queue(0).name}
        ownership = served.ownership
        ownership.count = router.count
        ownership.existing = existing
        interval = served.batch_task.queue.config.rules.key_interval
        ownership.delay = interval if interval <= LONGEST_UNSHARED else 0

    def _go_round(self, served: _Served, locks: Locks) -> None:
        ownership = served.ownership
        batch_task = served.batch_task
        has_ready = self.registry.counts[batch_task.name][State.READY] > 0
        keeps = self.loop.stopping and batch_task.options.flush_on_shutdown and has_ready
        before = ownership.served()
        if ownership.go_round(locks, self._is_serving(served), keeps):
            self._notes.ask_for_waits(batch_task.queue, _WAITS_PATIENCE)
        after = ownership.served()
        if before - after:
            batch_task.queue.waits.repeat()
        sources = self.engine.budget.queues
        for queue in served.queues & sources.keys() - ownership.owned.keys():
            del sources[queue]
        for queue in ownership.owned:
            sources[queue].add(batch_task.name)
        ownership.count_waiting(
            batch_task.queue.buffer.held if batch_task.queue.has_spare else None
        )
        count = len(after)
        metrics.note_level("partitions", batch_task.name, count)
        if count != served.logged:
            served.logged = count
            text = "%s: owning %d of %d partitions, among %d workers"
            logger.info(text, batch_task.name, count, ownership.existing, ownership.workers)
