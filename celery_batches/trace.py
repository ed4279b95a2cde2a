"""The name under which 0.11 runs a batch directly."""

from .run.batch import apply_batches_task

__all__ = ["apply_batches_task"]
