"""What a body may raise, beside Celery's own exceptions."""

from datetime import timedelta

from celery.exceptions import TaskPredicate

from .options import DELAY


class PauseKey(TaskPredicate):  # type: ignore[misc]
    """Hold the batch's key back for some seconds. Without ``flush_key``, that is the whole task.

    The requests that have no outcome keep their place, and run again first. That uses no retry.
    ``seconds`` may be text, as in a ``Retry-After`` header.
    """

    def __init__(self, seconds: float | str | timedelta) -> None:
        number = DELAY.read(seconds)
        if number is None:
            raise ValueError(f"PauseKey takes {DELAY.description}, not {seconds!r}")
        super().__init__(number)
        self.seconds: float = number
