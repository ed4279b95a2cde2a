"""Remote control: Celery's commands, made to cover batches."""

from __future__ import annotations

import contextlib
import logging
import time
from collections import ChainMap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from celery.utils.functional import maybe_list
from celery.worker import state as worker_state

from .. import compat
from ..core.inflight import IN_POOL, Delivery, State, Verdict
from .jobs import Jobs
from .messages import Messages
from .settlement import Settlement, describe
from .shared import Shared

logger = logging.getLogger(__name__)

_CELERY_STATES = {State.SCHEDULED: "scheduled", State.RUNNING: "active"}


@dataclass
class Commands:
    """Wraps this worker's handlers; the table that all workers of a process share is left be."""

    shared: Shared
    settlement: Settlement
    messages: Messages
    jobs: Jobs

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
        shared, offset = self.shared, time.time() - time.monotonic()
        pids = {delivery: job.pid for job in self.jobs for delivery in job.deliveries}
        for delivery in shared.registry.snapshot():
            if delivery.task in shared.lanes and wanted(delivery):
                try:
                    info = self.messages.request_of(delivery).info(safe=safe)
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
        jobs = [job for job in self.jobs if job.task.name in self.shared.lanes]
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
        self.shared.loop.call(self._terminate, set(found))
        return {"ok": f"terminate: {', '.join(d.id for d in found)}"} if found else reply

    def _terminate(self, targets: set[Delivery]) -> None:
        """End a batch only if all of it is revoked; otherwise drop just those outcomes."""
        shared = self.shared
        shared.loop.run_posted()
        for job in self.jobs:
            if revoked := [delivery for delivery in job.live if delivery in targets]:
                logger.info("Terminating %s", describe(revoked))
                if len(revoked) == len(job.live):
                    self.jobs.abort(job)
                else:
                    self.jobs.withdraw(job, revoked)
                for delivery in revoked:
                    with contextlib.suppress(Exception):  # the backend logs its own trouble
                        compat.announce_terminated(delivery.request)
                self.settlement.settle(revoked, Verdict.ACK)
                self.settlement.forget(revoked)
