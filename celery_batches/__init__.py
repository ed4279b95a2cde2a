"""Run many Celery task calls as one list."""

from .mixins import LeaseMixin, RescheduleMixin
from .request import SimpleRequest
from .task import Batches

__all__ = ["Batches", "LeaseMixin", "RescheduleMixin", "SimpleRequest"]
