"""From the buffer into a free pool slot."""

from __future__ import annotations

import dataclasses
import pickle
import time
from collections.abc import Collection, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from celery import uuid
from celery.exceptions import TimeLimitExceeded, WorkerLostError, WorkerShutdown, WorkerTerminate
from celery.utils.log import get_logger
from celery.worker import state

from .. import wire
from ..brokers import Sealed
from ..core.buffer import Flush, Reason
from ..core.chunks import chunks
from ..core.inflight import Delivery, Event, State, Verdict
from ..core.isolation import Search
from ..request import SimpleRequest
from ..trace import run_in_pool
from . import events, messages
from .endings import BatchRun
from .jobs import Job
from .lane import Lane
from .settlement import describe

if TYPE_CHECKING:
    from .runtime import Runtime

logger = get_logger(__name__)


class Dispatcher:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._endings = runtime.endings
        #: The batch that an override of ``flush`` is looking at.
        self._offered: Flush[Delivery] | None = None
        self._submitted = 0

    def claim_slots(self, now: float) -> None:
        for lane in self._runtime.lanes.values():
            self._runtime.registry.move(lane.buffer.advance(now), Event.DUE)
            if not lane.claiming and lane.next_flush(now) <= now:
                lane.claiming = True
                self._runtime.slots.claim(partial(self._start, lane))

    def is_revoked(self, delivery: Delivery) -> bool:
        """If the request is revoked or has expired, see to it as Celery does."""
        try:
            request = messages.request_of(self._runtime, delivery)
        except Exception as exc:
            messages.reject_malformed(self._runtime, delivery, exc)
            return True
        try:
            if not request.revoked():
                return False
        except Exception:
            logger.exception("Could not record that %s is revoked", describe([delivery]))
        self._runtime.settlement.settle_through_requests([delivery], Verdict.ACK)
        return True

    def submit_requests(self, lane: Lane, requests: Collection[Any]) -> Any:
        """Do ``Batches.flush``. An override may call it at any time, and from any thread."""
        if not self._runtime.loop.is_current:
            self._runtime.loop.post(self.submit_requests, lane, list(requests))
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
            delivery = request.batches_delivery = dataclasses.replace(delivery, state=State.HELD)
            self._runtime.registry.add(delivery)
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
        runtime = self._runtime
        runtime.registry.move(deliveries, Event.TAKE)
        if overdue := [delivery for delivery in deliveries if delivery.expires <= now]:
            runtime.leases.verify(overdue)
        revoked = state.revoked or ()
        return [
            delivery
            for delivery in deliveries
            if delivery.state is State.HELD
            and not ((delivery.request or delivery.id in revoked) and self.is_revoked(delivery))
        ]

    def _offer(self, lane: Lane, flush: Flush[Delivery]) -> None:
        self._offered, error = flush, None
        try:
            lane.task.flush([messages.request_of(self._runtime, d) for d in flush.items])
        except Exception as exc:
            logger.exception("%s.flush() raised", lane.task.name)
            error = exc
        finally:
            self._offered = None
        kept = [delivery for delivery in flush.items if delivery.state is State.HELD]
        if error:
            self._endings.fail_unrun(lane, kept, error)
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
        runtime, task = self._runtime, lane.task
        deliveries, items = self._pack(lane, flush.items)
        if not deliveries:
            lane.resume(search)
            return None
        id = uuid()
        isolating = lane.options.isolate_failures and (search is None or search.may_split)
        batch = wire.Batch(
            id,
            runtime.consumer.hostname,
            items,
            wire.Withdrawals(id, shared_memory=runtime.slots.in_process),
            flush.reason.value,
            flush.wait,
            split=isolating and len(deliveries) > 1,
            events=events.enabled(runtime.consumer, task),
            fast_path=runtime.settings.fast_path,
        )
        job = Job(task, id, deliveries, batch.withdrawals.add, lambda: self._endings.aborted(run))
        run = BatchRun(lane, job, batch, search)
        runtime.jobs.add(job)
        self._submitted += 1
        post = runtime.loop.post
        hard, soft = _time_limits(task, deliveries)
        try:
            job.handle = runtime.consumer.pool.apply_async(
                partial(self._run_here, run) if runtime.slots.in_process else run_in_pool,
                args=(task, batch),
                accept_callback=partial(self._on_accepted, run),
                callback=partial(post, self._endings.returned, run),
                error_callback=partial(post, self._endings.returned, run),
                timeout_callback=partial(self._on_timeout, run),
                timeout=hard,
                soft_timeout=soft,
                correlation_id=id,
            )
        except Exception as exc:
            logger.exception("The pool would not take batch %s[%s]", task.name, id)
            self._submitted -= 1
            self._endings.crashed(run, exc)
        return job.handle

    def _pack(self, lane: Lane, deliveries: list[Delivery]) -> tuple[list[Delivery], Any]:
        """Return the deliveries that can be sent to the pool, and their items."""
        items = [_item(delivery, decode=not lane.task.acks_late) for delivery in deliveries]
        # A failed run may have changed the arguments that isolation gives to the next.
        if self._runtime.slots.in_process and not lane.options.isolate_failures:
            return deliveries, items
        # Pickled here, for the pool cannot tell which item is to blame.
        try:
            return deliveries, pickle.dumps(items, pickle.HIGHEST_PROTOCOL)
        except Exception:
            good = {}
            for delivery, item in zip(deliveries, items, strict=True):
                try:
                    pickle.dumps([[item]], pickle.HIGHEST_PROTOCOL)
                    good[delivery] = item
                except Exception as exc:
                    messages.reject_malformed(self._runtime, delivery, exc)
            return list(good), pickle.dumps(list(good.values()), pickle.HIGHEST_PROTOCOL)

    def _run_here(self, run: BatchRun, task: Any, batch: wire.Batch) -> Any:
        """Run a batch in a pool of this process, which calls back for few exceptions."""
        try:
            return run_in_pool(task, batch)
        except (WorkerShutdown, WorkerTerminate):
            self._runtime.loop.post(self._runtime.recall, run.job)
            raise
        except (SystemExit, KeyboardInterrupt) as exc:
            return WorkerLostError(f"The task exited: {exc!r}")
        except Exception as exc:
            return exc

    def _on_accepted(self, run: BatchRun, pid: int, time_accepted: float) -> None:
        if self._runtime.slots.inline:  # the next turn comes after the body
            self._endings.accepted(run, pid)
            self._runtime.send()
        else:
            self._runtime.loop.post(self._endings.accepted, run, pid)

    def _on_timeout(self, run: BatchRun, soft: bool, timeout: float) -> None:
        kind = "Soft" if soft else "Hard"
        job = run.job
        logger.warning(
            "%s time limit (%ss) exceeded for %s[%s]", kind, timeout, job.task.name, job.id
        )
        if not soft:
            self._runtime.loop.post(self._endings.crashed, run, TimeLimitExceeded(timeout))


def _item(delivery: Delivery, decode: bool) -> Any:
    if isinstance(delivery.message, Sealed):
        return delivery.message.item
    if delivery.request:
        return SimpleRequest.from_request(delivery.request)
    return wire.pack(delivery.message, decode)


def _own_limits(delivery: Delivery) -> tuple[float | None, ...]:
    if isinstance(delivery.message, Sealed):
        return ()
    headers = delivery.request.request_dict if delivery.request else delivery.message.headers
    return tuple(headers.get("timelimit") or ())


def _time_limits(task: Any, deliveries: Sequence[Delivery]) -> list[float | None]:
    """Return the hard and soft limit: of each, the most generous that any request has."""
    given = set(map(_own_limits, deliveries))
    limits = []
    for place, default in enumerate((task.time_limit, task.soft_time_limit)):
        each = [(pair and pair[place]) or default for pair in given]
        limits.append(max(each) if all(each) else None)
    return limits
