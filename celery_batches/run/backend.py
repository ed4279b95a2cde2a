"""What we need of a result backend and Celery does not offer: to see what it takes and what it
refuses, and to tell an outage from a request's own fault."""

import re
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cached_property, partial
from typing import Any

from celery import states, uuid
from celery.backends.base import DisabledBackend
from celery.backends.rpc import RPCBackend
from kombu.exceptions import EncodeError, OperationalError

from ..compat import hooks
from ..compat.tasks import connection_errors, raise_soft_limit_in
from ..request import SimpleRequest

#: The watch of the calling code, and all in this process, for a body's threads have no context.
_current: ContextVar["Watch | None"] = ContextVar("celery_batches_watch", default=None)
_watches: set["Watch"] = set()


class Watch:
    """Sees a run's calls to the backend. Asking later would be slow, and ``rpc://`` cannot say."""

    def __init__(self, task: Any, requests: Sequence[SimpleRequest] = (), dry: bool = False):
        self.backend, self._requests, self.dry = task.backend, requests, dry
        #: The final states that were stored for the requests, with their values, by id.
        self.results: dict[str, tuple[str, Any]] = {}
        #: What the latest write raised, if it was an outage.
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

    def write(self, call: Callable[[], Any], tries: int) -> Any:
        """The one policy: an error is an outage if it is a connection's, or if the backend takes
        no other state either. Otherwise it is the request's own, unless a second try works."""
        self.outage = None
        try:
            return call()
        except Exception as error:
            raise_soft_limit_in(error)
            if isinstance(error, EncodeError):
                raise
            lost = isinstance(error, (OperationalError, *connection_errors(self.backend)))
            if lost or refusal(self.backend):
                self.outage = error
            if self.outage or tries == 1:
                raise
        return self.write(call, tries - 1)


def note_outage(error: BaseException) -> None:
    if watch := _current.get():
        watch.outage = error


def watch_app(app: Any) -> None:
    """Celery makes a backend for each thread."""
    if hooks.NEW_BACKEND.name not in vars(app):
        hooks.NEW_BACKEND.wrap(app, lambda make: _watch_backend(make()))


def _watch_backend(backend: Any) -> Any:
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
        encoded = current.write(call, tries=2) if current else call()
    if state in states.READY_STATES:
        for watch in watches:
            watch.results[task_id] = state, result
    return encoded


def _count_in_chord(count: Any, *args: Any, **kwargs: Any) -> Any:
    call, watch = partial(count, *args, **kwargs), _current.get()
    return watch.write(call, tries=1) if watch else call()  # a second try might count twice


def _mark_as_retry(mark: Any, *args: Any, **kwargs: Any) -> Any:
    if watch := _current.get():
        watch.retried = True
    return mark(*args, **kwargs)


def keeps_states(backend: Any) -> bool:
    """Say whether a worker can read a state back. On ``rpc://`` trying would declare a queue."""
    return bool(backend.persistent) and not isinstance(backend, (DisabledBackend, RPCBackend))


def shape_of(id: object) -> tuple[str, int]:
    """Return what could make a backend refuse an id: its unusual characters and its length."""
    return "".join(sorted(set(re.findall("[^0-9A-Za-z-]", str(id))))), len(str(id))


def refusal(backend: Any, like: str = "") -> Exception | None:
    """Store a state under a throwaway id, shaped like the given one, and return any error."""
    if not keeps_states(backend):
        return None
    unusual, length = shape_of(like)
    id, stored = (unusual + uuid()).ljust(length, "0"), False
    token = _current.set(None)
    try:
        backend.store_result(id, None, states.STARTED, request=SimpleRequest(id))
        stored = True
        backend.forget(id)  # where a backend cannot, it expires as any result does
    except Exception as error:
        raise_soft_limit_in(error)
        return None if stored else error
    finally:
        _current.reset(token)
    return None
