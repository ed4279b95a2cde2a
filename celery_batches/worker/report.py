"""Tell the engine how a batch's run has ended, and the log, the events and the metrics."""

import contextlib
import logging
import pickle
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from celery import uuid
from celery.exceptions import TimeLimitExceeded, WorkerLostError
from celery.worker import state

from ..compat.consumer import terminating
from ..compat.pool import exception_in
from ..core.engine import Engine, group_by_status
from ..core.policy import WITHDRAWN, Action, Outcome, Status
from ..core.registry import Delivery
from ..core.schedule import Condition, Run
from ..message import Item, published_at
from ..run import early
from ..run.batch import record_unfinished
from ..run.errors import shorten
from ..run.protocol import Batch, Report, report_of
from ..telemetry.metrics import count_requests, has_provider, measure_batch
from ..telemetry.otel import has_opentelemetry
from . import events
from .background import Background
from .context import Context, Part
from .letters import Letters
from .notes import Notes
from .pool import Job, Pool
from .requests import Requests
from .settle import Settler
from .tasks import BatchTask

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class BatchJob(Job):
    batch_task: BatchTask
    batch: Batch
    run: Run
    began: float = field(default_factory=time.monotonic)
    #: The outcomes that were settled before the run ended, by position.
    early: dict[int, Outcome] = field(default_factory=dict)

    def withdraw(self, positions: list[int]) -> None:
        self.batch.withdrawals.add(positions)

    def on_abort(self, engine: Engine) -> None:
        self.batch.withdrawals.close()
        engine.abort(self.batch_task.queue, self.run)


class Reporter(Part):
    def __init__(
        self,
        context: Context,
        pool: Pool,
        settler: Settler,
        notes: Notes,
        requests: Requests,
        letters: Letters,
    ) -> None:
        super().__init__(context)
        self._pool = pool
        self._settler = settler
        self._notes = notes
        self._requests = requests
        self._letters = letters
        self._background = Background(self.consumer.app, "batches-record")

    def new_job(self, batch_task: BatchTask, run: Run, items: list[Item]) -> BatchJob:
        batch = Batch(uuid(), self.consumer.hostname, items)
        batch.ids = [delivery.id for delivery in run.deliveries]
        batch.events = events.enabled(self.consumer, batch_task.task)
        batch.fast_path = self.settings.fast_path
        batch.measure = not has_provider()
        if has_opentelemetry():
            with contextlib.suppress(Exception):  # the pool will say what is wrong with it
                sent = published_at(run.deliveries[0].message.parts())
                batch.lag = sent and max(time.time() - sent, 0)
        job = BatchJob(batch_task.task, batch.id, run.deliveries, batch_task, batch, run)
        batch.report_early = self._on_early if self._pool.in_process else early.send
        self._pool.add(job)
        return job

    def hear_early_outcomes(self) -> None:
        """Take what the prefork processes have sent."""
        for batch_id, outcomes in early.receive() if not self._pool.in_process else ():
            self._end_early(batch_id, outcomes)

    def _on_early(self, batch_id: str, outcomes: dict[int, Outcome]) -> None:
        self.loop.call(self._end_early, batch_id, outcomes)
        if self.loop.is_current:  # on the solo pool, the next tick comes after the body
            self._settler.send_early_acks()

    def _end_early(self, batch_id: str, outcomes: dict[int, Outcome]) -> None:
        job = next((job for job in self._pool.jobs if job.id == batch_id), None)
        if not isinstance(job, BatchJob) or job.recording:
            return
        taken = self.engine.end_early(job.batch_task.queue, job.run, outcomes)
        given = [outcomes[position] for position in taken]
        job.early.update(zip(taken, given, strict=True))
        report = Report(given, time.monotonic() - job.began)
        self._announce_outcomes(job, list(taken.values()), report)

    def accepted(self, job: BatchJob, pid: int) -> None:
        if not self._pool.accept(job, pid):
            return
        job.run.accepted = True
        self.engine.limit_rate(job.batch_task.queue, job.run)
        first_runs = sum(delivery.started is None for delivery in job.deliveries)
        started = self.engine.start(job.deliveries, ack=not job.batch_task.options.acks_late)
        state.total_count[job.task.name] += first_runs
        state.all_total_count[0] += first_runs
        if events.enabled(self.consumer, job.task):
            events.started(self.consumer, started, job.id)

    def returned(self, job: BatchJob, result: Any) -> None:
        """Take whatever a pool passes to a callback."""
        if not isinstance(result, Report):
            error = exception_in(result)
            if not isinstance(error, Exception):  # an exit, or a green pool's word for a kill
                error = WorkerLostError(f"Worker exited prematurely: {error!r}")
            self.died(job, error)
        elif not job.recording:
            job.run.health = result.health
            if result.pause:  # even if it has left no request to wait
                self.engine.pause_key(job.batch_task.queue, job.run.key, result.pause)
            self._conclude(job, result)

    def died(self, job: BatchJob, error: Exception) -> None:
        """See to a run that timed out or lost its process, and so has recorded nothing."""
        self.hear_early_outcomes()
        if job.recording or job not in self._pool:
            return
        status = Status.TIMED_OUT if isinstance(error, TimeLimitExceeded) else Status.FAILED
        status = Status.CRASHED if isinstance(error, WorkerLostError) else status
        if status is Status.CRASHED and self._pool.returns_lost_run(job):
            self._pool.abort(job)  # the shutdown hands back all that is not in the pool
        elif terminating():  # killed by a cold shutdown, not by its own doing
            self._pool.cancel(job)
        else:
            wanted = self.engine.died(job.batch_task.queue, job.run, status, error)
            job.batch.final = not (job.run.verdict and job.run.verdict.action is Action.REQUEUE)
            self._record(job, wanted, error)

    def record_failed(self, batch_task: BatchTask, run: Run, outcomes: list[Outcome]) -> None:
        """Fail the requests that could not be given to the pool."""
        self._notes.write()
        items = [(each.message.decode, each.message.data) for each in run.deliveries]
        self._record(self.new_job(batch_task, run, items), outcomes, None)

    def _record(self, job: BatchJob, wanted: Sequence[Outcome], error: Exception | None) -> None:
        """Record outcomes on another thread. The job stays in the pool's list until that ends."""
        job.recording = True
        job.grace = None
        self._pool.release(job)
        runtime = time.monotonic() - job.began
        began = job.began if job.run.ran and not self._pool.in_process else None

        def record() -> None:
            report = Report([Outcome(Status.UNRECORDED)] * len(wanted), runtime)
            try:
                lock = self._background.lock
                ending = record_unfinished(job.task, job.batch, wanted, lock, error, began)
                ending.health = job.run.health
                report = report_of(ending, job.task, job.batch, runtime)
            finally:
                self.loop.post(self._conclude, job, report)

        self._background.call(record)

    def _conclude(self, job: BatchJob, report: Report) -> None:
        if not self._pool.end(job):
            return
        job.batch.withdrawals.close()
        queue = job.batch_task.queue
        for position in job.early:
            report.outcomes[position] = WITHDRAWN
        by_status = self._announce_outcomes(job, job.deliveries, report)
        with_events = events.enabled(self.consumer, job.task)
        # A ``Request`` sends its own event when it is rejected.
        silent = (
            {d for d in job.deliveries if d.claimed and not d.request} if with_events else set()
        )
        before = queue.schedule.condition(job.run.key)

        by_action = self.engine.end(queue, job.run, report.outcomes, _error_of(report))

        for action in (Action.REJECT, Action.REQUEUE) if silent else ():
            rejected = filter(silent.__contains__, by_action.get(action, ()))
            events.rejected(self.consumer, rejected, requeue=action is Action.REQUEUE)
        if not job.run.ran:
            return
        _log_outage(job, before, report.cause)
        if job.early:
            outcomes = [job.early.get(n, each) for n, each in enumerate(report.outcomes)]
            by_status = group_by_status(job.deliveries, outcomes)
        announce = partial(self._announce_batch, job, report.runtime, by_status)
        if Action.DEAD_LETTER in by_action:
            self._settler.after_letters(queue.name, announce)
        else:
            announce()

    def _announce_outcomes(
        self, job: BatchJob, deliveries: list[Delivery], report: Report
    ) -> dict[Status, list[Delivery]]:
        by_status = group_by_status(deliveries, report.outcomes)
        counts = {status: len(group) for status, group in by_status.items()}
        if job.early and deliveries is job.deliveries:  # those have been counted
            counts = Counter(counts) - Counter({Status.WITHDRAWN: len(job.early)})
        job.batch_task.outcomes.update(counts)
        self._letters.watch(job.batch_task)
        if not job.batch.measure:
            count_requests(job.task.name, counts)
        pairs = partial(zip, deliveries, report.outcomes, strict=True)
        if events.enabled(self.consumer, job.task):
            events.ended(self.consumer, pairs(), report.runtime, job.id if job.run.ran else None)
        for delivery, outcome in pairs() if Status.INVALID in by_status else ():
            if outcome.status is Status.INVALID:
                self._requests.announce_malformed(delivery, outcome.value)
        return by_status

    def _announce_batch(
        self, job: BatchJob, runtime: float, by_status: dict[Status, list[Delivery]]
    ) -> None:
        batch_task = job.batch_task
        batch = job.batch
        size = len(job.run.flush.items)
        if not batch.measure:
            measure_batch(batch_task.name, batch, size, runtime)
        batch_task.reasons[batch.reason] += 1
        batch_task.flushed += size
        if logger.isEnabledFor(logging.INFO):
            logger.info(
                "Batch %s[%s]: size %d, flushed by %s, waited %.3fs, ran %.3fs: %s",
                *(
                    batch_task.name,
                    batch.id,
                    len(job.deliveries),
                    batch.reason,
                    batch.wait,
                    runtime,
                ),
                ", ".join(f"{len(group)} {status.value}" for status, group in by_status.items()),
            )
        if Status.UNANSWERED in by_status and batch_task.first_time("unanswered"):
            logger.warning(
                "%s[%s] is part of a chain, chord or link, which will wait for ever: the body gave "
                "it no outcome. Call request.succeed().",
                *(batch_task.name, by_status[Status.UNANSWERED][0].id),
            )


def _log_outage(job: BatchJob, before: Condition, cause: str | None) -> None:
    """Say what a run has changed. The key is left out, for it is an argument."""
    after = job.batch_task.queue.schedule.condition(job.run.key)
    is_whole_task = job.run.key is None or Condition.TASK_PAUSED in (before, after)
    where = f" in {job.deliveries[0].queue}" if job.batch_task.options.partitions else ""
    who = job.task.name if is_whole_task else f"A key of {job.task.name}{where}"
    if after > before and after is Condition.KEPT:
        text = "%s: nothing of a batch passes, so it is kept for up to %gs. The cause is %s"
        logger.warning(text, who, job.batch_task.options.max_outage, cause)
    elif after > before:
        text = "%s has an outage, and is paused until one request passes. The cause is %s"
        logger.warning(text, who, cause)
    elif after < before:
        logger.warning("%s: the outage is over", who)


def _error_of(report: Report) -> Outcome | None:
    """Return how a request that is kept has failed."""
    if not report.error:
        return None
    try:
        return Outcome(Status.FAILED, pickle.loads(report.error))
    except Exception:  # its class may be known only in the pool
        return Outcome(Status.FAILED, RuntimeError(shorten(report.cause or "")))
