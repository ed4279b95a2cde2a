"""Store many states at once, on the result backends where that gives just what Celery would."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from celery import states
from kombu.exceptions import EncodeError

from ..compat.tasks import (
    DJANGO_STORE_METHODS,
    REDIS_STORE_METHODS,
    is_stock,
    meta_builder,
    rows_for,
)
from ..compat.types import Backend
from ..core.chunks import CHUNK, bounded
from ..request import SimpleRequest, context_of

# Returns the places of the keys that it left alone, each with its value.
# ARGV: whether to replace a value, then a state and its lifetime for each key.
_STORE = """
local replace, kept = ARGV[1] == '1', {}
for n, key in ipairs(KEYS) do
  local old = not replace and redis.call('GET', key)
  if old then kept[#kept + 1] = {n, old} else
    local state, lifetime = ARGV[2 * n], ARGV[2 * n + 1]
    if lifetime == '0' then redis.call('SET', key, state)
    else redis.call('SETEX', key, lifetime, state) end
    redis.call('PUBLISH', key, state)
  end
end
return kept
"""


class Write(NamedTuple):
    request: SimpleRequest
    state: str
    value: Any
    traceback: str | None = None
    children: Sequence[Any] = ()


#: Stores states, and returns the requests that it took care of. The others are left for Celery.
Writer = Callable[[Backend, Sequence[Write]], set[SimpleRequest]]


def writer_for(backend: Backend) -> Writer | None:
    # Neither module can be imported without its library.
    if is_stock(backend, "celery.backends.redis", "RedisBackend", REDIS_STORE_METHODS):
        return store_in_redis
    module = "django_celery_results.backends.database"
    if is_stock(backend, module, "DatabaseBackend", DJANGO_STORE_METHODS):
        return store_in_django
    return None


def read_successes(backend: Any, requests: Sequence[SimpleRequest]) -> list[SimpleRequest]:
    """Return the requests for which Redis has a result, in one round trip."""
    stored = backend.mget([backend.get_key_for_task(request.id) for request in requests])
    pairs = zip(requests, stored, strict=True)
    return [request for request, old in pairs if _is_success(backend, old)]


def _is_success(backend: Any, stored: bytes | None) -> bool:
    return bool(stored) and backend.decode(stored)["status"] == states.SUCCESS


def store_in_redis(backend: Any, writes: Sequence[Write]) -> set[SimpleRequest]:
    """Store states in one round trip, or two if some have one already.

    A value that does not encode and an id that has succeeded before are left for Celery.
    """
    meta_of = meta_builder(backend)
    key_of = backend.get_key_for_task
    todo: dict[Any, tuple[Any, Write]] = {}
    for write in writes:
        try:
            todo.setdefault(key_of(write.request.id), (backend.encode(meta_of(*write)), write))
        except EncodeError:
            continue

    def store(keys: Iterable[Any], replace: int) -> list[tuple[Any, bytes]]:
        parts = list(bounded(keys, lambda key: len(todo[key][0])))
        with backend.client.pipeline(transaction=False) as pipe:
            for part in parts:
                arguments = [replace]
                for value, write in (todo[key] for key in part):
                    arguments += [value, _lifetime(backend, write.state)]
                pipe.eval(_STORE, len(part), *part, *arguments)
            replies = zip(parts, pipe.execute(), strict=True)
            return [(part[place - 1], old) for part, kept in replies for place, old in kept]

    # Celery never overwrites a success, and only decoding a state shows whether it is one.
    earlier = store(todo, replace=0)
    for key, old in earlier:
        if _is_success(backend, old):
            del todo[key]
    store((key for key, _ in earlier if key in todo), replace=1)
    return {write.request for _, write in todo.values()}


def _lifetime(backend: Any, state: str) -> int:
    """Return a state's seconds, or 0 for ever. From Celery 5.7 a failure has its own setting."""
    own = getattr(backend, "failure_expires", None) if state == states.FAILURE else None
    return (backend.expires if own is None else own) or 0


def store_in_django(backend: Any, writes: Sequence[Write]) -> set[SimpleRequest]:
    """Upsert the rows that django-celery-results would, unless something watches them be saved."""
    from django.db import connections, router
    from django.db.models import signals

    model = backend.TaskModel
    features = connections[router.db_for_write(model)].features
    watched = signals.pre_save.has_listeners(model) or signals.post_save.has_listeners(model)
    if watched or not getattr(features, "supports_update_conflicts", False):  # Django 4.1
        return set()
    rows, store = rows_for(backend)
    done: dict[Any, SimpleRequest] = {}
    for request, state, value, traceback, children in writes:
        context = context_of(request)
        context.children.extend(children)
        if request.id not in done:
            try:
                store(request.id, backend.encode_result(value, state), state, traceback, context)
            except EncodeError:
                continue
            done[request.id] = request
    if rows:  # of one call, all are STARTED or none is, so they have the same fields
        target = ["task_id"] if features.supports_update_conflicts_with_target else None
        model.objects.bulk_create(
            [model(**row) for row in rows],
            batch_size=CHUNK,
            update_conflicts=True,
            unique_fields=target,
            update_fields=[*(rows[0].keys() - {"task_id"}), "date_done"],
        )
    return set(done.values())
