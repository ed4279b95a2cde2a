"""The consumer's life from connection to connection."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import Any

from .. import brokers, compat
from ..core.inflight import IN_POOL
from .catalog import Catalog
from .jobs import Jobs
from .leases import LeaseHolder
from .messages import Messages
from .settlement import Settlement
from .shared import Shared
from .slots import Slots

logger = logging.getLogger(__name__)


@dataclass
class Link:
    shared: Shared
    settlement: Settlement
    messages: Messages
    jobs: Jobs
    slots: Slots
    leases: LeaseHolder
    catalog: Catalog
    host: brokers.Host

    def connect(self) -> None:
        shared, consumer = self.shared, self.shared.consumer
        shared.loop.adopt()
        if shared.broker:
            shared.broker.close()
        shared.broker = broker = brokers.connect(self.host)
        shared.connected = True
        self.catalog.fit_to_broker()
        if shared.tasks:
            self.leases.connected(broker)
        self._check_copies(broker)
        self._catch_decode_errors(consumer.task_consumer)
        if consumer.hub is None:
            shared.loop.join_polling(
                consumer.connection,
                lambda: bool(len(self.jobs) or self.slots.contended),
                broker.limit_wait,
            )

    def disconnect(self, flushed: bool = True) -> None:
        """Let go of all that waited on a connection that is lost. Running work goes on."""
        shared, consumer, broker = self.shared, self.shared.consumer, self.shared.live_broker
        if broker is None:  # lost again before we joined it, but the pool is flushed each time
            if flushed:
                self._recover_pool(flushed)
            return
        shared.connected = False
        broker.lost()
        # Their messages will be delivered again, and 5.6 may leave the timers running.
        compat.cancel_etas(consumer, lambda request: True)
        shared.loop.run_posted()
        if not broker.keeps_claims:
            self.settlement.forget_claims()
        self._recover_pool(flushed)
        if not shared.stopping:
            held = shared.registry.snapshot()
            self.settlement.hand_back([d for d in held if d.state not in IN_POOL])
        self.slots.clear()
        shared.allowance.queues.clear()
        for lane in shared.lanes.values():
            lane.claiming = False

    def close(self) -> None:
        self.leases.keeper.stop()
        self.shared.loop.close()
        if self.shared.broker:
            self.shared.broker.close()

    def _check_copies(self, broker: brokers.Broker) -> None:
        shared = self.shared

        def needs_copies(name: str) -> bool:
            options = shared.options[name]
            runs_again = options.reschedule_on_shutdown or options.isolate_failures
            return bool(options.lease or (runs_again and not shared.tasks[name].acks_late))

        tasks = list(filter(needs_copies, shared.tasks))
        missing = broker.refuses_copies() if tasks else None
        shared.can_copy = missing is None
        if missing:
            logger.warning(
                "The broker's user lacks %s, which %s need to queue a message again. Until it is "
                "granted, a shutdown cannot hand back work that has been acked, and lets it run "
                "to its end; and a lease does not outlast consumer_timeout.",
                *(missing, ", ".join(tasks)),
            )

    def _recover_pool(self, flushed: bool) -> None:
        consumer = self.shared.consumer
        compat.retrack_processes(consumer.pool)
        cancel = consumer.app.conf.worker_cancel_long_running_tasks_on_connection_loss
        doomed = [job for job in self.jobs if cancel and job.task.acks_late]
        for job in doomed + self.jobs.dropped(after_flush=flushed):
            self.jobs.recall(job)

    def _catch_decode_errors(self, task_consumer: Any) -> None:
        """A body that does not inflate never reaches a strategy, and Celery would ack it."""
        stock = task_consumer.on_decode_error

        def on_decode_error(message: Any, exc: Exception) -> None:
            name = getattr(message, "headers", {}).get("task")
            if isinstance(name, str) and name in self.shared.tasks:
                self.messages.reject_malformed(self.messages.admit(name, message, None), exc)
            else:
                stock(message, exc)

        task_consumer.on_decode_error = on_decode_error
