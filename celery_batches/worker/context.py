"""What all the parts of one consumer share."""

import time
from dataclasses import dataclass

from ..brokers import Connector
from ..compat.types import Consumer
from ..core.engine import Engine
from ..options import Settings
from .loop import Loop
from .tasks import TaskTable


class SystemClock:
    @property
    def now(self) -> float:
        return time.monotonic()

    @property
    def wall(self) -> float:
        return time.time()


@dataclass
class Context:
    #: Celery's.
    consumer: Consumer
    settings: Settings
    engine: Engine
    loop: Loop
    tasks: TaskTable
    connector: Connector


class Part:
    """One of the things that stand between the engine and Celery."""

    def __init__(self, context: Context) -> None:
        self.consumer = context.consumer
        self.settings = context.settings
        self.engine = context.engine
        self.registry = context.engine.registry
        self.settlement = context.engine.settlement
        self.history = context.engine.history
        self.loop = context.loop
        self.tasks = context.tasks
        self.connector = context.connector
