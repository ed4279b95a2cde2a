"""Carry out the engine's commands: from a batch that is due into a free pool slot."""

import logging
import pickle
import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from celery.exceptions import TimeLimitExceeded
from celery.worker import state

from ..compat.types import Controller, Task, WorkerRequest
from ..core.chunks import chunks
from ..core.engine import Claim, Record, is_held
from ..core.flush import Flush, Reason, members, only
from ..core.policy import Outcome, Status
from ..core.registry import Delivery, Event, State
from ..core.schedule import Run
from ..message import Item, as_parts, parts_of_request
from ..run.batch import run_in_pool
from ..run.protocol import Withdrawals
from .context import Context, Part
from .leases import Leases
from .loop import TICK
from .notes import Notes
from .pool import Pool
from .receive import Receiver
from .report import BatchJob, Reporter
from .requests import Requests, may_be_revoked
from .settle import Settler
from .tasks import BatchTask

logger = logging.getLogger(__name__)


class Dispatcher(Part):
    def __init__(
        self,
        context: Context,
        pool: Pool,
        settler: Settler,
        notes: Notes,
        requests: Requests,
        receiver: Receiver,
        leases: Leases,
        reporter: Reporter,
    ) -> None:
        super().__init__(context)
        self._pool = pool
        self._settler = settler
        self._notes = notes
        self._requests = requests
        self._receiver = receiver
        self._leases = leases
        self._reporter = reporter
        #: The batch that an override of ``flush`` is looking at.
        self._offered: Flush[Delivery] | None = None
        self._submitted = 0

    def dispatch(self) -> None:
        """Claim a slot for each task that has a batch due, and use those that are free."""
        pool = self._pool
        while True:
            for command in self.engine.look(self._is_idle):
                batch_task = self.tasks.batches[command.queue.name]
                if isinstance(command, Claim):
                    pool.claim(partial(self._start, batch_task))
                elif isinstance(command, Record):
                    self._reporter.record_failed(batch_task, command.run, command.outcomes)
                else:
                    self._launch_alone(batch_task, command.run)
            pool.resume_put_off()
            if pool.autoscales:
                running = sum(isinstance(job, BatchJob) for job in pool.jobs)
                due = (queue.backlog() for queue in self.engine.queues.values() if queue.claiming)
                pool.show_demand(running + sum(due))
            if not pool.grant():
                return
            if pool.inline:  # it has run, so hear the broker before the next
                self.loop.wake()
                return

    def _is_idle(self) -> bool:
        # A crash before the ack of a message that has been copied would leave both.
        return self._pool.is_idle() and not (self._settler.calls or self.settlement.owed)

    def _start(self, batch_task: BatchTask) -> bool:
        """Form a batch for a free slot, and say whether that was used."""
        before = self._submitted
        self._obey_rate_limit(batch_task)
        if run := self.engine.take(batch_task.queue):
            self._launch(batch_task, run)
        return self._submitted > before

    def _obey_rate_limit(self, batch_task: BatchTask) -> None:
        queue = batch_task.queue
        bucket = not self.consumer.disable_rate_limits and self.consumer.task_buckets[queue.name]
        now = time.monotonic()
        if bucket and queue.next_flush() <= now and not bucket.can_consume(1):
            # It is soon asked again, for remote control may change the limit.
            queue.not_before = time.monotonic() + min(max(bucket.expected_time(1), 0.001), TICK)

    def _launch(self, batch_task: BatchTask, run: Run) -> None:
        self._drop_unwanted(members(run.flush), run.began)
        if batch_task.own_flush and run.search is None:
            run.flush = only(run.flush, is_held)
            if run.flush.items and run.flush.items[0].started is None:
                self._offer(batch_task, run)
                return
        self._submit(batch_task, run)

    def _launch_alone(self, batch_task: BatchTask, run: Run) -> None:
        (delivery,) = run.flush.items
        logger.warning(
            "%s[%s] may have killed its worker, and runs alone", delivery.task, delivery.id
        )
        self.history.write_ahead([delivery], alone=True)
        self._notes.write()
        if place := self._receiver.classify(batch_task, delivery, delivery.message.parts()):
            delivery.key = run.key = place.key
        self.history.remember([delivery])
        self._launch(batch_task, run)

    def _drop_unwanted(self, deliveries: list[Delivery], now: float) -> None:
        """Let go of those whose lease is lost, and of those that are revoked or have expired."""
        self._leases.verify([delivery for delivery in deliveries if delivery.lease_ends <= now])
        wall = time.time()
        any_revoked = bool(state.revoked)
        for d in deliveries:
            is_unusual = any_revoked or d.request or d.stamped or d.expires <= wall
            if is_unusual and is_held(d) and may_be_revoked(d):
                self._requests.is_revoked(d)

    def _submit(self, batch_task: BatchTask, run: Run) -> Any:
        task = batch_task.task
        queue = batch_task.queue
        items = self._items(batch_task, members(run.flush))
        if not self.engine.submit(queue, run):
            return None
        self._notes.write()
        job = self._reporter.new_job(batch_task, run, list(map(items.__getitem__, run.deliveries)))
        job.grace = self._pool.grace(queue.name)
        job.batch.withdrawals = Withdrawals(None if self._pool.in_process else job.id)
        job.batch.plan(queue, run)
        job.batch.fill = len(run.flush.items) / batch_task.options.flush_every
        if len(queue.schedule.running) > 1:
            self._warn_of_overlap(batch_task)
        hard, soft = _time_limits(task, self.consumer.controller, run.flush.items)
        returned = partial(self.loop.post, self._reporter.returned, job)
        try:
            job.handle = self._pool.submit(
                job,
                run_in_pool,
                args=(task, job.batch),
                accept_callback=partial(self._on_accepted, job),
                callback=returned,
                error_callback=returned,
                timeout_callback=partial(self._on_timeout, job),
                timeout=hard,
                soft_timeout=soft,
                correlation_id=job.id,
            )
        except Exception as exc:
            logger.exception("The pool would not take batch %s[%s]", task.name, job.id)
            self._reporter.died(job, exc)
            return None
        self._submitted += 1
        return job.handle

    def _items(self, batch_task: BatchTask, deliveries: list[Delivery]) -> dict[Delivery, Item]:
        """Return what the pool is given for each delivery that can be sent there."""
        items: dict[Delivery, Item] = {}
        in_process = self._pool.in_process
        for delivery in deliveries:
            message = delivery.message
            if not (delivery.request or (message.kombu and not in_process)):
                items[delivery] = message.decode, message.data
                continue
            parts = parts_of_request(delivery.request) if delivery.request else message.parts()
            # A failed run may have changed the arguments that isolation gives to the next.
            if in_process and not batch_task.options.isolate_failures:
                items[delivery] = as_parts, parts
                continue
            try:  # left to the pool, it could not tell which one is to blame
                items[delivery] = pickle.loads, pickle.dumps(parts, pickle.HIGHEST_PROTOCOL)
            except Exception as exc:
                if is_held(delivery):
                    self._requests.reject_malformed(delivery, exc)
        return items

    def _warn_of_overlap(self, batch_task: BatchTask) -> None:
        options = batch_task.options
        prefetch = self.consumer.initial_prefetch_count
        is_new = self.engine.budget.automatic and 0 < prefetch < 2 * options.flush_every
        is_limited = options.max_batches or options.max_batches_per_key
        if is_new and not is_limited and batch_task.first_time("overlap"):
            logger.warning(
                "Batches of %s are running at the same time, though Celery's prefetch of %d could "
                "not fill two of %d. If they must not overlap, set max_batches=1. Any value of "
                "max_batches ends this warning.",
                *(batch_task.name, prefetch, options.flush_every),
            )

    def _on_accepted(self, job: BatchJob, pid: int, time_accepted: float) -> None:
        if self._pool.inline:  # the next tick comes after the body
            self._reporter.accepted(job, pid)
            self._settler.send_early_acks()
        else:
            self.loop.post(self._reporter.accepted, job, pid)

    def _on_timeout(self, job: BatchJob, soft: bool, timeout: float) -> None:
        text = "%s time limit (%ss) exceeded for %s[%s]"
        logger.warning(text, "Soft" if soft else "Hard", timeout, job.task.name, job.id)
        if not soft:
            self.loop.post(self._reporter.died, job, TimeLimitExceeded(timeout))

    # A task whose class overrides ``flush``

    def flush(self, batch_task: BatchTask, requests: Collection[WorkerRequest]) -> Any:
        """Do ``Batches.flush``. An override may call it at any time, and from any thread."""
        if not self.loop.is_current:
            self.loop.post(self.flush, batch_task, list(requests))
            return None
        offered = self._offered or Flush([], Reason.INTERVAL, 0)
        held = list(filter(is_held, dict.fromkeys(map(self._delivery_of, requests))))
        handle = None
        for part in chunks(held, batch_task.options.flush_every):
            run = Run(replace(offered, items=list(part)), part[0].key)
            batch_task.queue.schedule.start(run, time.monotonic())
            handle = self._submit(batch_task, run)
        return handle

    def _delivery_of(self, request: WorkerRequest) -> Delivery:
        delivery: Delivery = request.batches_delivery
        if delivery.state is State.DONE and request.acknowledged and delivery.started is None:
            # The override has acked it early. That ended the delivery, but the work is to run.
            delivery = replace(delivery, state=State.HELD, request=request)
            request.batches_delivery = delivery
            self.registry.add(delivery)
        return delivery

    def _offer(self, batch_task: BatchTask, run: Run) -> None:
        self.engine.abort(batch_task.queue, run)  # what the override passes on is a run of its own
        self._offered = flush = run.flush
        try:
            for delivery in flush.items:
                delivery.request = self._requests.celery_request(delivery)
            batch_task.task.flush([delivery.request for delivery in flush.items])
        except Exception as exc:
            logger.exception("%s.flush() raised", batch_task.name)
            for delivery in list(filter(is_held, members(flush))):
                self._requests.fail(delivery, Outcome(Status.FAILED, exc))
        finally:
            self._offered = None
        newest = set(flush.items)  # where it has not run one, the next newest runs
        left = only(flush, lambda delivery: is_held(delivery) and delivery not in newest)
        if again := self.registry.move(members(left), Event.RERUN):
            batch_task.queue.schedule.repeat(Run(left, run.key), set(again))
        count = sum(map(is_held, flush.items))
        if count and batch_task.first_time("kept"):
            logger.warning(
                "%s.flush() neither ran nor acked %d requests. They stay unacked until it does, "
                "or the worker reconnects or stops.",
                *(batch_task.name, count),
            )


def _time_limits(
    task: Task, worker: Controller, deliveries: Sequence[Delivery]
) -> list[float | None]:
    """Return the hard and soft limit: of each, the most generous that any request has."""
    given = {delivery.time_limits for delivery in deliveries}
    limits = []
    for place, name in enumerate(("time_limit", "soft_time_limit")):
        default = getattr(task, name) or getattr(worker, name)
        each = [(pair and pair[place]) or default for pair in given]
        limits.append(max(each) if all(each) else None)
    return limits
