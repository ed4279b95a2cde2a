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

from ..core.buffer import Flush, Reason
from ..core.chunks import chunks
from ..core.inflight import Delivery, Event, State
from ..core.isolation import Search
from ..message import Item, as_parts, parts_of_request
from ..run.batch import run_in_pool
from ..run.protocol import Withdrawals
from .leases import Leases
from .pool import Pool
from .receive import may_be_revoked
from .report import BatchJob, Reporter
from .requests import Requests
from .task_queue import TaskQueue, TaskTable

logger = logging.getLogger(__name__)


class Dispatcher:
    def __init__(
        self, tasks: TaskTable, pool: Pool, requests: Requests, leases: Leases, reporter: Reporter
    ) -> None:
        self._tasks, self._pool, self._requests = tasks, pool, requests
        self._leases, self._reporter = leases, reporter
        self._registry, self._loop = pool.registry, pool.loop
        #: The batch that an override of ``flush`` is looking at.
        self._offered: Flush[Delivery] | None = None
        self._submitted = 0

    def dispatch(self) -> None:
        """Claim a slot for each task that has a batch due, and use those that are free."""
        queues, pool = self._tasks.queues.values(), self._pool
        while True:
            now = time.monotonic()
            for queue in queues:
                self._registry.move(queue.buffer.advance(now), Event.DUE)
                if queue.failed:
                    self._reporter.record_failed(queue)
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
        deliveries = dict.fromkeys(map(self._delivery_of, requests))
        held = [delivery for delivery in deliveries if delivery.state is State.HELD]
        reason, wait = (o.reason, o.wait) if (o := self._offered) else (Reason.INTERVAL, 0)
        handle = None
        for part in chunks(held, queue.options.flush_every):
            handle = self._submit(queue, Flush(list(part), reason, wait))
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
        now, before = time.monotonic(), self._submitted
        if taken := queue.take(now):
            flush, search = taken
            flush.items = self._still_wanted(flush.items, now)
            if queue.own_flush and flush.items and search is None:
                self._offer(queue, flush)
            else:
                self._submit(queue, flush, search)
        return self._submitted > before

    def _still_wanted(self, deliveries: list[Delivery], now: float) -> list[Delivery]:
        self._registry.move(deliveries, Event.TAKE)
        self._leases.verify([delivery for delivery in deliveries if delivery.lease_ends <= now])
        wall, any_revoked = time.time(), bool(state.revoked)
        for d in deliveries:
            unusual = any_revoked or d.request or d.stamped or d.expires <= wall
            if unusual and d.state is State.HELD and may_be_revoked(d, wall):
                self._requests.is_revoked(d)
        return [delivery for delivery in deliveries if delivery.state is State.HELD]

    def _offer(self, queue: TaskQueue, flush: Flush[Delivery]) -> None:
        self._offered = flush
        try:
            for delivery in flush.items:
                delivery.request = self._requests.celery_request(delivery)
            queue.task.flush([delivery.request for delivery in flush.items])
        except Exception as exc:
            logger.exception("%s.flush() raised", queue.name)
            kept = [delivery for delivery in flush.items if delivery.state is State.HELD]
            queue.failed.update(dict.fromkeys(self._registry.move(kept, Event.SPLIT), exc))
            self._loop.wake()
        finally:
            self._offered = None
        count = sum(delivery.state is State.HELD for delivery in flush.items)
        if count and queue.first_time("kept"):
            logger.warning(
                "%s.flush() neither ran nor acked %d requests. They stay unacked until it does, "
                "or the worker reconnects or stops.",
                *(queue.name, count),
            )

    def _submit(
        self, queue: TaskQueue, flush: Flush[Delivery], search: Search[Delivery] | None = None
    ) -> Any:
        items, pool, task = self._items(queue, flush.items), self._pool, queue.task
        if not items:
            queue.resume(search)
            return None
        id, deliveries = uuid(), list(items)
        batch = self._reporter.new_batch(queue, id, list(items.values()))
        batch.withdrawals = Withdrawals(None if pool.in_process else id)
        batch.reason, batch.wait = flush.reason.value, flush.wait
        isolating = queue.options.isolate_failures and (search is None or search.may_split)
        batch.split = isolating and len(deliveries) > 1
        job = BatchJob(task, id, deliveries, self._tasks.grace(queue.name), queue, batch, search)
        hard, soft = _time_limits(task, self._requests.consumer.controller, deliveries)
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
            self._reporter.crashed(job, exc)
            return None
        self._submitted += 1
        return job.handle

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
            self._pool.settler.send()
        else:
            self._loop.post(self._reporter.accepted, job, pid)

    def _on_timeout(self, job: BatchJob, soft: bool, timeout: float) -> None:
        kind = "Soft" if soft else "Hard"
        logger.warning(
            "%s time limit (%ss) exceeded for %s[%s]", kind, timeout, job.task.name, job.id
        )
        if not soft:
            self._loop.post(self._reporter.crashed, job, TimeLimitExceeded(timeout))


def _time_limits(task: Any, worker: Any, deliveries: Sequence[Delivery]) -> list[float | None]:
    """Return the hard and soft limit: of each, the most generous that any request has."""
    given = {delivery.time_limits for delivery in deliveries}
    limits = []
    for place, name in enumerate(("time_limit", "soft_time_limit")):
        default = getattr(task, name) or getattr(worker, name)
        each = [(pair and pair[place]) or default for pair in given]
        limits.append(max(each) if all(each) else None)
    return limits
