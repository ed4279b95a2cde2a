"""From the buffer into a free pool slot."""

from __future__ import annotations

import logging
import time
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from celery import uuid
from celery.exceptions import TimeLimitExceeded, WorkerLostError, WorkerShutdown, WorkerTerminate
from celery.worker import state

from .. import wire
from ..core.buffer import Flush, Reason
from ..core.chunks import chunks
from ..core.inflight import Delivery, Event, State
from ..core.isolation import Search
from ..trace import run_in_pool
from . import events, packing
from .endings import BatchRun, Endings
from .jobs import Job, Jobs
from .lane import Lane
from .leases import LeaseHolder
from .local_pool import TakesErrors
from .messages import Messages
from .settlement import Settlement
from .shared import Shared
from .slots import Slots

logger = logging.getLogger(__name__)


@dataclass
class Dispatcher:
    shared: Shared
    settlement: Settlement
    messages: Messages
    jobs: Jobs
    slots: Slots
    leases: LeaseHolder
    endings: Endings
    #: The batch that an override of ``flush`` is looking at.
    _offered: Flush[Delivery] | None = None
    _submitted: int = 0

    def claim_slots(self, now: float) -> None:
        for lane in self.shared.lanes.values():
            self.shared.registry.move(lane.buffer.advance(now), Event.DUE)
            if not lane.claiming and lane.next_flush(now) <= now:
                lane.claiming = True
                self.slots.claim(partial(self._start, lane))

    def submit_requests(self, lane: Lane, requests: Collection[Any]) -> Any:
        """Do ``Batches.flush``. An override may call it at any time, and from any thread."""
        if not self.shared.loop.is_current:
            self.shared.loop.post(self.submit_requests, lane, list(requests))
            return None
        deliveries = dict.fromkeys(map(self._delivery_of, requests))
        held = [delivery for delivery in deliveries if delivery.state is State.HELD]
        reason, wait = (o.reason, o.wait) if (o := self._offered) else (Reason.INTERVAL, 0)
        handle = None
        for part in chunks(held, lane.options.flush_every):
            handle = self._submit(lane, Flush(list(part), reason, wait))
        return handle

    def _delivery_of(self, request: Any) -> Delivery:
        delivery: Delivery = request.batches_delivery
        if delivery.state is State.DONE and request.acknowledged and delivery.started is None:
            # The override has acked it early. That ended the delivery, but the work is to run.
            delivery = request.batches_delivery = replace(delivery, state=State.HELD)
            self.shared.registry.add(delivery)
        return delivery

    def _start(self, lane: Lane) -> bool:
        lane.claiming = False
        now, before = time.monotonic(), self._submitted
        if taken := lane.take(now):
            flush, search = taken
            flush.items = self._still_wanted(flush.items, now)
            if lane.own_flush and flush.items and search is None:
                self._offer(lane, flush)
            else:
                self._submit(lane, flush, search)
        return self._submitted > before

    def _still_wanted(self, deliveries: list[Delivery], now: float) -> list[Delivery]:
        shared = self.shared
        shared.registry.move(deliveries, Event.TAKE)
        if overdue := [delivery for delivery in deliveries if delivery.expires <= now]:
            self.leases.verify(overdue)
        revoked = state.revoked or ()
        return [
            delivery
            for delivery in deliveries
            if delivery.state is State.HELD
            and not (
                (delivery.request or delivery.id in revoked) and self.messages.is_revoked(delivery)
            )
        ]

    def _offer(self, lane: Lane, flush: Flush[Delivery]) -> None:
        self._offered, error = flush, None
        try:
            lane.task.flush([self.messages.request_of(d) for d in flush.items])
        except Exception as exc:
            logger.exception("%s.flush() raised", lane.task.name)
            error = exc
        finally:
            self._offered = None
        kept = [delivery for delivery in flush.items if delivery.state is State.HELD]
        if error:
            self.endings.fail_unrun(lane, kept, error)
        elif kept and lane.first_time("kept"):
            logger.warning(
                "%s.flush() neither ran nor acked %d requests. They stay unacked until it does, "
                "or the worker reconnects or stops.",
                lane.task.name,
                len(kept),
            )

    def _submit(
        self, lane: Lane, flush: Flush[Delivery], search: Search[Delivery] | None = None
    ) -> Any:
        shared, task = self.shared, lane.task
        deliveries, items = self._pack(lane, flush.items)
        if not deliveries:
            lane.resume(search)
            return None
        id = uuid()
        isolating = lane.options.isolate_failures and (search is None or search.may_split)
        batch = wire.Batch(
            id,
            shared.consumer.hostname,
            items,
            wire.Withdrawals(id, shared_memory=self.slots.in_process),
            flush.reason.value,
            flush.wait,
            split=isolating and len(deliveries) > 1,
            events=events.enabled(shared.consumer, task),
            fast_path=shared.settings.fast_path,
        )
        job = Job(task, id, deliveries, batch.withdrawals.add, lambda: self.endings.aborted(run))
        run = BatchRun(lane, job, batch, search)
        self.jobs.add(job)
        self._submitted += 1
        post = shared.loop.post
        hard, soft = packing.time_limits(task, deliveries)
        try:
            job.handle = shared.consumer.pool.apply_async(
                partial(self._run_here, run) if self.slots.in_process else run_in_pool,
                args=(task, batch),
                accept_callback=partial(self._on_accepted, run),
                callback=TakesErrors(post, self.endings.returned, run),
                error_callback=partial(post, self.endings.returned, run),
                timeout_callback=partial(self._on_timeout, run),
                timeout=hard,
                soft_timeout=soft,
                correlation_id=id,
            )
        except Exception as exc:
            logger.exception("The pool would not take batch %s[%s]", task.name, id)
            self._submitted -= 1
            self.endings.crashed(run, exc)
        return job.handle

    def _pack(self, lane: Lane, deliveries: list[Delivery]) -> tuple[list[Delivery], Any]:
        """Return the deliveries that can be sent to the pool, and their items."""
        items = [
            packing.item_of(delivery, decode=not lane.task.acks_late) for delivery in deliveries
        ]
        # A failed run may have changed the arguments that isolation gives to the next.
        if self.slots.in_process and not lane.options.isolate_failures:
            return deliveries, items
        return packing.pickled(deliveries, items, self.messages.reject_malformed)

    def _run_here(self, run: BatchRun, task: Any, batch: wire.Batch) -> Any:
        """Run a batch in a pool of this process, where an exit would end more than the batch."""
        try:
            return run_in_pool(task, batch)
        except (WorkerShutdown, WorkerTerminate):
            self.shared.loop.post(self.jobs.recall, run.job)
            raise
        except (SystemExit, KeyboardInterrupt) as exc:
            return WorkerLostError(f"The task exited: {exc!r}")

    def _on_accepted(self, run: BatchRun, pid: int, time_accepted: float) -> None:
        if self.slots.inline:  # the next turn comes after the body
            self.endings.accepted(run, pid)
            self.settlement.send()
        else:
            self.shared.loop.post(self.endings.accepted, run, pid)

    def _on_timeout(self, run: BatchRun, soft: bool, timeout: float) -> None:
        kind = "Soft" if soft else "Hard"
        job = run.job
        logger.warning(
            "%s time limit (%ss) exceeded for %s[%s]", kind, timeout, job.task.name, job.id
        )
        if not soft:
            self.shared.loop.post(self.endings.crashed, run, TimeLimitExceeded(timeout))
