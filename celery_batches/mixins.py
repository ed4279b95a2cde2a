"""Hand-back at shutdown and leases, for any task."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from amqp.exceptions import MessageNacked
from celery import Task
from celery.exceptions import Ignore, Reject
from kombu.exceptions import OperationalError

from . import compat, results
from .options import app_default
from .request import SimpleRequest
from .worker.bootstep import runtime_of
from .worker.single_runs import CHECK_KEY, WITHDRAWN_KEY, Unrecordable

Duration = float | str | timedelta


class _Tracked:
    """A task whose messages are kept in the worker's registry. It goes before ``Task``."""

    acks_late: bool
    backend: Any

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if _is_hidden(cls) and not any(map(_is_hidden, cls.__bases__)):
            text = f"{cls.__name__} has Task before a batches mixin, so the mixin does nothing"
            warnings.warn(text, RuntimeWarning, stacklevel=2)

    @property
    def _task(self) -> Any:
        """The rest of the task's classes, which the type checker cannot know."""
        return super()

    def start_strategy(self, app: Any, consumer: Any, **kwargs: Any) -> Callable[..., Any]:
        handler = self._task.start_strategy(app, consumer, **kwargs)
        return runtime_of(consumer).track(self, handler)

    def before_start(self, task_id: str, args: Any, kwargs: Any) -> None:
        self._stop_if_unrecordable()
        self._task.before_start(task_id, args, kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._stop_if_unrecordable()  # subclasses often replace one of these two without super()
        try:
            return self._task.__call__(*args, **kwargs)
        finally:
            self._stop_if_withdrawn()

    def retry(self, *args: Any, **kwargs: Any) -> Any:
        self._stop_if_withdrawn()
        try:
            return self._task.retry(*args, **kwargs)
        except Reject as refusal:  # Celery drops a request whose retry it could not publish
            if self.acks_late and isinstance(refusal.reason, (OperationalError, MessageNacked)):
                raise Unrecordable(repr(refusal.reason), requeue=True) from refusal.reason
            raise

    def push_request(self, *args: Any, **kwargs: Any) -> None:
        # A task with its own __call__ goes through Task.__call__, which on older versions of
        # Celery hides the running request behind an empty one.
        self._task.push_request(*args, **{**vars(self._task.request), **kwargs})

    def _stop_if_withdrawn(self) -> None:
        if (self._task.request.delivery_info or {}).get(WITHDRAWN_KEY):
            raise Ignore("The request has gone to another worker")

    def _stop_if_unrecordable(self) -> None:
        request = self._task.request
        asked = (request.delivery_info or {}).pop(CHECK_KEY, False)
        if asked and (request.chord or not compat.ignores_result(self, request)):
            try:
                results.check_writable(self.backend, request)
            except results.Unreachable as refusal:
                raise Unrecordable(str(refusal), requeue=True) from refusal.__cause__


def _is_hidden(cls: type) -> bool:
    order = cls.__mro__
    return Task in order and _Tracked in order[order.index(Task) :]


class RescheduleMixin(_Tracked):
    """Return a task's unstarted work, and by option its running work, when the worker shuts down.

    ::

        class Resilient(RescheduleMixin, LeaseMixin, Task): ...
    """

    reschedule_on_shutdown: bool = app_default()
    shutdown_grace: Duration = app_default()

    def on_reschedule(self, request: SimpleRequest) -> None:
        """Called in the main process just before a shutdown returns a request to its queue.

        If ``request.started``, the run has been ended where the pool allows, without the chance
        to clean up: release its locks here. An error is logged and changes nothing.
        """


class LeaseMixin(_Tracked):
    """Renew the claim on a task's messages while the worker lives, given the ``lease`` option."""

    lease: Duration | None = app_default()
    lease_max: Duration | None = app_default()
