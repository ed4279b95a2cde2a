"""What we need of a result backend and Celery does not offer."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from celery import states, uuid
from celery.backends.base import DisabledBackend
from celery.backends.rpc import RPCBackend
from kombu.exceptions import EncodeError

from . import compat
from .core.chunks import bounded
from .request import SimpleRequest

# ARGV: a result for each key, then their lifetime.
_STORE = """
for n, key in ipairs(KEYS) do
  if ARGV[#ARGV] == '0' then redis.call('SET', key, ARGV[n])
  else redis.call('SETEX', key, ARGV[#ARGV], ARGV[n]) end
  redis.call('PUBLISH', key, ARGV[n])
end
"""


class Unreachable(Exception):
    """The backend or the broker would not take an outcome."""


@dataclass
class Stored:
    """The final results that a body stored itself: state and value by task id."""

    results: dict[str, tuple[str, Any]] = field(default_factory=dict)
    #: Note them, but keep them from the backend.
    dry: bool = False


_watcher: ContextVar[Stored | None] = ContextVar("celery_batches_stored", default=None)


@contextlib.contextmanager
def watching(backend: Any, stored: Stored) -> Iterator[None]:
    """Note what is stored meanwhile. Asking afterwards would be slow, and ``rpc://`` cannot say."""
    if not vars(backend).get("_batches_watched"):
        store = backend.store_result

        def store_result(task_id: str, result: Any, state: str, *args: Any, **kwargs: Any) -> Any:
            seen = _watcher.get()
            encoded = (
                result if seen and seen.dry else store(task_id, result, state, *args, **kwargs)
            )
            if seen and state in states.READY_STATES:
                seen.results[task_id] = state, result
            return encoded

        backend.store_result, backend._batches_watched = store_result, True
    token = _watcher.set(stored)
    try:
        yield
    finally:
        _watcher.reset(token)


def keeps_states(backend: Any) -> bool:
    """Say whether a worker can read a state back. On ``rpc://`` trying would declare a queue."""
    return bool(backend.persistent) and not isinstance(backend, (DisabledBackend, RPCBackend))


def check_writable(backend: Any, context: Any) -> None:
    """Raise ``Unreachable`` if the backend would not take a request's state.

    A chain is sent before the result is stored. Unchecked, each rerun in an outage would send it.
    """
    if not keeps_states(backend):
        return
    # The request's own state may be a checkpoint, so this uses another id. In case the id is the
    # trouble, that one is as long and has the same unusual characters.
    unusual = "".join(set(re.findall("[^0-9A-Za-z-]", str(context.id))))
    id = (unusual + uuid()).ljust(len(str(context.id)), "0")
    stored = False
    try:
        backend.store_result(id, None, states.STARTED, request=context)
        stored = True
        backend.forget(id)  # where a backend cannot, it expires as any result does
    except Exception as exc:
        compat.raise_soft_limit_in(exc)
        if not (stored or isinstance(exc, EncodeError)):
            raise Unreachable(repr(exc)) from exc


def can_pipeline(backend: Any) -> bool:
    """Say whether this is the Redis backend, storing results as Celery wrote it."""
    module = sys.modules.get("celery.backends.redis")  # which cannot be imported without redis-py
    return module is not None and all(
        getattr(type(backend), name, None) is getattr(module.RedisBackend, name, False)
        for name in compat.REDIS_BACKEND_STORE_METHODS
    )


def store_successes(
    backend: Any, successes: Sequence[tuple[SimpleRequest, Any]]
) -> set[SimpleRequest]:
    """Store results in two round trips, and return the requests that this took care of.

    A value that does not encode and an id that has succeeded before are left for
    ``mark_as_done``.
    """
    keys: Sequence[Any] = [backend.get_key_for_task(request.id) for request, _ in successes]
    meta_of = compat.success_meta(backend)
    writes: dict[Any, Any] = {}
    done = set()
    for (request, value), key, old in zip(successes, keys, backend.mget(keys), strict=True):
        if key in writes or (old and backend.decode(old)["status"] == states.SUCCESS):
            continue
        with contextlib.suppress(EncodeError):
            writes[key] = backend.encode(meta_of(request, value))
            done.add(request)

    with backend.client.pipeline(transaction=False) as pipe:
        for part in bounded(writes.items(), lambda write: len(write[1])):
            keys, values = zip(*part, strict=True)
            pipe.eval(_STORE, len(keys), *keys, *values, backend.expires or 0)
        pipe.execute()
    return done
