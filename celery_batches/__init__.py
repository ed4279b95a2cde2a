"""Run many Celery task calls as one list."""

from .client.dead_letters import DeadLetter
from .client.payloads import InvalidPayload
from .client.publishing import PublishError
from .exceptions import PauseKey
from .mixins import LeaseMixin, RescheduleMixin
from .request import SimpleRequest
from .task import Batches
from .typed import BatchTask, batch_task

__all__ = [
    "BatchTask",
    "Batches",
    "DeadLetter",
    "InvalidPayload",
    "LeaseMixin",
    "PauseKey",
    "PublishError",
    "RescheduleMixin",
    "SimpleRequest",
    "batch_task",
]
