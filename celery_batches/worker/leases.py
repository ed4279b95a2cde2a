"""The consumer's side of leases: what to do when one is lost, and where the broker has none."""

import functools
import logging
import math
import time
from collections import Counter

from ..brokers import Broker
from ..compat.check import warn_once
from ..compat.consumer import cancel_etas
from ..compat.types import Task, WorkerRequest
from ..core.registry import GONE, IN_POOL, WAITING, Delivery, State
from ..options import Options, is_given
from ..request import Outcome, Status
from ..signals import lease_lost
from ..telemetry.metrics import measure
from .context import Context, Part
from .pool import Pool
from .renewal import Renewer
from .requests import Requests
from .settle import Settler, describe

logger = logging.getLogger(__name__)

# Shares of RabbitMQ's consumer timeout: a batch is flushed, a message that still waits is
# replaced by a copy, a run is warned about, a batch that has run for that long is ended.
FLUSH_SHARE = 0.4
_REPLACE = 0.5
_WARN = 0.8
_END = 0.95


class Leases(Part):
    def __init__(
        self, context: Context, renewer: Renewer, pool: Pool, settler: Settler, requests: Requests
    ) -> None:
        super().__init__(context)
        self._renewer = renewer
        self._pool = pool
        self._settler = settler
        self._requests = requests
        #: The runs that have been warned about.
        self._late: set[int] = set()
        self._next_check = 0.0

    def add(self, task: Task, options: Options) -> None:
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
            self._renewer.start(broker.open_leases, self._verify)
        elif broker.consumer_timeout() == math.inf and any(map(self._wants_lease, self.tasks)):
            warn_once("Leases do nothing on this transport")

    def _wants_lease(self, name: str) -> bool:
        return bool(self.tasks.leases[name]) and is_given(self.tasks[name], "lease")

    def longest_wait(self) -> float:
        """Return how long a request may stay ready. A copy would begin its interval anew."""
        broker = self.connector.latest
        return FLUSH_SHARE * broker.consumer_timeout() if broker else math.inf

    def verify(self, overdue: list[Delivery]) -> None:
        """Before starting deliveries whose lease has run out, find out whether they are ours."""
        if not self._verify(overdue):
            self._settler.hand_back([delivery for delivery in overdue if delivery.claimed])

    def _verify(self, deliveries: list[Delivery]) -> bool:
        """Let go of those that are lost, and say whether the broker could tell."""
        claimed = [delivery for delivery in deliveries if delivery.claimed]
        try:
            lost = claimed and self.connector.broker.verify(claimed)
        except Exception as exc:
            logger.warning("Could not check %d leases: %r", len(claimed), exc)
            return False
        if lost:
            self._lost(lost)
        return True

    def outrun_consumer_timeout(self, broker: Broker) -> None:
        """Replace the messages that have waited long by copies, whose time starts anew."""
        now = time.monotonic()
        if now < self._next_check or (shortest := broker.consumer_timeout()) == math.inf:
            return
        self._next_check = now + shortest / 40
        self.loop.wake_at(self._next_check)
        timeout_of = functools.cache(broker.consumer_timeout)
        self._end_overlong(broker, now)

        shares = {
            delivery: share
            for delivery in self.registry.snapshot()
            if (share := (now - delivery.received) / timeout_of(delivery.queue)) > _REPLACE
            if delivery.claimed
        }
        self._warn_of_runs(broker, [d for d in shares if d.state in IN_POOL and shares[d] > _WARN])
        waiting = [delivery for delivery in shares if delivery.state in WAITING]
        for queue in self.engine.queues.values() if waiting else ():
            # As a copy, one that has failed would run again, and a kept one would begin anew.
            kept = queue.schedule.kept()
            for search in {kept[d] for d in waiting if d in kept and shares[d] > _WARN}:
                search.give_up()
                self.engine.stir(queue.name)
            waiting = [d for d in waiting if d not in kept and d not in queue.failed]
        if waiting:
            self._requeue_ordered(waiting)
            self.settlement.copy(waiting)
            self._cancel_etas()

    def _warn_of_runs(self, broker: Broker, late: list[Delivery]) -> None:
        if new := [delivery for delivery in late if delivery.serial not in self._late]:
            logger.warning(
                "Still running near RabbitMQ's consumer timeout (%gs), which will close the "
                "channel: %s",
                *(broker.consumer_timeout(new[0].queue), describe(new)),
            )
        self._late = {delivery.serial for delivery in late}

    def _end_overlong(self, broker: Broker, now: float) -> None:
        """Fail a batch that could never be acked in time, however often it ran."""
        for job in self._pool.jobs:
            first = next((delivery for delivery in job.live if delivery.claimed), None)
            if not (first and first.started and first.task in self.tasks.batches) or job.recording:
                continue
            timeout = broker.consumer_timeout(first.queue)
            if broker.knows_consumer_timeout(first.queue) and now - first.started > _END * timeout:
                text = f"The batch outlasted RabbitMQ's consumer_timeout of {timeout:g}s"
                failure = Outcome(Status.FAILED, TimeoutError(text))
                for delivery in self._pool.abort(job):
                    self.engine.fail(delivery, failure)
                for delivery in job.deliveries:
                    if delivery.lost:  # it has yet to come back
                        self.history.complete(delivery, repr(failure.value))

    def _requeue_ordered(self, old: list[Delivery]) -> None:
        """A copy would lose its place, so where order matters, all that is ready is requeued."""
        for name in {delivery.task for delivery in old if delivery.state is State.READY}:
            if (queue := self.engine.queues.get(name)) and queue.keeps_order:
                held = self.registry.snapshot()
                ready = [d for d in held if d.task == name and d.state is State.READY and d.claimed]
                if not any(delivery.near_limit for delivery in ready):
                    self._settler.hand_back(ready)

    def _lost(self, lost: list[Delivery]) -> None:
        logger.warning("Lost the lease on %d messages: %s", len(lost), describe(lost))
        self.settlement.forget(lost)
        self._cancel_etas()
        for task, count in Counter(delivery.task for delivery in lost).items():
            measure("lost_leases", count, task)
        for request in self._requests.readable(lost if lease_lost.receivers else ()):
            lease_lost.send(sender=self.tasks[request.task], request=request)

    def _cancel_etas(self) -> None:
        def gone(request: WorkerRequest) -> bool:
            serial = getattr(request.message, "batches_serial", None)
            delivery = serial and self.registry.get(serial)
            return serial is not None and (not delivery or delivery.state in GONE)

        cancel_etas(self.consumer, gone)
