"""Celery's pool: the claims for its slots, and our jobs, each of which ends exactly once."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from celery.concurrency import solo, thread
from celery.exceptions import WorkerLostError, WorkerShutdown, WorkerTerminate
from celery.worker import state

from ..compat import hooks
from ..compat import pool as pools
from ..compat.consumer import stopping
from ..compat.types import Task, TaskPool, WorkerRequest
from ..core.engine import Engine
from ..core.registry import GONE, IN_POOL, Delivery
from ..core.slots import PoolKind, Slots
from ..run.batch import exception_info
from ..run.stop_signals import expect_signal, run_protected
from .context import Context, Part
from .settle import Settler

logger = logging.getLogger(__name__)

#: Uses a slot, and says whether it did.
Claim = Callable[[], bool]


@dataclass(eq=False)
class Job:
    task: Task
    id: str
    deliveries: list[Delivery]
    #: How long a warm shutdown lets it go on, if it may be handed back.
    grace: float | None = field(default=None, init=False)
    #: What the pool returned for it. That refers back to the job, so it goes when the job ends.
    handle: Any = field(default=None, init=False)
    pid: int | None = field(default=None, init=False)
    #: It has left the pool, or never entered it, and its outcomes are being recorded.
    recording: bool = field(default=False, init=False)

    @property
    def live(self) -> list[Delivery]:
        return [delivery for delivery in self.deliveries if delivery.state in IN_POOL]

    def withdraw(self, positions: list[int]) -> None:
        """Make the run drop the outcomes of these deliveries."""

    def on_abort(self, engine: Engine) -> None:
        """Tell the engine that the job has ended without a word from the pool."""

    def adapt(self, target: Any, args: Any, options: dict[str, Any]) -> tuple[Any, Any]:
        """Change, if need be, what the pool is about to be given."""
        return target, args


class Pool(Part):
    def __init__(self, context: Context, settler: Settler) -> None:
        super().__init__(context)
        consumer = self.consumer
        self._settler = settler
        self._pool = pool = consumer.pool
        self._slots: Slots[Claim] = Slots(_kind_of(pool))
        self.inline = self._slots.kind is PoolKind.SOLO
        self.in_process = self._slots.kind is not PoolKind.PREFORK
        self.autoscales = bool(getattr(consumer.controller, "autoscaler", None))
        # On prefork, ordinary tasks queue for this.
        self._semaphore = consumer.controller.semaphore if pool.uses_semaphore else None
        self._jobs: dict[Job, None] = {}
        self._submitting: Job | None = None
        self._demand: list[_Demand] = []
        #: While one run is to have the worker to itself: the ordinary tasks that wait for that.
        self._put_off: dict[WorkerRequest, Callable[[], None]] = {}
        self._next_look = 0.0
        self._next_widening = 0.0
        pools.mend(consumer)
        hooks.POOL_APPLY.wrap(pool, self._apply)
        if pool.uses_semaphore:
            hooks.POOL_TERMINATE.wrap(pool, _terminate)

    # Slots

    @property
    def most_slots(self) -> int:
        """How many the pool may come to have."""
        return int(self.consumer.controller.max_concurrency or pools.pool_size(self._pool) or 1)

    def is_busy(self) -> bool:
        return bool(self._jobs or self._slots.claims)

    def runs_in_consumer(self) -> bool:
        """Say whether a task is running that can keep the consumer's thread from its turn."""
        return self._slots.kind in (PoolKind.SOLO, PoolKind.GREEN) and bool(self._slots.in_use)

    @property
    def is_reserved(self) -> bool:
        return self.engine.last_chances.reserved

    def put_off(self, request: WorkerRequest, resume: Callable[[], None]) -> None:
        self._put_off[request] = resume

    def resume_put_off(self) -> None:
        while self._put_off and not self.is_reserved:
            self._put_off.pop(next(iter(self._put_off)))()

    def is_idle(self) -> bool:
        """Say whether nothing runs, or is about to, whoever's task it is."""
        ordinary = {*state.reserved_requests, *state.active_requests}
        ordinary.difference_update(self._demand, self._put_off)
        return not (ordinary or self.is_busy() or self._slots.in_use)

    def must_claim(self) -> bool:
        """Say whether a task that is not ours has to wait its turn for a slot."""
        return self._slots.must_claim(pools.pool_size(self._pool), len(self.registry) > 0)

    def claim(self, claim: Claim) -> None:
        if self._semaphore:
            self._semaphore.acquire(self._queue, claim)
        else:
            self._queue(claim)

    def grant(self) -> bool:
        """Grant the first claim if there is a slot for it."""
        # Also on prefork: its semaphore is refilled by a reconnect and by each replaced process.
        signalled = stopping() and not self.loop.stopping  # until the shutdown says what may run
        if signalled or not (claim := self._slots.grant(pools.pool_size(self._pool))):
            return False
        used = False
        try:
            used = claim()
        finally:
            if self._semaphore and not used:
                self._semaphore.release()
        return True

    def clear_claims(self) -> None:
        """Celery does the same with its own when the connection is lost."""
        self._slots.claims.clear()
        self._put_off.clear()
        self.engine.drop_claims()
        if self._semaphore:
            pools.forget_waiting_tasks(self._semaphore)

    def show_demand(self, batches: int) -> None:
        """Show batches to Celery's autoscaler, which sizes the pool by ``reserved_requests``."""
        batches = min(batches, self.most_slots)
        before = len(self._demand)
        self._demand[batches:] = []
        self._demand += [_Demand() for _ in range(batches - before)]
        state.reserved_requests.update(self._demand)  # a weak set, which a reconnect clears
        for callback in self.consumer.on_task_message if batches > before else ():
            if getattr(callback, "__self__", None) is self.consumer.controller.autoscaler:
                callback(self._demand[-1])

    def _queue(self, claim: Claim) -> None:
        self._slots.claims.append(claim)
        self.loop.wake()

    # Jobs

    @property
    def jobs(self) -> list[Job]:
        return list(self._jobs)

    def __contains__(self, job: Job) -> bool:
        return job in self._jobs

    def add(self, job: Job) -> None:
        self._jobs[job] = None

    def grace(self, name: str) -> float | None:
        """Return how long a warm shutdown lets a task's run go on, if it may hand that back."""
        options = self.tasks.options[name]
        can_return = self.tasks[name].acks_late or self.settlement.traits.takes_copies
        returns = options.reschedule_on_shutdown and self.connector.broker.hands_back and can_return
        return options.shutdown_grace if returns else None

    def submit(self, job: Job, target: Callable[..., Any], **options: Any) -> Any:
        return self.submit_through(job, lambda pool: pool.apply_async(target, **options))

    def submit_through(self, job: Job, apply: Callable[[Any], Any]) -> Any:
        """Call a function that gives Celery's pool the job."""
        self._submitting = job
        try:
            return apply(self._pool)
        finally:
            self._submitting = None

    def accept(self, job: Job, pid: int) -> bool:
        """Note which process has a job, and say whether that is news."""
        if job not in self._jobs or job.pid is not None:
            return False
        job.pid = pid
        return True

    def release(self, job: Job) -> None:
        """Note that a job no longer has a slot."""
        job.handle = None
        self._slots.in_use.discard(job)

    def end(self, job: Job) -> bool:
        """Strike a job off, and say whether it was still there. The caller tells the engine."""
        if job not in self._jobs:
            return False
        del self._jobs[job]
        self.release(job)
        return True

    def abort(self, job: Job) -> list[Delivery]:
        """End a job early, and return the deliveries that are left for the caller to settle."""
        live = job.live
        handle = job.handle
        if self.end(job):
            self.withdraw(job, job.deliveries)
            try:
                if not job.recording:
                    pools.kill_job(self._pool, handle, job.pid)
            except Exception:
                logger.exception("Could not end %s[%s]", job.task.name, job.id)
            job.on_abort(self.engine)
        return live

    def cancel(self, job: Job) -> None:
        """End a job that is not to blame for it, and return what has not been acked."""
        live = self.abort(job)
        self._settler.hand_back([delivery for delivery in live if delivery.returnable])
        self.settlement.forget([delivery for delivery in live if delivery.state not in GONE])

    def withdraw(self, job: Job, deliveries: list[Delivery]) -> None:
        chosen = set(deliveries)
        try:
            job.withdraw([n for n, delivery in enumerate(job.deliveries) if delivery in chosen])
        except OSError as exc:
            logger.warning("%s[%s] may still store an outcome: %r", job.task.name, job.id, exc)

    def returns_lost_run(self, job: Job) -> bool:
        """Say whether a run that loses its process now is handed back, not blamed for that."""
        shutting_down = self.settings.hands_back and (self.loop.stopping or stopping())
        return shutting_down and (job.task.acks_late or job.grace is not None)

    def look_for_dead_processes(self) -> None:
        """The pool often misses a death as it happens, and looks again only every 5 seconds."""
        now = time.monotonic()
        if self._jobs and now >= self._next_look and pools.is_tended_by_event_loop(self._pool):
            self._next_look = now + 0.2
            self._pool.maintain_pool()

    def cancel_dropped(self) -> None:
        """See to the jobs from which the pool will never call back."""
        for job in self.jobs:
            if pools.is_dropped(job.handle):
                logger.warning("The pool has dropped %s[%s]", job.task.name, job.id)
                self.cancel(job)

    def recover(self, flushed: bool) -> None:
        """See to the jobs after a lost connection. One that no process has is never sent."""
        pools.finish_writes(self._pool)  # during the drain nothing flushes the pool
        pools.retrack_processes(self._pool)
        cancels = self.consumer.app.conf.worker_cancel_long_running_tasks_on_connection_loss
        for job in self.jobs:
            is_known = flushed or not pools.is_dropped(job.handle)
            kept = is_known and pools.recover_after_flush(self._pool, job.handle)
            if not kept or (cancels and job.task.acks_late and not job.recording):
                self.cancel(job)

    def _apply(self, on_apply: Any, target: Any, args: Any, kwargs: Any, **options: Any) -> Any:
        """Stand before the pool's own ``on_apply``, for every task."""
        job = self._submitting
        self._submitting = None
        if job:
            target, args = job.adapt(target, args, options)
        if self.in_process:
            return self._apply_here(on_apply, job, partial(target, *args, **kwargs), options)
        if job and self._semaphore is not None and self.settings.hands_back:
            target = partial(run_protected, target)
            _announce_time_limit(options)
        if job and len(job.deliveries) > 1 and time.monotonic() >= self._next_widening:
            self._next_widening = time.monotonic() + 10  # for processes come and go
            pools.widen_pipes(self._pool)
        handle = on_apply(target, args, kwargs, **options)
        if job:
            self._slots.in_use.add(job)
        return handle

    def _apply_here(self, on_apply: Any, job: Job | None, call: Any, options: Any) -> Any:
        """Count the job, for Celery's counts do not outlast a reconnect, and report our errors,
        which only prefork does."""
        token = object()
        slots = self._slots
        accept = options.get("accept_callback")

        def leave(*_: object) -> None:
            slots.in_use.discard(token)
            if slots.claims:
                self.loop.post(lambda: None)

        def run() -> Any:
            try:
                return call()
            except (WorkerShutdown, WorkerTerminate):
                if job:
                    self.loop.post(self.cancel, job)
                raise
            except (Exception, SystemExit, KeyboardInterrupt) as exc:
                if job is None:
                    raise
                lost = WorkerLostError(f"The task exited: {exc!r}")
                return exception_info(exc if isinstance(exc, Exception) else lost)
            finally:
                leave()

        def accepted(*args: Any) -> None:
            try:
                if accept:
                    accept(*args)
            except BaseException:  # then the pool does not run the target
                leave()
                raise

        slots.in_use.add(token)
        handle = on_apply(run, (), {}, **{**options, "accept_callback": accepted})
        if hasattr(handle, "rawlink"):  # a greenlet can be killed before it starts
            handle.rawlink(leave)
        return handle


class _Demand:
    """A batch that runs, or could."""

    id = None

    def info(self, safe: bool = False) -> None:
        return None


def _kind_of(pool: TaskPool) -> PoolKind:
    if isinstance(pool, solo.TaskPool):
        return PoolKind.SOLO
    if isinstance(pool, thread.TaskPool):
        return PoolKind.THREADS
    return PoolKind.GREEN if pool.is_green else PoolKind.PREFORK


def _terminate(terminate_job: Callable[..., None], pid: int, *args: Any) -> None:
    expect_signal(pid)
    terminate_job(pid, *args)


def _announce_time_limit(options: dict[str, Any]) -> None:
    """The pool ends a process at its time limit with a signal that is meant for it."""
    on_accepted = options["accept_callback"]
    on_timeout = options["timeout_callback"]
    pids = []

    def accepted(pid: int, time_accepted: float) -> None:
        pids.append(pid)
        on_accepted(pid, time_accepted)

    def timed_out(soft: bool, timeout: float) -> None:
        if not soft:
            expect_signal(pids[-1])
        on_timeout(soft, timeout)

    options.update(accept_callback=accepted, timeout_callback=timed_out)
