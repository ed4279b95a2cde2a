"""What the parts of one consumer have in common. It is only state, and calls none of them."""

from __future__ import annotations

from typing import Any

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

    @property
    def live_broker(self) -> Broker | None:
        return self.broker if self.connected else None
