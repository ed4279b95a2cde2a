"""See what a result backend stores and refuses, and tell an outage from a request's own fault.

The difference decides a request's fate. After an outage it runs again. After a fault of its own,
such as a value that does not encode or an id that the database refuses, it fails, for it would do
the same each time. ``Watch.is_outage`` is the one rule, for batches and for tasks with a mixin.
"""

import re
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cached_property, partial
from typing import Any, TypeVar

from amqp.exceptions import MessageNacked
from celery import states, uuid
from celery.backends.base import DisabledBackend
from celery.backends.rpc import RPCBackend
from kombu.exceptions import EncodeError, OperationalError

from ..compat import hooks
from ..compat.tasks import connection_errors, raise_soft_limit_in
from ..compat.types import Backend, Task
from ..request import SimpleRequest

T = TypeVar("T")

#: The watch of the calling code, and all in this process, for a body's threads have no context.
_current: ContextVar["Watch | None"] = ContextVar("celery_batches_watch", default=None)
_watches: set["Watch"] = set()


class Watch:
    """Sees a run's calls to the backend. Asking later would be slow, and ``rpc://`` cannot say."""

    def __init__(self, task: Task, requests: Sequence[SimpleRequest] = (), dry: bool = False):
        self.backend = task.backend
        #: Writes are noted, and not made.
        self.dry = dry
        self._requests = requests
        self._accepted_ids: set[tuple[str, int]] = set()
        #: The final states that were stored for the requests, with their values, by id.
        self.results: dict[str, tuple[str, Any]] = {}
        #: What the latest call raised, if it was an outage.
        self.outage: BaseException | None = None
        #: Celery has published a retry.
        self.retried = False
        watch_app(task.app)
        _watch_backend(self.backend)

    @cached_property
    def ids(self) -> set[str]:
        return {request.id for request in self._requests}

    def __enter__(self) -> "Watch":
        self._token = _current.set(self)
        _watches.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        _watches.discard(self)
        _current.reset(self._token)

    def is_outage(self, error: BaseException, uses_backend: bool = True) -> bool:
        """Say whether an error means that the broker or the backend is down, and if so note it.

        The error's class seldom tells: each backend has its own, and a link or an errback may
        raise the same. So in doubt the backend is asked to store something else.
        """
        known = error is self.outage or isinstance(error, (OperationalError, MessageNacked))
        in_doubt = uses_backend and not isinstance(error, EncodeError)
        if known or (in_doubt and self.is_down()):
            self.outage = error
        return error is self.outage

    def is_down(self) -> bool:
        """Say whether the backend refuses a state that has nothing wrong with it."""
        try:
            _probe(self.backend)
        except Exception as error:
            raise_soft_limit_in(error)
            self.outage = error
            return True
        return False

    def call(self, function: Callable[[], T], tries: int = 1) -> T:
        """Call the backend. A second try outlasts an outage that ended before it was seen."""
        self.outage = None
        try:
            return function()
        except Exception as error:
            raise_soft_limit_in(error)
            if isinstance(error, connection_errors(self.backend)):  # here it is the backend's own
                self.outage = error
            if self.is_outage(error) or tries == 1 or isinstance(error, EncodeError):
                raise
        return self.call(function, tries - 1)

    def rehearse(self, id: str) -> None:
        """Raise what storing a state under this id would, without storing it there."""
        shape = _shape_of(id)
        if shape not in self._accepted_ids:
            self.call(partial(_probe, self.backend, *shape), tries=2)
            self._accepted_ids.add(shape)


def note_unpublished_retry(error: BaseException) -> None:
    if watch := _current.get():
        watch.is_outage(error, uses_backend=False)


def watch_app(app: object) -> None:
    """Celery makes a backend for each thread."""
    if not hooks.NEW_BACKEND.is_set(app):
        hooks.NEW_BACKEND.wrap(app, lambda make: _watch_backend(make()))


def _watch_backend(backend: Backend) -> Backend:
    if not vars(backend).get("batches_watched"):
        backend.batches_watched = True
        hooks.STORE_RESULT.wrap(backend, _store_result)
        hooks.COUNT_IN_CHORD.wrap(backend, _count_in_chord)
        hooks.MARK_AS_RETRY.wrap(backend, _mark_as_retry)
    return backend


def _store_result(store: Any, task_id: str, result: Any, state: str, *args: Any, **kw: Any) -> Any:
    current = _current.get()
    watches = [current] if current and task_id in current.ids else list(_watches)
    watches = [watch for watch in watches if task_id in watch.ids]
    call = partial(store, task_id, result, state, *args, **kw)
    if any(watch and watch.dry for watch in (current, *watches)):
        encoded = result
    else:
        encoded = current.call(call, tries=2) if current else call()
    if state in states.READY_STATES:
        for watch in watches:
            watch.results[task_id] = state, result
    return encoded


def _count_in_chord(count: Any, *args: Any, **kwargs: Any) -> Any:
    call = partial(count, *args, **kwargs)
    watch = _current.get()
    return watch.call(call) if watch else call()  # a second try might count twice


def _mark_as_retry(mark: Any, *args: Any, **kwargs: Any) -> Any:
    if watch := _current.get():
        watch.retried = True
    return mark(*args, **kwargs)


def keeps_states(backend: Backend) -> bool:
    """Say whether a worker can read a state back. On ``rpc://`` trying would declare a queue."""
    return bool(backend.persistent) and not isinstance(backend, (DisabledBackend, RPCBackend))


def _shape_of(id: object) -> tuple[str, int]:
    """Return what could make a backend refuse an id: its unusual characters and its length."""
    return "".join(sorted(set(re.findall("[^0-9A-Za-z-]", str(id))))), len(str(id))


def _probe(backend: Backend, characters: str = "", length: int = 0) -> None:
    """Store a state under a throwaway id that has these characters and at least this length."""
    if not keeps_states(backend):
        return
    id = (characters + uuid()).ljust(length, "0")
    token = _current.set(None)  # or the watch would answer a failed probe with another
    try:
        backend.store_result(id, None, states.STARTED, request=SimpleRequest(id))
        try:
            backend.forget(id)
        except Exception as error:  # where a backend cannot, it expires as any result does
            raise_soft_limit_in(error)
    finally:
        _current.reset(token)
