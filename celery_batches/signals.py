"""Signals, sent in the worker's main process with the task as sender."""

from celery.utils.dispatch import Signal

__all__ = ["lease_lost", "task_rescheduled"]

#: A shutdown is about to return ``request`` to its queue.
task_rescheduled = Signal(name="task_rescheduled", providing_args={"request"})

#: The lease on ``request`` ran out, and another worker may have it now.
lease_lost = Signal(name="lease_lost", providing_args={"request"})
