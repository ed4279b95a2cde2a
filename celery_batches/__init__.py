"""Run many Celery task calls as one list."""

from .mixins import LeaseMixin, RescheduleMixin
from .payloads import InvalidPayload
from .publishing import PublishError
from .request import SimpleRequest
from .task import Batches
from .typed import BatchTask, batch_task

__all__ = [
    "BatchTask",
    "Batches",
    "InvalidPayload",
    "LeaseMixin",
    "PublishError",
    "RescheduleMixin",
    "SimpleRequest",
    "batch_task",
]
