"""Hand-back at shutdown and leases, for any task."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from celery import Task
from celery.exceptions import Ignore, Reject

from .options import with_options
from .request import SimpleRequest
from .run.backend import note_unpublished_retry
from .worker.bootstep import runtime_of
from .worker.ordinary import WITHDRAWN_KEY
from .worker.shutdown import does_nothing

Duration = float | str | timedelta


class _Tracked:
    """A task whose messages are kept in the worker's registry. It goes before ``Task``."""

    acks_late: bool
    #: By this the worker knows that it has a task of ours.
    batches_tracked = True
    has_payload = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if _is_hidden(cls) and not any(map(_is_hidden, cls.__bases__)):
            text = f"{cls.__name__} has Task before a batches mixin, so the mixin does nothing"
            warnings.warn(text, RuntimeWarning, stacklevel=2)

    @property
    def _task(self) -> Any:
        """The rest of the task's classes, which the type checker cannot know."""
        return super()

    def start_strategy(self: Any, app: Any, consumer: Any, **kwargs: Any) -> Callable[..., Any]:
        handler = self._task.start_strategy(app, consumer, **kwargs)
        return runtime_of(consumer).add_ordinary_task(self, handler)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._task.__call__(*args, **kwargs)
        finally:
            self._stop_if_withdrawn()

    def retry(self, *args: Any, **kwargs: Any) -> Any:
        self._stop_if_withdrawn()
        try:
            return self._task.retry(*args, **kwargs)
        except Reject as refusal:  # Celery drops a request whose retry it could not publish
            note_unpublished_retry(refusal.reason)
            raise

    def push_request(self, *args: Any, **kwargs: Any) -> None:
        # A task with its own __call__ goes through Task.__call__, which on older versions of
        # Celery hides the running request behind an empty one.
        self._task.push_request(*args, **{**vars(self._task.request), **kwargs})

    def _stop_if_withdrawn(self) -> None:
        """Keep a run that cannot be killed from storing a state, once it has been handed back."""
        request = self._task.request
        if (request.delivery_info or {}).get(WITHDRAWN_KEY):
            raise Ignore("The request has gone to another worker")


def _is_hidden(cls: type) -> bool:
    """Say whether ``Task`` comes before the mixin, whose methods are then never called."""
    order = cls.__mro__
    return Task in order and _Tracked in order[order.index(Task) :]


@with_options
class RescheduleMixin(_Tracked):
    """Return a task's unstarted work, and by option its running work, when the worker shuts down.

    ::

        class Resilient(RescheduleMixin, LeaseMixin, Task): ...
    """

    reschedule_on_shutdown: bool
    shutdown_grace: Duration

    @does_nothing
    def on_reschedule(self, request: SimpleRequest) -> None:
        """Called in the main process just before a shutdown returns a request to its queue.

        If ``request.started``, the run has been ended where the pool allows, without the chance
        to clean up: release its locks here. An error is logged and changes nothing.
        """


@with_options
class LeaseMixin(_Tracked):
    """Renew the claim on a task's messages while the worker lives, given the ``lease`` option."""

    lease: Duration | None
    lease_max: Duration | None
