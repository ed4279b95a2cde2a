"""Signals, with the task as sender. The first two are sent in the worker's main process."""

from celery.utils.dispatch import Signal

__all__ = ["lease_lost", "request_failed", "task_rescheduled"]

#: A shutdown is about to return ``request`` to its queue.
task_rescheduled = Signal(name="task_rescheduled", providing_args={"request"})

#: The lease on ``request`` ran out, and another worker may have it now.
lease_lost = Signal(name="lease_lost", providing_args={"request"})

#: ``request`` has failed for good with ``exc``, which is also given as ``exception``. It is sent
#: just after :meth:`~celery_batches.Batches.on_request_failure`.
request_failed = Signal(name="request_failed", providing_args={"request", "exc", "exception"})
