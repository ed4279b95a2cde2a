"""From the buffer into a free pool slot."""

import logging
import pickle
import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from celery import uuid
from celery.exceptions import TimeLimitExceeded
from celery.worker import state

from ..core.chunks import chunks
from ..core.flush import Flush, Reason, members, only
from ..core.registry import Delivery, Event, State
from ..core.schedule import Run
from ..message import Item, as_parts, parts_of_request
from ..request import Outcome, Status
from ..run.batch import run_in_pool
from ..run.protocol import Withdrawals
from .last_chance import LastChances
from .leases import Leases
from .pool import Pool
from .receive import Receiver, may_be_revoked
from .report import BatchJob, Reporter
from .requests import Requests
from .task_queue import Arrival, TaskQueue, TaskTable

logger = logging.getLogger(__name__)


class Dispatcher:
    def __init__(
        self,
        tasks: TaskTable,
        pool: Pool,
        requests: Requests,
        leases: Leases,
        reporter: Reporter,
        receiver: Receiver,
    ) -> None:
        self._tasks, self._pool, self._requests = tasks, pool, requests
        self._leases, self._reporter = leases, reporter
        self._registry, self._loop = pool.registry, pool.loop
        self._settler = pool.settler
        self._history = pool.settler.history
        self._receiver = receiver
        self._last_chances = LastChances(pool, self._launch_alone)
        #: The batch that an override of ``flush`` is looking at.
        self._offered: Flush[Delivery] | None = None
        self._submitted = 0

    def update_budget(self) -> None:
        """Set what each task may hold, and whether it must flush early."""
        connector, held = self._settler.connector, self._registry.ready_bytes
        queues, slots = self._tasks.queues, self._pool.most_slots
        most = connector.host.settings.buffer_bytes
        spare = most - sum(held[name] for name in queues)
        largest = max(queues, key=held.__getitem__) if spare <= 0 else None
        for name, queue in queues.items():
            connector.host.budget.tasks[name] = queue.share(slots, held[name], spare, most)
            stalled = Reason.BROKER if connector.live and connector.live.withholds(name) else None
            queue.buffer.pressure = Reason.MEMORY if name == largest else stalled
            if self._loop.stopping:
                queue.buffer.pressure = Reason.SHUTDOWN

    def dispatch(self, queues: Collection[TaskQueue]) -> None:
        """Claim a slot for each task that has a batch due, and use those that are free."""
        pool = self._pool
        while True:
            now = time.monotonic()
            self.update_budget()
            for queue in queues:
                self._registry.move(queue.schedule.advance(now), Event.DUE)
                if queue.failed:
                    self._reporter.record_failed(queue)
            if not self._loop.stopping:
                self._last_chances.advance(queues, now)
            for queue in () if pool.is_reserved else queues:
                if not queue.claiming and queue.next_flush(now) <= now:
                    queue.claiming = True
                    pool.claim(partial(self._start, queue))
            if pool.autoscales:
                running = sum(isinstance(job, BatchJob) for job in pool.jobs)
                pool.show_demand(running + sum(queue.backlog(now) for queue in queues))
            if not pool.grant():
                return
            if pool.inline:  # it has run, so hear the broker before the next
                self._loop.wake()
                return

    def flush(self, queue: TaskQueue, requests: Collection[Any]) -> Any:
        """Do ``Batches.flush``. An override may call it at any time, and from any thread."""
        if not self._loop.is_current:
            self._loop.post(self.flush, queue, list(requests))
            return None
        offered, handle = self._offered or Flush([], Reason.INTERVAL, 0), None
        held = list(filter(_is_held, dict.fromkeys(map(self._delivery_of, requests))))
        for part in chunks(held, queue.options.flush_every):
            run = Run(only(replace(offered, items=list(part)), _is_held), part[0].key)
            queue.schedule.start(run, time.monotonic())
            handle = self._submit(queue, run)
        return handle

    def _delivery_of(self, request: Any) -> Delivery:
        delivery: Delivery = request.batches_delivery
        if delivery.state is State.DONE and request.acknowledged and delivery.started is None:
            # The override has acked it early. That ended the delivery, but the work is to run.
            delivery = replace(delivery, state=State.HELD, request=request)
            request.batches_delivery = delivery
            self._registry.add(delivery)
        return delivery

    def _start(self, queue: TaskQueue) -> bool:
        """Form a batch for a free slot, and say whether that was used."""
        queue.claiming = False
        before = self._submitted
        if not self._pool.is_reserved and (run := queue.take(time.monotonic())):
            self._launch(queue, run)
        return self._submitted > before

    def _launch(self, queue: TaskQueue, run: Run) -> None:
        self._check(members(run.flush), run.began)
        run.flush = only(run.flush, _is_held)
        items = run.flush.items
        if queue.own_flush and items and run.search is None and items[0].started is None:
            self._offer(queue, run)
        else:
            self._submit(queue, run)

    def _launch_alone(self, queue: TaskQueue, run: Run) -> None:
        (delivery,) = run.flush.items
        self._history.write_ahead([delivery], alone=True, short_of=None)
        self._receiver.classify(queue, Arrival(delivery, delivery.message.parts(), None))
        self._history.remember([delivery])
        run.key = delivery.key
        if delivery in queue.failed:
            queue.schedule.end(run, run.began)
        else:
            self._launch(queue, run)

    def _check(self, deliveries: list[Delivery], now: float) -> None:
        """Take deliveries from the buffer, and let go of those that are not to run after all."""
        self._registry.move(deliveries, Event.TAKE)
        self._leases.verify([delivery for delivery in deliveries if delivery.lease_ends <= now])
        wall, any_revoked = time.time(), bool(state.revoked)
        for d in deliveries:
            unusual = any_revoked or d.request or d.stamped or d.expires <= wall
            if unusual and d.state is State.HELD and may_be_revoked(d, wall):
                self._requests.is_revoked(d)

    def _offer(self, queue: TaskQueue, run: Run) -> None:
        queue.schedule.end(run, run.began)  # what the override passes on is a run of its own
        self._offered = flush = run.flush
        try:
            for delivery in flush.items:
                delivery.request = self._requests.celery_request(delivery)
            queue.task.flush([delivery.request for delivery in flush.items])
        except Exception as exc:
            logger.exception("%s.flush() raised", queue.name)
            kept = filter(_is_held, members(flush))
            failure = Outcome(Status.FAILED, exc)
            queue.failed.update(dict.fromkeys(self._registry.move(kept, Event.SPLIT), failure))
            self._loop.wake()
        finally:
            self._offered = None
        newest = set(flush.items)  # where it has not run one, the next newest runs
        left = only(flush, lambda delivery: _is_held(delivery) and delivery not in newest)
        self._registry.move(members(left), Event.SPLIT)
        if left.items:
            queue.schedule.repeat(Run(left, run.key), set(members(left)))
        count = sum(map(_is_held, flush.items))
        if count and queue.first_time("kept"):
            logger.warning(
                "%s.flush() neither ran nor acked %d requests. They stay unacked until it does, "
                "or the worker reconnects or stops.",
                *(queue.name, count),
            )

    def _submit(self, queue: TaskQueue, run: Run) -> Any:
        pool, task, schedule = self._pool, queue.task, queue.schedule
        items = self._items(queue, members(run.flush))
        if not items:
            schedule.end(run, run.began)
            return None
        run.flush = flush = only(run.flush, items.__contains__)
        id, deliveries = uuid(), list(items)
        batch = self._reporter.new_batch(queue, id, items)
        batch.withdrawals = Withdrawals(None if pool.in_process else id)
        batch.plan(flush, *schedule.leaves_failures_open(run))
        batch.fill = len(flush.items) / queue.options.flush_every
        grace = self._tasks.grace(queue.name)
        job = BatchJob(task, id, deliveries, grace, queue, batch, run, self._history)
        if len(schedule.running) > 1:
            self._warn_of_overlap(queue)
        short_of = None if pool.is_reserved else queue.options.max_crashes
        self._history.write_ahead(deliveries, len(flush.items) == 1, short_of)
        hard, soft = _time_limits(task, self._requests.consumer.controller, flush.items)
        returned = partial(self._loop.post, self._reporter.returned, job)
        pool.add(job)
        try:
            job.handle = pool.submit(
                job,
                run_in_pool,
                args=(task, batch),
                accept_callback=partial(self._on_accepted, job),
                callback=returned,
                error_callback=returned,
                timeout_callback=partial(self._on_timeout, job),
                timeout=hard,
                soft_timeout=soft,
                correlation_id=id,
            )
        except Exception as exc:
            logger.exception("The pool would not take batch %s[%s]", task.name, id)
            self._reporter.died(job, exc)
            return None
        self._submitted += 1
        return job.handle

    def _warn_of_overlap(self, queue: TaskQueue) -> None:
        prefetch, size = self._requests.consumer.initial_prefetch_count, queue.options.flush_every
        limited = queue.options.max_batches or queue.options.max_batches_per_key
        automatic = self._settler.connector.host.budget.automatic
        if automatic and 0 < prefetch < 2 * size and not limited and queue.first_time("overlap"):
            logger.warning(
                "Batches of %s are running at the same time, though Celery's prefetch of %d could "
                "not fill two of %d. If they must not overlap, set max_batches=1. Any value of "
                "max_batches ends this warning.",
                *(queue.name, prefetch, size),
            )

    def _items(self, queue: TaskQueue, deliveries: list[Delivery]) -> dict[Delivery, Item]:
        """Return what the pool is given for each delivery that can be sent there."""
        items: dict[Delivery, Item] = {}
        for delivery in deliveries:
            message, request = delivery.message, delivery.request
            if not (request or (message.kombu and not self._pool.in_process)):
                items[delivery] = message.decode, message.data
                continue
            parts = parts_of_request(request) if request else message.parts()
            # A failed run may have changed the arguments that isolation gives to the next.
            if self._pool.in_process and not queue.options.isolate_failures:
                items[delivery] = as_parts, parts
                continue
            try:  # left to the pool, it could not tell which one is to blame
                items[delivery] = pickle.loads, pickle.dumps(parts, pickle.HIGHEST_PROTOCOL)
            except Exception as exc:
                self._requests.reject_malformed(delivery, exc)
        return items

    def _on_accepted(self, job: BatchJob, pid: int, time_accepted: float) -> None:
        if self._pool.inline:  # the next tick comes after the body
            self._reporter.accepted(job, pid)
            self._settler.send()
        else:
            self._loop.post(self._reporter.accepted, job, pid)

    def _on_timeout(self, job: BatchJob, soft: bool, timeout: float) -> None:
        kind = "Soft" if soft else "Hard"
        logger.warning(
            "%s time limit (%ss) exceeded for %s[%s]", kind, timeout, job.task.name, job.id
        )
        if not soft:
            self._loop.post(self._reporter.died, job, TimeLimitExceeded(timeout))


def _is_held(delivery: Delivery) -> bool:
    return delivery.state is State.HELD


def _time_limits(task: Any, worker: Any, deliveries: Sequence[Delivery]) -> list[float | None]:
    """Return the hard and soft limit: of each, the most generous that any request has."""
    given = {delivery.time_limits for delivery in deliveries}
    limits = []
    for place, name in enumerate(("time_limit", "soft_time_limit")):
        default = getattr(task, name) or getattr(worker, name)
        each = [(pair and pair[place]) or default for pair in given]
        limits.append(max(each) if all(each) else None)
    return limits
