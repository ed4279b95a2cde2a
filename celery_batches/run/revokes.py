"""Revokes in the result backend, for brokers that have no place for them.

Each is a state under an id that is made from the request's. Under the request's own, it would
change what callers see of ordinary tasks, and a retry could overwrite it.
"""

import uuid
from collections.abc import Sequence
from typing import Any

from celery import states
from celery.backends.base import BaseKeyValueStoreBackend

from ..core.chunks import CHUNK, chunks
from ..request import SimpleRequest


def _id_of(name: str) -> str:
    return str(uuid.uuid5(uuid.NAMESPACE_URL, f"celery-batches:v1:revoked:{name!a}"))


def store(backend: Any, names: Sequence[str]) -> None:
    for id in map(_id_of, names):
        backend.store_result(id, None, states.REVOKED, request=SimpleRequest(id))


def find(backend: Any, names: Sequence[str]) -> set[str]:
    """Return those of these ids and stamps that have been revoked."""

    def may_have_any(some: Sequence[str]) -> bool:
        if not isinstance(backend, BaseKeyValueStoreBackend):
            return True
        try:
            found = backend.mget([backend.get_key_for_task(_id_of(name)) for name in some])
        except NotImplementedError:
            return True
        return any(found.values() if hasattr(found, "values") else found)

    def is_revoked(name: str) -> bool:
        return bool(backend.get_task_meta(_id_of(name), cache=False)["status"] == states.REVOKED)

    likely = filter(may_have_any, chunks(names, CHUNK))
    return {name for some in likely for name in some if is_revoked(name)}
