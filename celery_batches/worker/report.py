"""From the end of a batch's run, whatever it was, to an action for each delivery."""

import contextlib
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from celery import uuid
from celery.exceptions import TimeLimitExceeded, WorkerLostError
from celery.worker import state

from ..compat import TIMEOUT_REQUEUES
from ..compat.consumer import terminating
from ..compat.pool import exception_in
from ..compat.tasks import acks_on
from ..core.buffer import Flush, Reason
from ..core.crashes import Crashes
from ..core.inflight import BrokerAction, Delivery, Event, State
from ..core.isolation import Search
from ..core.schedule import only
from ..message import Item, published_at
from ..options import Settings
from ..request import Outcome, Status
from ..run.batch import body_failed, record_unfinished
from ..run.protocol import Batch, Report
from ..run.record import WITHDRAWN
from ..telemetry.metrics import count_requests, has_provider, measure_batch
from ..telemetry.otel import has_opentelemetry
from . import events
from .background import FORK_LOCK, Background
from .pool import Job, Pool
from .requests import Requests
from .settle import Settler
from .task_queue import TaskQueue

logger = logging.getLogger(__name__)

#: The others are acked.
_ACTIONS = {Status.REJECTED: BrokerAction.REJECT, Status.REQUEUED: BrokerAction.REQUEUE}


@dataclass(eq=False)
class BatchJob(Job):
    queue: TaskQueue
    batch: Batch
    flush: Flush[Delivery]
    search: Search[Delivery] | None = None
    killed: bool = False
    #: False for requests that failed before they could run.
    ran: bool = True
    began: float = field(default_factory=time.monotonic)

    def withdraw(self, positions: list[int]) -> None:
        self.batch.withdrawals.add(positions)

    def on_end(self) -> None:
        self.queue.schedule.running.pop(self, None)

    def on_abort(self) -> None:
        self.batch.withdrawals.close()
        self.queue.schedule.resume(self.search)


class Reporter:
    def __init__(
        self, consumer: Any, settings: Settings, pool: Pool, settler: Settler, requests: Requests
    ) -> None:
        self._consumer, self._settings, self._pool = consumer, settings, pool
        self._settler, self._requests = settler, requests
        self._background = Background(consumer.app)

    def new_batch(self, queue: TaskQueue, id: str, items: dict[Delivery, Item]) -> Batch:
        batch = Batch(id, self._consumer.hostname, list(items.values()))
        batch.events = events.enabled(self._consumer, queue.task)
        batch.fast_path = self._settings.fast_path
        batch.measure, batch.dead_letter_queue = not has_provider(), queue.options.dead_letter_queue
        if batch.dead_letter_queue:
            # An item that is made from a Request no longer has the message as it came.
            batch.sources = [
                (d.queue, (d.message.decode, d.message.data) if d.request else item)
                for d, item in items.items()
            ]
        if has_opentelemetry():
            with contextlib.suppress(Exception):  # the pool will say what is wrong with it
                sent = published_at(next(iter(items)).message.parts())
                batch.lag = sent and max(time.time() - sent, 0)
        return batch

    def accepted(self, job: BatchJob, pid: int) -> None:
        task, started = job.task, self._pool.start(job, pid)
        if not task.acks_late:
            self._settler.settle_through_requests(started, BrokerAction.ACK)
        if started:
            state.total_count[task.name] += job.first_runs
            state.all_total_count[0] += job.first_runs
        if events.enabled(self._consumer, task):
            events.started(self._consumer, started, job.id)

    def returned(self, job: BatchJob, result: Any) -> None:
        """Take whatever a pool passes to a callback."""
        if not isinstance(result, Report):
            error = exception_in(result)
            if not isinstance(error, Exception):  # an exit, or a green pool's word for a kill
                error = WorkerLostError(f"Worker exited prematurely: {error!r}")
            self.crashed(job, error)
        elif not job.recording:
            self._conclude(job, result, _on_failure(job.task, "failure"))

    def crashed(self, job: BatchJob, error: Exception) -> None:
        """Give each request what Celery gives a task that timed out or lost its process."""
        task, pool = job.task, self._pool
        timeout, lost = isinstance(error, TimeLimitExceeded), isinstance(error, WorkerLostError)
        if job.recording or job not in pool:
            return
        if lost and pool.returns_lost_run(job):
            pool.abort(job)  # the shutdown hands back all that is not in the pool
            return
        if terminating():  # killed by a cold shutdown, not by its own doing
            pool.cancel(job)
            return
        on_failure, job.killed = _on_failure(task, "timeout" if timeout else "failure"), True
        retries = lost and getattr(task, "retry_on_worker_lost", False)
        if timeout:
            returns = task.acks_late and on_failure is BrokerAction.REJECT and TIMEOUT_REQUEUES
        else:
            asked = task.reject_on_worker_lost or job.queue.options.max_crashes
            returns = lost and task.acks_late and asked
        may_split = len(job.flush.items) > 1 and (job.search is None or job.search.may_split)
        returns = returns and not self._is_spent(job)
        if job.batch.split or ((returns or retries) and may_split):
            outcome = Outcome(Status.SUSPECTED)
        elif retries:
            outcome = Outcome(Status.RETRIED, error, options={})
        elif returns and lost:
            outcome = Outcome(Status.REQUEUED)
        else:
            outcome = Outcome(Status.FAILED, error)
            on_failure = BrokerAction.REQUEUE if returns else on_failure
        wanted = [WITHDRAWN if d.state is State.DONE else outcome for d in job.deliveries]
        self._record(job, wanted, on_failure, error)

    def record_failed(self, queue: TaskQueue) -> None:
        """Fail the requests that could not be given to the pool."""
        busy = (isinstance(j, BatchJob) and j.queue is queue and not j.ran for j in self._pool.jobs)
        if time.monotonic() < queue.failed_backoff.until or any(busy):
            return
        failed, queue.failed = queue.failed, {}
        deliveries = self._pool.registry.move(failed, Event.TAKE)
        items = {d: (d.message.decode, d.message.data) for d in deliveries}
        batch = self.new_batch(queue, uuid(), items)
        flush = Flush(deliveries, Reason.SIZE, 0)
        job = BatchJob(queue.task, batch.id, deliveries, None, queue, batch, flush, ran=False)
        self._pool.add(job)
        wanted = [failed[delivery] for delivery in deliveries]
        self._record(job, wanted, _on_failure(queue.task, "failure"), None)

    def _record(
        self,
        job: BatchJob,
        wanted: Sequence[Outcome],
        on_failure: BrokerAction,
        error: Exception | None,
    ) -> None:
        """Record outcomes on another thread. The job stays in the pool's list until that ends."""
        job.recording, job.grace = True, None
        self._pool.release(job)
        task, batch, runtime = job.task, job.batch, time.monotonic() - job.began
        batch.final = on_failure is not BrokerAction.REQUEUE
        began = job.began if job.ran and not self._pool.in_process else None

        def record() -> None:
            outcomes = [Outcome(Status.UNRECORDED)] * len(wanted)
            try:
                outcomes = record_unfinished(task, batch, wanted, FORK_LOCK, error, began)
            finally:
                self._settler.loop.post(self._conclude, job, Report(outcomes, runtime), on_failure)

        self._background.call(record)

    def _repeats(self, job: BatchJob) -> bool:
        """Say whether what is not recorded runs again here. In its queue it would be overtaken."""
        ordered = job.ran and job.queue.options.max_batches_per_key and job.task.acks_late
        return bool(ordered) and not self._settler.loop.stopping

    def _is_spent(self, job: BatchJob) -> bool:
        """Say whether the run was of one request, which has shown that it would do the same again.

        One that merely came alone gets a second run, for the cause may not have been its own.
        """
        (first, *others), options = job.flush.items, job.queue.options
        before = first.crashes.alone if first.crashes else 0
        if others or not (options.isolate_failures or options.max_crashes):
            return False
        if options.max_crashes:
            return before + 1 >= options.max_crashes
        again = (request.redelivered for request in self._requests.readable([first]))
        return bool(job.search is not None or before or any(again))

    def _mark_killed(self, job: BatchJob, deliveries: list[Delivery]) -> None:
        """Tell other workers too, through a copy. Later it is requeued, so that a delivery limit
        or redrive policy acts, unless ``max_crashes`` needs the count."""
        options, unmarked = job.queue.options, []
        for delivery in deliveries:
            before = delivery.crashes or Crashes()
            delivery.crashes = Crashes(before.held + 1, before.alone + (len(job.flush.items) == 1))
            if (options.max_crashes or not before.alone) and not job.queue.keeps_order:
                unmarked.append(delivery)
        self._settler.replace_by_copies(unmarked, redelivered=True)

    def _conclude(self, job: BatchJob, report: Report, on_failure: BrokerAction) -> None:
        if not self._pool.end(job):
            return
        queue, batch, deliveries = job.queue, job.batch, job.deliveries
        batch.withdrawals.close()
        by_status = self._settle(job, report, on_failure)
        backoff = queue.backoff if job.ran else queue.failed_backoff
        backoff.record(time.monotonic(), failed=Status.UNRECORDED in by_status)
        counts = {status: len(group) for status, group in by_status.items()}
        queue.outcomes.update(counts)
        if not batch.measure:
            count_requests(queue.name, counts)
        if not job.ran:
            return
        if not batch.measure:
            measure_batch(queue.name, batch, len(job.flush.items), report.runtime)

        suspects = set(self._pool.registry.move(by_status.get(Status.SUSPECTED, ()), Event.SPLIT))
        again = set()
        if self._repeats(job) and (unrecorded := by_status.get(Status.UNRECORDED)):
            # As one part with the suspects, which keeps their order.
            again = suspects | {*self._pool.registry.move(unrecorded, Event.SPLIT)}
        if again:
            queue.schedule.repeat(only(job.flush, again.__contains__), job.search)
        elif suspects or job.search is not None:
            failed = body_failed(by_status.keys() - {Status.INVALID}) or job.killed
            queue.schedule.split(only(job.flush, suspects.__contains__), job.search, failed)

        queue.reasons[batch.reason] += 1
        queue.flushed += len(job.flush.items)
        if logger.isEnabledFor(logging.INFO):
            logger.info(
                "Batch %s[%s]: size %d, flushed by %s, waited %.3fs, ran %.3fs: %s",
                *(queue.name, batch.id, len(deliveries), batch.reason, batch.wait, report.runtime),
                ", ".join(f"{count} {status.value}" for status, count in counts.items()),
            )
        if Status.UNANSWERED in by_status and queue.first_time("unanswered"):
            logger.warning(
                "%s[%s] is part of a chain, chord or link, which will wait for ever: the body gave "
                "it no outcome. Call request.succeed().",
                *(queue.name, by_status[Status.UNANSWERED][0].id),
            )

    def _settle(
        self, job: BatchJob, report: Report, on_failure: BrokerAction
    ) -> dict[Status, list[Delivery]]:
        consumer, pairs = self._consumer, list(zip(job.deliveries, report.outcomes, strict=True))
        by_status: dict[Status, list[Delivery]] = {}
        status, group = None, []
        for delivery, outcome in pairs:
            if outcome.status is not status:  # hashing an enum is slow, and most are alike
                status, group = outcome.status, by_status.setdefault(outcome.status, [])
            group.append(delivery)
        if Status.INVALID in by_status:
            for delivery, outcome in pairs:
                if outcome.status is Status.INVALID:
                    self._requests.reject_malformed(delivery, outcome.value)

        if reporting := events.enabled(consumer, job.task):
            events.ended(consumer, pairs, report.runtime, job.id if job.ran else None)
        if job.batch.dead_letter_queue and job.batch.final:  # or the broker might keep it too
            on_failure = BrokerAction.ACK
        actions = {**_ACTIONS, Status.FAILED: on_failure, Status.UNRECORDED: BrokerAction.REQUEUE}
        for status, group in by_status.items():
            if status is Status.INVALID or (status is Status.UNRECORDED and self._repeats(job)):
                continue
            action = actions.get(status, BrokerAction.ACK)
            if reporting and action is not BrokerAction.ACK:
                events.rejected(consumer, group, requeue=action is BrokerAction.REQUEUE)
            if action is BrokerAction.REQUEUE:
                if self._settler.loop.stopping and job.queue.keeps_order:
                    job.queue.returned_keys.update(delivery.key for delivery in group)
                if job.killed and status is not Status.UNRECORDED:
                    self._mark_killed(job, group)
                for delivery in group:
                    if delivery.claimed:
                        job.queue.note_requeue(delivery)
            if status is Status.UNRECORDED:
                self._settler.requeue_unrecorded(group)
            elif status is not Status.SUSPECTED:
                self._settler.settle_through_requests(group, action)
        return by_status


def _on_failure(task: Any, kind: str) -> BrokerAction:
    return BrokerAction.ACK if acks_on(task, kind) else BrokerAction.REJECT
