"""What the parts of one consumer have in common. It is only state, and calls none of them."""

from __future__ import annotations

import os
from typing import Any

from .. import compat
from ..brokers import Broker
from ..core.inflight import Registry
from ..core.prefetch import Allowance
from ..options import Options, Settings
from .lane import Lane
from .loop import Loop

#: The longest between turns, in seconds. Celery notices a signal only when its loop wakes, which
#: on an idle AMQP connection can take seconds.
TICK = 0.25


class Shared:
    def __init__(self, consumer: Any, loop: Loop) -> None:
        self.consumer, self.loop = consumer, loop
        self.settings = Settings.of(consumer.app)
        self.registry = Registry()
        self.allowance = Allowance(self.registry, self.settings.auto_prefetch)
        #: By name: each task with a mixin, its options, its lease, and a batch task's lane.
        self.tasks: dict[str, Any] = {}
        self.options: dict[str, Options] = {}
        self.leases: dict[str, float | None] = {}
        self.lanes: dict[str, Lane] = {}
        #: The adapter of the latest connection, kept when that is lost.
        self.broker: Broker | None = None
        self.connected = self.stopping = False
        self.hands_back = os.environ.get("CELERY_BATCHES_RESCHEDULE", "1").strip() != "0"
        #: Work that has been acked can be queued again.
        self.can_copy = True

    def may_interrupt(self, task: Any) -> bool:
        """Say whether a warm shutdown may end a task's run, and hand it back."""
        return self.options[task.name].reschedule_on_shutdown and (task.acks_late or self.can_copy)

    def returns_lost_run(self, task: Any) -> bool:
        """Say whether a run that loses its process now is handed back, not blamed for that."""
        stopping = self.hands_back and (self.stopping or compat.stopping())
        return stopping and (task.acks_late or self.may_interrupt(task))

    @property
    def live_broker(self) -> Broker | None:
        return self.broker if self.connected else None
