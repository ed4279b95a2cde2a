"""Run many Celery task calls as one list."""

from .client.payloads import InvalidPayload
from .client.publishing import PublishError
from .mixins import LeaseMixin, RescheduleMixin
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
