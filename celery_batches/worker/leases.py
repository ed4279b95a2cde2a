"""The consumer's side of leases: what to do when one is lost, and where the broker has none."""

import functools
import logging
import math
import time
from collections import Counter
from typing import Any

from ..brokers import Broker
from ..compat.check import warn_once
from ..compat.consumer import cancel_etas
from ..core.registry import IN_POOL, Delivery, State
from ..options import Options, is_given
from ..request import Outcome, Status
from ..signals import lease_lost
from ..telemetry.metrics import measure
from .pool import Pool
from .renewal import Renewer
from .requests import Requests
from .settle import describe
from .task_queue import TaskTable

logger = logging.getLogger(__name__)

# Shares of RabbitMQ's consumer timeout: a batch is flushed, a message that still waits is
# replaced by a copy, a run is warned about, a batch that has run for that long is ended.
FLUSH_SHARE, _REPLACE, _WARN, _END = 0.4, 0.5, 0.8, 0.95
_REPLACED_AT_ONCE, _MOST_REQUEUES = 2000, 10


class Leases:
    def __init__(self, tasks: TaskTable, renewer: Renewer, pool: Pool, requests: Requests) -> None:
        self._tasks, self._renewer, self._settler = tasks, renewer, pool.settler
        self._requests, self._connector = requests, pool.settler.connector
        self._pool = pool
        #: The runs that have been warned about.
        self._late: set[int] = set()
        self._next_check = 0.0

    def add(self, task: Any, options: Options) -> None:
        # Messages that came under an earlier, shorter lease may still be held.
        leases = filter(None, (options.lease, self._renewer.shortest))
        self._renewer.shortest = min(leases, default=None)
        if options.lease and not task.acks_late and is_given(task, "lease"):
            warn_once(
                f"{task.name} has a lease but not acks_late, so only its waiting messages are "
                "protected: a crash loses the work that is running"
            )

    def connected(self, broker: Broker) -> None:
        self._next_check = 0.0  # the consumer timeout may have turned out to be shorter
        if broker.open_leases:
            self._renewer.start(broker.open_leases, self._not_renewed)
        elif broker.consumer_timeout() == math.inf and any(map(self._wants_lease, self._tasks)):
            warn_once("Leases do nothing on this transport")

    def _wants_lease(self, name: str) -> bool:
        return bool(self._tasks.leases[name]) and is_given(self._tasks[name], "lease")

    def longest_wait(self) -> float:
        """Return how long a request may stay ready. A copy would begin its interval anew."""
        broker = self._connector.latest
        return FLUSH_SHARE * broker.consumer_timeout() if broker else math.inf

    def verify(self, overdue: list[Delivery]) -> None:
        """Before starting deliveries whose lease has run out, find out whether they are ours."""
        broker, claimed = self._connector.latest, [d for d in overdue if d.claimed]
        try:
            self._lost(broker.verify(claimed) if broker and claimed else [])
        except Exception as exc:
            logger.warning("Could not check %d leases: %r", len(claimed), exc)
            self._settler.hand_back(claimed)

    def outrun_consumer_timeout(self, broker: Broker) -> None:
        """Replace the messages that have waited long by copies, whose time starts anew."""
        now = time.monotonic()
        if now < self._next_check or (shortest := broker.consumer_timeout()) == math.inf:
            return
        self._next_check = now + shortest / 40
        timeout_of = functools.cache(broker.consumer_timeout)
        self._end_overlong(broker, now)

        def past(share: float, delivery: Delivery) -> bool:
            return now - delivery.received > share * timeout_of(delivery.queue)

        old = [d for d in self._settler.registry.snapshot() if d.claimed and past(_REPLACE, d)]
        late = {d for d in old if d.state in IN_POOL and past(_WARN, d)}
        if new := [delivery for delivery in late if delivery.serial not in self._late]:
            logger.warning(
                "Still running near RabbitMQ's consumer timeout (%gs), which will close the "
                "channel: %s",
                *(timeout_of(new[0].queue), describe(new)),
            )
        self._late = {delivery.serial for delivery in late}
        waiting = [d for d in old if d.state in (State.READY, State.SCHEDULED)]
        for queue in self._tasks.queues.values() if waiting else ():
            # As a copy, one that has failed would run again, and a kept one would begin anew.
            kept = queue.schedule.kept()
            for search in {kept[d] for d in waiting if d in kept and past(_WARN, d)}:
                search.give_up()
            waiting = [d for d in waiting if d not in kept and d not in queue.failed]
        waiting = self._requeue_ordered(broker, waiting)
        if len(waiting) > _REPLACED_AT_ONCE:
            self._next_check = now
        if waiting := waiting[:_REPLACED_AT_ONCE]:
            if not self._settler.replace_by_copies(waiting, redelivered=False):
                self._next_check = now + shortest / 20
            self._cancel_etas()

    def _end_overlong(self, broker: Broker, now: float) -> None:
        """Fail a batch that could never be acked in time, however often it ran."""
        for job in self._pool.jobs:
            queue, claimed = (
                self._tasks.queues.get(job.task.name),
                [d for d in job.live if d.claimed],
            )
            if not (queue and claimed and claimed[0].started) or job.recording:
                continue
            source = claimed[0].queue
            timeout = broker.consumer_timeout(source)
            if broker.knows_consumer_timeout(source) and now - claimed[0].started > _END * timeout:
                text = f"The batch outlasted RabbitMQ's consumer_timeout of {timeout:g}s"
                failure = Outcome(Status.FAILED, TimeoutError(text))
                for delivery in self._pool.abort(job):
                    self._requests.fail(queue, delivery, failure)
                for delivery in job.deliveries:
                    if delivery.lost:  # it has yet to come back
                        self._settler.history.complete(delivery, repr(failure.value))

    def _requeue_ordered(self, broker: Broker, old: list[Delivery]) -> list[Delivery]:
        """A copy would lose its place, so where order matters, all that is ready is requeued.

        Returns the others, among them any that has come near a quorum queue's delivery limit.
        """
        for name in {delivery.task for delivery in old if delivery.state is State.READY}:
            if (queue := self._tasks.queues.get(name)) and queue.keeps_order:
                held = self._settler.registry.snapshot()
                ready = [d for d in held if d.task == name and d.state is State.READY and d.claimed]
                if all(broker.redeliveries(d.message.parts()) < _MOST_REQUEUES for d in ready):
                    self._settler.hand_back(ready)
        return [delivery for delivery in old if delivery.state is not State.DONE]

    def _not_renewed(self, deliveries: list[Delivery]) -> None:
        # The renewer also reports those that were acked while it was renewing them.
        broker, claimed = self._connector.latest, [d for d in deliveries if d.claimed]
        try:
            lost = broker.verify(claimed) if broker and claimed else []
        except Exception as exc:  # the renewer will report them again
            logger.warning("Could not check %d leases: %r", len(claimed), exc)
        else:
            self._lost(lost)

    def _lost(self, lost: list[Delivery]) -> None:
        if not lost:
            return
        logger.warning("Lost the lease on %d messages: %s", len(lost), describe(lost))
        self._settler.forget(lost)
        self._cancel_etas()
        for task, count in Counter(delivery.task for delivery in lost).items():
            measure("lost_leases", count, task)
        for request in self._requests.readable(lost if lease_lost.receivers else ()):
            lease_lost.send(sender=self._tasks[request.task], request=request)

    def _cancel_etas(self) -> None:
        def gone(request: Any) -> bool:
            serial = getattr(request.message, "batches_serial", None)
            return serial is not None and self._settler.registry.get(serial) is None

        cancel_etas(self._requests.consumer, gone)
