"""From the end of a batch's run, whatever it was, to a verdict for each delivery."""

from __future__ import annotations

import logging
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from celery.exceptions import TimeLimitExceeded, WorkerLostError
from celery.worker import state

from .. import compat, telemetry, trace
from ..core.inflight import Delivery, Event, State, Verdict
from ..core.isolation import Search
from ..outcomes import Recorder
from ..wire import Batch, Ending, Fate, Report, body_failed
from . import events
from .jobs import Job, Jobs
from .lane import Lane
from .messages import Messages
from .settlement import Settlement
from .shared import Shared
from .slots import Slots

logger = logging.getLogger(__name__)

#: The other fates are acked.
_VERDICTS = {
    Fate.REJECTED: Verdict.REJECT,
    Fate.REQUEUED: Verdict.REQUEUE,
    Fate.UNRECORDED: Verdict.REQUEUE,
}


@dataclass
class BatchRun:
    lane: Lane
    job: Job
    batch: Batch
    search: Search[Delivery] | None
    began: float = field(default_factory=time.monotonic)


@dataclass
class Endings:
    shared: Shared
    settlement: Settlement
    messages: Messages
    jobs: Jobs
    slots: Slots

    def accepted(self, run: BatchRun, pid: int) -> None:
        shared, task = self.shared, run.lane.task
        started = self.jobs.start(run.job, pid)
        if not task.acks_late:
            self.settlement.settle_through_requests(started, Verdict.ACK)
        if run.search is None:
            state.total_count[task.name] += len(started)
            state.all_total_count[0] += len(started)
        if events.enabled(shared.consumer, task):
            events.started(shared.consumer, started)

    def returned(self, run: BatchRun, result: Any) -> None:
        """Take whatever a pool passes to a callback."""
        if isinstance(result, Report):
            if self.jobs.end(run.job):
                self._conclude(run, result, _on_failure(run.lane.task, "failure"))
            return
        error = compat.exception_in(result)
        if not isinstance(error, Exception):  # an exit, or a green pool's word for a kill
            error = WorkerLostError(f"Worker exited prematurely: {error!r}")
        self.crashed(run, error)

    def aborted(self, run: BatchRun) -> None:
        run.batch.withdrawals.close()
        run.lane.resume(run.search)

    def crashed(self, run: BatchRun, error: Exception) -> None:
        """Give each request what Celery gives a task that timed out or lost its process."""
        task = run.lane.task
        if isinstance(error, WorkerLostError) and self.shared.returns_lost_run(task):
            self.jobs.abort(run.job)  # the shutdown hands back all that is not in the pool
            return
        if compat.terminating():  # killed by a cold shutdown, not by its own doing
            self.jobs.recall(run.job)
            return
        withdrawn = run.batch.withdrawals.read()
        if not self.jobs.end(run.job):
            return
        timeout, lost = isinstance(error, TimeLimitExceeded), isinstance(error, WorkerLostError)
        on_failure = _on_failure(task, "timeout" if timeout else "failure")
        may_requeue = task.acks_late and not self._is_isolated(run)
        if timeout and may_requeue and on_failure is Verdict.REJECT and compat.TIMEOUT_REQUEUES:
            on_failure = Verdict.REQUEUE
        recorder = Recorder(task)
        requests = []

        def ending_of(position: int, delivery: Delivery) -> Ending:
            if position in withdrawn or delivery.state is State.DONE:
                return trace.WITHDRAWN
            try:
                request = self.messages.simple_of(delivery)
            except Exception as exc:
                return Ending(Fate.INVALID, exc)
            requests.append(request)
            if recorder.has_succeeded(request):
                return Ending(Fate.SUCCEEDED)
            if run.batch.split:
                return Ending(Fate.SUSPECTED)
            if lost and getattr(task, "retry_on_worker_lost", False):
                request.retry(error)
            elif lost and may_requeue and task.reject_on_worker_lost:
                return Ending(Fate.REQUEUED)
            else:
                request.fail(error)
            return recorder.record([request])[0]

        pairs = list(enumerate(run.job.deliveries))
        endings = [trace.as_text(ending_of(*pair), task, events=True) for pair in pairs]
        failed = [d.id for n, d in pairs if endings[n].fate is Fate.FAILED]
        self._conclude(run, Report(endings, time.monotonic() - run.began), on_failure)
        if not self.slots.in_process:  # the process has taken its span and metrics with it
            with telemetry.observe(task, run.batch, requests, run.began) as observe:
                observe(error, endings)
        trace.announce_failure(task, run.job.id, (requests,), error, failed)

    def fail_unrun(self, lane: Lane, deliveries: list[Delivery], error: Exception) -> None:
        """Fail requests that never reached the pool."""
        recorder = Recorder(lane.task)
        requests = [self.messages.simple_of(delivery) for delivery in deliveries]
        for request in requests:
            request.fail(error)
        endings = [trace.as_text(e, lane.task, events=True) for e in recorder.record(requests)]
        self._settle(lane, deliveries, Report(endings, 0), _on_failure(lane.task, "failure"))

    def _is_isolated(self, run: BatchRun) -> bool:
        """Say whether the run was of one request, which has shown that it would do the same again.

        One that merely came alone gets a second run, for the cause may not have been its own.
        """
        first, *others = run.job.deliveries
        if others or not run.lane.options.isolate_failures:
            return False
        if run.search is not None or first.id in run.lane.lone_suspects:
            return True
        run.lane.lone_suspects.append(first.id)
        return any(request.redelivered for request in self.messages.readable([first]))

    def _conclude(self, run: BatchRun, report: Report, on_failure: Verdict) -> None:
        lane, batch, deliveries = run.lane, run.batch, run.job.deliveries
        batch.withdrawals.close()
        by_fate = self._settle(lane, deliveries, report, on_failure)

        search, suspects = run.search, by_fate.get(Fate.SUSPECTED, [])
        if suspects and search is None:
            search = Search(len(deliveries))
        if search is not None:
            suspects = self.shared.registry.move(suspects, Event.SPLIT)
            search.record(body_failed(by_fate.keys()), suspects)
            lane.resume(search)

        lane.reasons[batch.reason] += 1
        lane.flushed += len(deliveries)
        if logger.isEnabledFor(logging.INFO):
            fates = Counter(ending.fate.value for ending in report.endings)
            logger.info(
                "Batch %s[%s]: size %d, flushed by %s, waited %.3fs, ran %.3fs: %s",
                *(lane.task.name, batch.id, len(deliveries), batch.reason),
                *(batch.wait, report.runtime),
                ", ".join(f"{count} {fate}" for fate, count in fates.items()),
            )

    def _settle(
        self, lane: Lane, deliveries: list[Delivery], report: Report, on_failure: Verdict
    ) -> dict[Fate, list[Delivery]]:
        consumer = self.shared.consumer
        by_fate: dict[Fate, list[Delivery]] = {}
        for delivery, ending in zip(deliveries, report.endings, strict=True):
            if ending.fate is Fate.INVALID:
                self.messages.reject_malformed(delivery, ending.value)
            else:
                by_fate.setdefault(ending.fate, []).append(delivery)

        if reporting := events.enabled(consumer, lane.task):
            for delivery, ending in zip(deliveries, report.endings, strict=True):
                events.ended(consumer, delivery, ending, report.runtime)
        for fate, group in by_fate.items():
            if fate is not Fate.SUSPECTED:
                verdict = on_failure if fate is Fate.FAILED else _VERDICTS.get(fate, Verdict.ACK)
                if reporting and verdict is not Verdict.ACK:
                    events.rejected(consumer, group, requeue=verdict is Verdict.REQUEUE)
                if fate is Fate.UNRECORDED:
                    self.settlement.requeue_unrecorded(group)
                else:
                    self.settlement.settle_through_requests(group, verdict)

        lane.rest(time.monotonic(), needed=Fate.UNRECORDED in by_fate)
        if Fate.UNANSWERED in by_fate and lane.first_time("unanswered"):
            logger.warning(
                "%s[%s] is part of a chain, chord or link, which will wait for ever: the body gave "
                "it no outcome. Call request.succeed().",
                lane.task.name,
                by_fate[Fate.UNANSWERED][0].id,
            )
        return by_fate


def _on_failure(task: Any, kind: str) -> Verdict:
    return Verdict.ACK if compat.acks_on(task, kind) else Verdict.REJECT
