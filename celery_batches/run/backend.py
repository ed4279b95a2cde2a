"""What we need of a result backend and Celery does not offer: to see what it takes and what it
refuses, to tell an outage from a request's own fault, and to write in bulk."""

import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from functools import cached_property, partial
from typing import Any, NamedTuple

from celery import states, uuid
from celery.backends.base import DisabledBackend
from celery.backends.rpc import RPCBackend
from kombu.exceptions import EncodeError, OperationalError

from ..compat import hooks
from ..compat.tasks import REDIS_STORE_METHODS, connection_errors, meta_builder, raise_soft_limit_in
from ..core.chunks import bounded
from ..request import SimpleRequest

# Returns the places of the keys that it left alone, each with its value.
# ARGV: a state for each key, then their lifetime, then whether to replace a value.
_STORE = """
local lifetime, replace, kept = ARGV[#ARGV - 1], ARGV[#ARGV] == '1', {}
for n, key in ipairs(KEYS) do
  local old = not replace and redis.call('GET', key)
  if old then kept[#kept + 1] = {n, old} else
    if lifetime == '0' then redis.call('SET', key, ARGV[n])
    else redis.call('SETEX', key, lifetime, ARGV[n]) end
    redis.call('PUBLISH', key, ARGV[n])
  end
end
return kept
"""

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


class Write(NamedTuple):
    request: SimpleRequest
    state: str
    value: Any
    traceback: str | None = None
    children: Sequence[Any] = ()


def can_pipeline(backend: Any) -> bool:
    """Say whether this is the Redis backend, storing results as Celery wrote it."""
    module = sys.modules.get("celery.backends.redis")  # which cannot be imported without redis-py
    return module is not None and all(
        getattr(type(backend), name, None) is getattr(module.RedisBackend, name, False)
        and (name not in vars(backend) or name == hooks.STORE_RESULT.name)
        for name in REDIS_STORE_METHODS
    )


def read_successes(backend: Any, keys: Sequence[Any]) -> Iterator[bool]:
    for old in backend.mget(keys):
        yield bool(old) and backend.decode(old)["status"] == states.SUCCESS


def store_in_bulk(backend: Any, writes: Sequence[Write]) -> set[SimpleRequest]:
    """Store states in one round trip, or two, and return the requests that this took care of.

    A value that does not encode and an id that has succeeded before are left for Celery.
    """
    meta_of, key_of = meta_builder(backend), backend.get_key_for_task
    todo: dict[Any, tuple[Any, SimpleRequest]] = {}
    for write in writes:
        try:
            todo.setdefault(key_of(write[0].id), (backend.encode(meta_of(*write)), write[0]))
        except EncodeError:
            continue

    def store(keys: Iterable[Any], replace: int) -> list[tuple[Any, bytes]]:
        parts = list(bounded(keys, lambda key: len(todo[key][0])))
        with backend.client.pipeline(transaction=False) as pipe:
            for part in parts:
                values = [todo[key][0] for key in part]
                pipe.eval(_STORE, len(part), *part, *values, backend.expires or 0, replace)
            replies = zip(parts, pipe.execute(), strict=True)
            return [(part[place - 1], old) for part, kept in replies for place, old in kept]

    earlier = store(todo, replace=0)
    for key, old in earlier:
        if backend.decode(old)["status"] == states.SUCCESS:
            del todo[key]
    store((key for key, _ in earlier if key in todo), replace=1)
    return {request for _, request in todo.values()}
