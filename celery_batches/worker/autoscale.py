"""Show batches to Celery's autoscaler, which sizes the pool by ``reserved_requests``."""

from __future__ import annotations

from typing import Any

from celery.worker import state


class StandIn:
    """A batch that runs, or could."""

    id = None

    def info(self, safe: bool = False) -> None:
        return None


class Demand:
    def __init__(self, consumer: Any) -> None:
        self._consumer = consumer
        self._stand_ins: list[StandIn] = []  # Celery's set is weak

    @property
    def wanted(self) -> bool:
        return bool(getattr(self._consumer.controller, "autoscaler", None))

    def set(self, batches: int) -> None:
        grew = batches > len(self._stand_ins)
        self._stand_ins[batches:] = []
        self._stand_ins += [StandIn() for _ in range(batches - len(self._stand_ins))]
        state.reserved_requests.update(self._stand_ins)  # a reconnect clears it
        if grew:
            for callback in self._consumer.on_task_message:
                if getattr(callback, "__self__", None) is self._consumer.controller.autoscaler:
                    callback(self._stand_ins[-1])
