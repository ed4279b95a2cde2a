"""Remote control: Celery's commands, made to cover batches, and our own."""

import logging
import math
import time
from collections import ChainMap
from collections.abc import Callable, Iterator
from dataclasses import fields
from functools import partial
from typing import Any

from celery.utils.functional import maybe_list
from celery.worker import state as worker_state

from ..compat import hooks
from ..compat.consumer import control_nodes
from ..compat.types import Panel, WorkerRequest
from ..core.policy import Outcome, Status
from ..core.registry import IN_POOL, Delivery, State
from ..options import Options
from .context import Context, Part
from .etas import Etas
from .partitions import Partitions
from .pool import Pool
from .report import BatchJob
from .requests import Requests
from .settle import describe
from .tasks import BatchTask

logger = logging.getLogger(__name__)

_CELERY_STATES = {State.SCHEDULED: "scheduled", State.RUNNING: "active"}
_MOST_SCHEDULED = 1000


def inflight(panel: Panel, **_: object) -> list[dict[str, Any]]:
    """List the messages held for batch tasks and tasks with a mixin."""
    commands = _commands(panel)
    return commands.inflight() if commands else []


def batches(panel: Panel, **_: object) -> dict[str, Any]:
    """Show each batch task's options, waiting requests and flushes."""
    commands = _commands(panel)
    return commands.batches() if commands else {}


def _commands(panel: Panel) -> "Commands | None":
    step = getattr(panel.consumer, "batches_step", None)
    return step.runtime.commands if step and step.runtime else None


class Commands(Part):
    def __init__(
        self, context: Context, pool: Pool, requests: Requests, partitions: Partitions, etas: Etas
    ) -> None:
        super().__init__(context)
        self._partitions = partitions
        self._etas = etas
        self._pool = pool
        self._requests = requests
        for node in control_nodes(self.consumer):
            self._install(node)

    def inflight(self) -> list[dict[str, Any]]:
        now = time.monotonic()
        return [
            {"task": d.task, "id": d.id, "state": d.state.value, "age": round(now - d.received, 3)}
            for d in self._listed()
        ]

    def _listed(self) -> list[Delivery]:
        """Return all that is held, but of the requests with an ETA only those that come next."""
        held = self.registry.snapshot()
        scheduled = [delivery for delivery in held if delivery.state is State.SCHEDULED]
        later = set(sorted(scheduled, key=lambda each: each.eta or 0)[_MOST_SCHEDULED:])
        return [delivery for delivery in held if delivery not in later]

    def batches(self) -> dict[str, Any]:
        return {name: self._summary(each) for name, each in self.tasks.batches.items()}

    def _summary(self, batch_task: BatchTask) -> dict[str, Any]:
        queue = batch_task.queue
        options = {each.name: getattr(batch_task.options, each.name) for each in fields(Options)}
        counts = self.registry.counts[queue.name]
        runs = batch_task.reasons.total()
        fill = batch_task.flushed / runs / batch_task.options.flush_every if runs else None
        return {
            "options": {
                name: getattr(value, "__qualname__", type(value).__name__)
                if callable(value)
                else value
                for name, value in options.items()
            },
            "states": {state.value: counts[state] for state in State if state is not State.DONE},
            "oldest_wait": round(max(time.monotonic() - queue.buffer.oldest(), 0), 3),
            "keys": len(queue.buffer.waiting_keys()),
            "blocked_keys": len(
                set(queue.buffer.waiting_keys()).intersection(queue.schedule.blocked())
            ),
            "paused": queue.schedule.not_before == math.inf,
            "waiting_keys": len(queue.buffer.held),
            "partitions": self._partitions.describe(queue.name),
            "coalesced": queue.buffer.count_replaced(),
            "running_batches": len(queue.schedule.running),
            "batches": runs,
            "fill_rate": fill and round(fill, 3),
            "outcomes": {status.value: count for status, count in batch_task.outcomes.items()},
            "flush_reasons": dict(batch_task.reasons),
        }

    def _install(self, node: Any) -> None:
        """Wrap this worker's handlers. The table that all workers of a process share is left be."""
        wrappers: dict[str, Callable[..., Any]] = {
            "query_task": self._query,
            "terminate": partial(self._revoke, terminate=True),
            "revoke": self._revoke,
            "revoke_by_stamped_headers": self._revoke,
            **dict.fromkeys(("active", "dump_active"), self._active),
            **dict.fromkeys(("reserved", "dump_reserved"), self._reserved),
            **dict.fromkeys(("scheduled", "dump_schedule"), self._scheduled),
        }
        stock = node.handlers

        def handle(name: str, panel: Panel, **arguments: Any) -> Any:
            if name == "revoke" and not arguments.get("terminate"):
                arguments["task_id"] = self._spare_running(maybe_list(arguments["task_id"]) or [])
            return wrappers[name](stock[name](panel, **arguments), **arguments)

        ours = {name: partial(handle, name) for name in wrappers if name in stock}
        hooks.COMMANDS.replace(node, ChainMap(ours, stock))

    def _find(self, wanted: Callable[[Delivery], bool]) -> Iterator[tuple[Delivery, WorkerRequest]]:
        """Yield batch tasks' deliveries, each with its ``Request``."""
        for delivery in self.registry.snapshot():
            if delivery.task in self.tasks.batches and wanted(delivery):
                try:
                    request = self._requests.celery_request(delivery)
                except Exception:  # malformed, which its batch will find
                    continue
                yield delivery, request

    def _infos(
        self, wanted: Callable[[Delivery], bool], safe: bool = False
    ) -> Iterator[tuple[Delivery, Any, dict[str, Any]]]:
        offset = time.time() - time.monotonic()
        pids = {delivery: job.pid for job in self._pool.jobs for delivery in job.deliveries}
        for delivery, request in self._find(wanted):
            info = request.info(safe=safe)
            info.update(acknowledged=not delivery.claimed, worker_pid=pids.get(delivery))
            info["time_start"] = delivery.started and delivery.started + offset
            yield delivery, request, info

    def _active(self, reply: list[Any], safe: bool = False, **_: object) -> list[Any]:
        return reply + [info for *_, info in self._infos(lambda d: d.state is State.RUNNING, safe)]

    def _reserved(self, reply: list[Any], **_: object) -> list[Any]:
        ours = [info for *_, info in self._infos(lambda d: d.state not in _CELERY_STATES)]
        return [*filter(None, reply), *ours]  # what the autoscaler is shown has no info

    def _scheduled(self, reply: list[Any], **_: object) -> list[Any]:
        listed = {delivery for delivery in self._listed() if delivery.state is State.SCHEDULED}
        return reply + [
            {"eta": request.eta.isoformat(), "priority": 6, "request": info}
            for _, request, info in self._infos(listed.__contains__)
        ]

    def _query(self, reply: dict[str, Any], ids: Any, **_: object) -> dict[str, Any]:
        wanted = set(maybe_list(ids))
        for delivery, _request, info in self._infos(lambda d: d.id in wanted):
            reply[delivery.id] = _CELERY_STATES.get(delivery.state, "reserved"), info
        return reply

    def _spare_running(self, ids: list[str]) -> list[str]:
        """Revoke running requests here: Celery, not seeing them run, would store REVOKED."""
        jobs = [job for job in self._pool.jobs if job.task.name in self.tasks.batches]
        running = {delivery.id for job in jobs for delivery in job.live}.intersection(ids)
        worker_state.revoked.update(running)
        return [id for id in ids if id not in running]

    def _revoke(
        self,
        reply: Any,
        task_id: Any = None,
        headers: Any = None,
        terminate: bool = False,
        **_: object,
    ) -> Any:
        """Waiting requests are dropped at dispatch, by Celery's list of the revoked."""
        ids = set(maybe_list(task_id) or ())
        stamps = dict(h.split("=", 1) for h in headers) if isinstance(headers, list) else headers
        self.loop.call(self._etas.on_revoke, ids, stamps or {})
        if not terminate:
            return reply

        def targeted(request: WorkerRequest) -> bool:
            own = getattr(request, "stamps", None) or {}
            return request.id in ids or any(
                value in (maybe_list(own.get(name)) or ())
                for name, values in (stamps or {}).items()
                for value in maybe_list(values)
            )

        candidates = self._find(lambda d: d.state in IN_POOL and (d.stamped or d.id in ids))
        found = [delivery for delivery, request in candidates if targeted(request)]
        self.loop.call(self._terminate, set(found))
        return {"ok": f"terminate: {', '.join(d.id for d in found)}"} if found else reply

    def _terminate(self, targets: set[Delivery]) -> None:
        """End a batch only if all of it is revoked; otherwise drop just those outcomes."""
        self.loop.run_posted()
        for job in self._pool.jobs:
            revoked = [delivery for delivery in job.live if delivery in targets]
            if revoked and isinstance(job, BatchJob):
                logger.info("Terminating %s", describe(revoked))
                self._pool.withdraw(job, revoked)
                self.engine.withdraw(job.run, targets, Outcome(Status.TERMINATED))
                if not job.live:
                    self._pool.abort(job)
