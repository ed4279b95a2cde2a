"""The tasks that are ours, and their options as they are now."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import Any

from celery.exceptions import ImproperlyConfigured

from ..options import Options
from .lane import Lane
from .leases import LeaseHolder
from .shared import Shared
from .slots import Slots

logger = logging.getLogger(__name__)


@dataclass
class Catalog:
    """Celery enters every task on each connection, and again on ``pool_restart``."""

    shared: Shared
    slots: Slots
    leases: LeaseHolder

    def enter(self, task: Any) -> Options:
        shared = self.shared
        options = shared.options[task.name] = Options.of(task)
        shared.tasks[task.name] = task
        self.leases.configure(task, options)
        if broker := shared.live_broker:
            self.leases.connected(broker)
        return options

    def enter_batch_task(self, task: Any, own_flush: bool) -> Lane:
        """The lane of a lost connection is empty by now. On a live one it keeps its requests."""
        shared, options = self.shared, self.enter(task)
        if task.name not in shared.lanes:
            shared.lanes[task.name] = Lane(shared.consumer, task, options, own_flush)
        lane = shared.lanes[task.name]
        shared.loop.call(self._fit, lane, task, own_flush)
        return lane

    def follow_options(self, lane: Lane) -> None:
        """Take up a size or interval that was changed on a live task, between batches."""
        task = lane.task
        if len(lane.buffer) or lane.given == (task.flush_every, task.flush_interval):
            return
        try:
            self.enter(task)
        except ImproperlyConfigured as exc:
            logger.error("%s; the old value stays", exc)
        self._fit(lane, task, lane.own_flush)

    def fit_to_broker(self) -> None:
        for lane in self.shared.lanes.values():
            self._fit(lane, lane.task, lane.own_flush)

    def set_budgets(self) -> None:
        for name, lane in self.shared.lanes.items():
            self.shared.allowance.budgets[name] = lane.budget(self.slots.most)

    def _fit(self, lane: Lane, task: Any, own_flush: bool) -> None:
        options = self.shared.options[task.name]
        lane.configure(task, options, own_flush, self.leases.longest_wait(options))
        self.set_budgets()
        self.shared.loop.wake()
