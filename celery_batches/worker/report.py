"""From the end of a batch's run, whatever it was, to what ``core.policy`` decides for it."""

import contextlib
import logging
import pickle
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from celery import uuid
from celery.exceptions import TimeLimitExceeded, WorkerLostError
from celery.worker import state

from ..compat.consumer import terminating
from ..compat.pool import exception_in
from ..core.crashes import Crashes
from ..core.flush import Flush, Reason, members, swapped
from ..core.outage import Health
from ..core.policy import Action, Verdict, decide
from ..core.registry import BrokerAction, Delivery, Event, State
from ..core.schedule import Run
from ..message import Item, published_at
from ..options import Settings
from ..request import Outcome, Status
from ..run.batch import record_unfinished
from ..run.errors import shorten
from ..run.protocol import Batch, Report, report_of
from ..run.record import WITHDRAWN
from ..telemetry.metrics import count_requests, has_provider, measure_batch
from ..telemetry.otel import has_opentelemetry
from . import events
from .background import Background
from .history import History
from .letters import Letters
from .pool import Job, Pool
from .requests import Requests
from .task_queue import TaskQueue

logger = logging.getLogger(__name__)

#: Seconds of running after which the connection may have ended unnoticed, as on the solo pool.
_LONG_RUN = 5


@dataclass(eq=False)
class BatchJob(Job):
    queue: TaskQueue
    batch: Batch
    run: Run
    history: History
    #: False for requests that failed before they could run.
    ran: bool = True
    #: If it died: of what, what that means for its requests, and whether they count it as a crash.
    error: Exception | None = None
    verdict: Verdict | None = None
    crashed: bool = False
    began: float = field(default_factory=time.monotonic)

    def withdraw(self, positions: list[int]) -> None:
        self.batch.withdrawals.add(positions)

    def on_end(self) -> None:
        self.history.remember(delivery for delivery in self.deliveries if delivery.crashes)

    def on_abort(self) -> None:
        self.batch.withdrawals.close()
        self.queue.schedule.end(self.run, time.monotonic())


class Reporter:
    def __init__(
        self, settings: Settings, pool: Pool, requests: Requests, letters: Letters
    ) -> None:
        self._consumer = requests.consumer
        self._settings = settings
        self._pool = pool
        self._settler = pool.settler
        self._history = pool.settler.history
        self._requests = requests
        self._letters = letters
        self._background = Background(self._consumer.app, "batches-record")

    def new_batch(self, queue: TaskQueue, id: str, items: dict[Delivery, Item]) -> Batch:
        batch = Batch(id, self._consumer.hostname, list(items.values()))
        batch.ids = [delivery.id for delivery in items]
        batch.events = events.enabled(self._consumer, queue.task)
        batch.fast_path = self._settings.fast_path
        batch.measure = not has_provider()
        if has_opentelemetry():
            with contextlib.suppress(Exception):  # the pool will say what is wrong with it
                sent = published_at(next(iter(items)).message.parts())
                batch.lag = sent and max(time.time() - sent, 0)
        return batch

    def accepted(self, job: BatchJob, pid: int) -> None:
        task, started = job.task, self._pool.start(job, pid)
        if not job.queue.policy.acks_late:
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
            self.died(job, error)
        elif not job.recording:
            self._conclude(job, result)

    def died(self, job: BatchJob, error: Exception) -> None:
        """See to a run that timed out or lost its process, and so has recorded nothing."""
        pool, lost = self._pool, isinstance(error, WorkerLostError)
        if job.recording or job not in pool:
            return
        if lost and pool.returns_lost_run(job):
            pool.abort(job)  # the shutdown hands back all that is not in the pool
            return
        if terminating():  # killed by a cold shutdown, not by its own doing
            pool.cancel(job)
            return
        if lost:
            status = Status.CRASHED
        elif job.batch.split or job.batch.keep:
            status = Status.SUSPECTED
        else:
            status = Status.TIMED_OUT if isinstance(error, TimeLimitExceeded) else Status.FAILED
        alone = len(job.run.flush.items) == 1
        before = (alone and job.deliveries[-1].crashes) or Crashes()
        job.error = error
        job.verdict = verdict = decide(status, job.queue.policy, before.after_crash(alone))
        job.crashed = status is not verdict.status and verdict.action in (
            Action.RERUN,
            Action.REQUEUE,
        )
        for delivery in job.deliveries if job.crashed else ():
            delivery.crashes = (delivery.crashes or Crashes()).after_crash(alone)
        job.batch.final = verdict.action is not Action.REQUEUE
        outcome = Outcome(verdict.status, error, options={})
        wanted = [WITHDRAWN if d.state is State.DONE else outcome for d in job.deliveries]
        # A request that has died alone before says nothing new about the others.
        self._record(job, wanted, Health.UNKNOWN if before.alone else Health.FAILED)

    def record_failed(self, queue: TaskQueue) -> None:
        """Fail the requests that could not be given to the pool."""
        busy = (isinstance(j, BatchJob) and j.queue is queue and not j.ran for j in self._pool.jobs)
        if time.monotonic() < queue.failed_backoff.until or any(busy):
            return
        failed, queue.failed = queue.failed, {}
        deliveries = self._pool.registry.move(failed, Event.TAKE)
        if not deliveries:
            return
        items = {d: (d.message.decode, d.message.data) for d in deliveries}
        batch = self.new_batch(queue, uuid(), items)
        run = Run(Flush(list(deliveries), Reason.SIZE, 0))
        job = BatchJob(queue.task, batch.id, deliveries, None, queue, batch, run, self._history)
        job.ran = False
        self._pool.add(job)
        most = queue.options.max_crashes
        blamed = [d for d in deliveries if most and d.crashes and d.crashes.alone >= most]
        self._history.write_ahead(blamed, alone=True, short_of=None)
        self._record(job, [failed[delivery] for delivery in deliveries], Health.UNKNOWN)

    def _record(self, job: BatchJob, wanted: Sequence[Outcome], health: Health) -> None:
        """Record outcomes on another thread. The job stays in the pool's list until that ends."""
        job.recording, job.grace = True, None
        self._pool.release(job)
        task, batch, runtime = job.task, job.batch, time.monotonic() - job.began
        began = job.began if job.ran and not self._pool.in_process else None
        lock = self._background.lock

        def record() -> None:
            report = Report([Outcome(Status.UNRECORDED)] * len(wanted), runtime)
            try:
                ending = record_unfinished(task, batch, wanted, lock, job.error, began)
                ending.health = health
                report = report_of(ending, task, batch, runtime)
            finally:
                self._settler.loop.post(self._conclude, job, report)

        self._background.call(record)

    def _conclude(self, job: BatchJob, report: Report) -> None:
        if not self._pool.end(job):
            return
        queue, batch = job.queue, job.batch
        batch.withdrawals.close()
        by_status = _by_status(job.deliveries, report.outcomes)
        counts = {status: len(group) for status, group in by_status.items()}
        backoff = queue.backoff if job.ran else queue.failed_backoff
        backoff.record(time.monotonic(), failed=Status.UNRECORDED in by_status)
        queue.outcomes.update(counts)
        if not batch.measure:
            count_requests(queue.name, counts)
        if events.enabled(self._consumer, job.task):
            pairs = zip(job.deliveries, report.outcomes, strict=True)
            events.ended(self._consumer, pairs, report.runtime, job.id if job.ran else None)
        for delivery, outcome in (
            zip(job.deliveries, report.outcomes, strict=True) if Status.INVALID in by_status else ()
        ):
            if outcome.status is Status.INVALID:
                self._requests.announce_malformed(delivery, outcome.value)

        by_action: dict[Action, list[Delivery]] = {}
        policy = (
            queue.policy if job.ran and not self._settler.loop.stopping else queue.policy_to_leave
        )
        for status, group in by_status.items():
            known = job.verdict if job.verdict and job.verdict.status is status else None
            action = (known or decide(status, policy)).action
            if status is not Status.WITHDRAWN or any(d.state is not State.DONE for d in group):
                by_action.setdefault(action, []).extend(group)
        if job.ran:
            self._reschedule(
                job, report, by_action.pop(Action.RERUN, []), Status.UNRECORDED in counts
            )
        dead = by_action.pop(Action.DEAD_LETTER, None)
        for action, group in by_action.items():
            self._settle(job, group, action, report.runtime)
        announce = partial(self._announce, job, report.runtime, by_status)
        if dead:
            self._send_letters(job, report, set(dead), announce)
        else:
            announce()

    def _settle(self, job: BatchJob, group: list[Delivery], action: Action, runtime: float) -> None:
        if action is not Action.ACK and events.enabled(self._consumer, job.task):
            events.rejected(self._consumer, group, requeue=action is Action.REQUEUE)
        if action is Action.REQUEUE:
            if self._settler.loop.stopping and job.queue.keeps_order:
                job.queue.returned_keys.update(delivery.key for delivery in group)
            self._history.remember(delivery for delivery in group if delivery.claimed)
            self._settler.requeue(group)
        else:
            self._settler.finish(group, BrokerAction(action.value), runtime > _LONG_RUN)

    def _send_letters(self, job: BatchJob, report: Report, dead: set[Delivery], then: Any) -> None:
        errors = {}
        for delivery, outcome in zip(job.deliveries, report.outcomes, strict=True):
            if delivery in dead and delivery.lost:  # it may yet succeed on another worker
                self._history.complete(delivery, str(outcome.value))
            elif delivery in dead:
                errors[delivery] = str(outcome.value)
        self._letters.add(job.queue, errors, then)

    def _reschedule(
        self, job: BatchJob, report: Report, again: list[Delivery], unrecorded: bool
    ) -> None:
        """Tell the schedule how the run went, and give it back what is to run again."""
        queue, run, now = job.queue, job.run, time.monotonic()
        schedule = queue.schedule
        staying = set(self._pool.registry.move(again, Event.SPLIT))
        if staying:  # some may have been delivered again during the run
            run.flush = swapped(
                run.flush, dict(zip(members(run.flush), job.deliveries, strict=True))
            )
        for delivery in staying if report.error else ():
            delivery.error = _unpickled(report)
        halved = (
            staying if not (job.crashed or (unrecorded and queue.policy.reruns_in_place)) else ()
        )
        before = schedule.condition(run.key)
        for delivery in schedule.end(run, now, report.health, halved):
            error = delivery.error or RuntimeError("The request failed alone")
            queue.failed[delivery] = Outcome(Status.FAILED, error)
        if staying and job.crashed:
            schedule.rerun_crashed(run, staying, now)
        elif staying and not halved:
            schedule.repeat(run, staying)
        queue.log_outage(run.key, before, report.cause)

    def _announce(
        self, job: BatchJob, runtime: float, by_status: dict[Status, list[Delivery]]
    ) -> None:
        if not job.ran:
            return
        queue, batch, size = job.queue, job.batch, len(job.run.flush.items)
        if not batch.measure:
            measure_batch(queue.name, batch, size, runtime)
        queue.reasons[batch.reason] += 1
        queue.flushed += size
        self._letters.watch(queue)
        if logger.isEnabledFor(logging.INFO):
            logger.info(
                "Batch %s[%s]: size %d, flushed by %s, waited %.3fs, ran %.3fs: %s",
                *(queue.name, batch.id, len(job.deliveries), batch.reason, batch.wait, runtime),
                ", ".join(f"{len(group)} {status.value}" for status, group in by_status.items()),
            )
        if Status.UNANSWERED in by_status and queue.first_time("unanswered"):
            logger.warning(
                "%s[%s] is part of a chain, chord or link, which will wait for ever: the body gave "
                "it no outcome. Call request.succeed().",
                *(queue.name, by_status[Status.UNANSWERED][0].id),
            )


def _by_status(deliveries: list[Delivery], outcomes: list[Outcome]) -> dict[Status, list[Delivery]]:
    by_status: dict[Status, list[Delivery]] = {}
    status, group = None, []
    for delivery, outcome in zip(deliveries, outcomes, strict=True):
        if outcome.status is not status:  # hashing an enum is slow, and most are alike
            status, group = outcome.status, by_status.setdefault(outcome.status, [])
        group.append(delivery)
    return by_status


def _unpickled(report: Report) -> BaseException:
    try:
        error: BaseException = pickle.loads(report.error or b"")
    except Exception:  # its class may be known only in the pool
        return RuntimeError(shorten(report.cause or ""))
    return error
