"""Remote control: two commands of our own, and Celery's made to cover batches."""

from __future__ import annotations

import contextlib
import time
from collections import ChainMap
from collections.abc import Callable, Iterator
from dataclasses import fields
from functools import partial
from typing import TYPE_CHECKING, Any

from celery.utils.functional import maybe_list
from celery.utils.log import get_logger
from celery.worker import state as worker_state
from celery.worker.control import inspect_command

from .. import compat
from ..core.inflight import IN_POOL, Delivery, State, Verdict
from . import messages
from .lane import Lane
from .settlement import describe

if TYPE_CHECKING:
    from .runtime import Runtime

logger = get_logger(__name__)

_CELERY_STATES = {State.SCHEDULED: "scheduled", State.RUNNING: "active"}


def _runtime(panel: Any) -> Runtime | None:
    return getattr(panel.consumer, "batches_runtime", None)


def inflight(panel: Any, **_: Any) -> list[dict[str, Any]]:
    """List the messages held for batch tasks and tasks with a mixin."""
    runtime, now = _runtime(panel), time.monotonic()
    return [
        {"task": d.task, "id": d.id, "state": d.state.value, "age": round(now - d.received, 3)}
        for d in (runtime.registry.snapshot() if runtime else ())
    ]


def batches(panel: Any, **_: Any) -> dict[str, Any]:
    """Show each batch task's options, waiting requests and flushes."""
    runtime = _runtime(panel)
    return (
        {name: _summary(runtime, lane) for name, lane in runtime.lanes.items()} if runtime else {}
    )


inspect_command()(inflight)
inspect_command()(batches)


def _summary(runtime: Runtime, lane: Lane) -> dict[str, Any]:
    options = {field.name: getattr(lane.options, field.name) for field in fields(lane.options)}
    counts, runs = runtime.registry.counts[lane.task.name], lane.reasons.total()
    return {
        "options": {
            name: getattr(value, "__qualname__", type(value).__name__) if callable(value) else value
            for name, value in options.items()
        },
        "states": {state.value: counts[state] for state in State if state is not State.DONE},
        "oldest_wait": round(max(time.monotonic() - lane.buffer.oldest(), 0), 3),
        "batches": runs,
        "fill_rate": round(lane.flushed / runs / lane.options.flush_every, 3) if runs else None,
        "flush_reasons": dict(lane.reasons),
    }


class Commands:
    """Wraps this worker's handlers; the table that all workers of a process share is left be."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def install(self, node: Any) -> None:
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

        def handle(name: str, panel: Any, **arguments: Any) -> Any:
            if name == "revoke" and not arguments.get("terminate"):
                arguments["task_id"] = self._spare_running(maybe_list(arguments["task_id"]) or [])
            return wrappers[name](stock[name](panel, **arguments), **arguments)

        node.handlers = ChainMap({n: partial(handle, n) for n in wrappers if n in stock}, stock)

    def _infos(
        self, wanted: Callable[[Delivery], bool], safe: bool = False
    ) -> Iterator[tuple[Delivery, dict[str, Any]]]:
        runtime, offset = self._runtime, time.time() - time.monotonic()
        pids = {delivery: job.pid for job in runtime.jobs for delivery in job.deliveries}
        for delivery in runtime.registry.snapshot():
            if delivery.task in runtime.lanes and wanted(delivery):
                try:
                    info = messages.request_of(runtime, delivery).info(safe=safe)
                except Exception:  # malformed, which its batch will find
                    continue
                info.update(acknowledged=not delivery.claimed, worker_pid=pids.get(delivery))
                info["time_start"] = delivery.started and delivery.started + offset
                yield delivery, info

    def _active(self, reply: list[Any], safe: bool = False, **_: Any) -> list[Any]:
        return reply + [info for _, info in self._infos(lambda d: d.state is State.RUNNING, safe)]

    def _reserved(self, reply: list[Any], **_: Any) -> list[Any]:
        ours = [info for _, info in self._infos(lambda d: d.state not in _CELERY_STATES)]
        return [*filter(None, reply), *ours]  # the autoscaler's stand-ins have no info

    def _scheduled(self, reply: list[Any], **_: Any) -> list[Any]:
        return reply + [
            {"eta": delivery.request.eta.isoformat(), "priority": 6, "request": info}
            for delivery, info in self._infos(lambda d: d.state is State.SCHEDULED)
        ]

    def _query(self, reply: dict[str, Any], ids: Any, **_: Any) -> dict[str, Any]:
        wanted = set(maybe_list(ids))
        for delivery, info in self._infos(lambda d: d.id in wanted):
            reply[delivery.id] = _CELERY_STATES.get(delivery.state, "reserved"), info
        return reply

    def _spare_running(self, ids: list[str]) -> list[str]:
        """Revoke running requests here: Celery, not seeing them run, would store REVOKED."""
        jobs = [job for job in self._runtime.jobs if job.task.name in self._runtime.lanes]
        running = {delivery.id for job in jobs for delivery in job.live}.intersection(ids)
        worker_state.revoked.update(running)
        return [id for id in ids if id not in running]

    def _revoke(
        self,
        reply: Any,
        task_id: Any = None,
        headers: Any = None,
        terminate: bool = False,
        **_: Any,
    ) -> Any:
        """Waiting requests are dropped at dispatch, by Celery's list of the revoked."""
        if not terminate:
            return reply
        ids = set(maybe_list(task_id) or ())
        stamps = dict(h.split("=", 1) for h in headers) if isinstance(headers, list) else headers

        def targeted(delivery: Delivery) -> bool:
            own = getattr(delivery.request, "stamps", None) or {}
            return delivery.id in ids or any(
                value in (maybe_list(own.get(name)) or ())
                for name, values in (stamps or {}).items()
                for value in maybe_list(values)
            )

        found = [d for d, _ in self._infos(lambda d: d.state in IN_POOL and targeted(d))]
        self._runtime.loop.call(self._terminate, set(found))
        return {"ok": f"terminate: {', '.join(d.id for d in found)}"} if found else reply

    def _terminate(self, targets: set[Delivery]) -> None:
        """End a batch only if all of it is revoked; otherwise drop just those outcomes."""
        runtime = self._runtime
        runtime.loop.run_posted()
        for job in runtime.jobs:
            if revoked := [delivery for delivery in job.live if delivery in targets]:
                logger.info("Terminating %s", describe(revoked))
                if len(revoked) == len(job.live):
                    runtime.jobs.abort(job)
                else:
                    runtime.jobs.withdraw(job, revoked)
                for delivery in revoked:
                    with contextlib.suppress(Exception):  # the backend logs its own trouble
                        compat.announce_terminated(delivery.request)
                runtime.settlement.settle(revoked, Verdict.ACK)
                runtime.settlement.forget(revoked)
