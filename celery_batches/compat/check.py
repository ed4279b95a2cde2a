"""Say at start-up if this Celery is not one that we know. ``brokers`` checks the transports."""

import functools
import logging
import operator
from collections.abc import Iterable
from typing import Any

import celery
from billiard.pool import ApplyResult
from celery.backends.base import BaseBackend
from celery.worker.consumer import Events
from celery.worker.request import Request

from . import VERSION

logger = logging.getLogger(__name__)

NEWEST_TESTED = 5, 7

_CONSUMER = "app._get_backend", "conninfo._establish_connection"
_PREFETCH = "_maximum_prefetch_restored", "_restore_prefetch_count_after_connection_restart"
_PREFORK = (
    *("pool._pool._pool", "pool._pool._busy_workers", "pool._pool._putlock"),
    *("controller.semaphore._waiting", "timer._queue"),
)
_JOB = "_cache", "_job", "_write_to", "_worker_pid"


def absent(subject: Any, names: Iterable[str]) -> list[str]:
    """Return those of the dotted attribute names that do not resolve."""
    missing = []
    for name in names:
        try:
            operator.attrgetter(name)(subject)
        except AttributeError:
            missing.append(name)
    return missing


def check(consumer: Any) -> None:
    """Call once the pool has started."""
    if VERSION > NEWEST_TESTED:
        warn_once(f"celery-batches has not been tested with Celery {celery.__version__}")
    missing = absent(consumer, _CONSUMER + _PREFETCH * (VERSION >= (5, 3)))
    missing += absent(Request, ["_payload", "_announce_revoked"]) + absent(Events, ["_close"])
    missing += absent(BaseBackend, ["_get_result_meta"])
    if consumer.pool.uses_semaphore and consumer.hub:
        process = next(iter(getattr(consumer.pool._pool, "_pool", ())), None)
        missing += absent(consumer, _PREFORK) + absent(ApplyResult({}, None), _JOB)
        missing += absent(process, ["_is_alive"] if process else [])
    if missing:
        warn_once(
            f"Celery {celery.__version__} lacks {', '.join(missing)}, which celery-batches uses. "
            "Reconnects, shutdowns or revokes may fail: install a Celery that it is tested with."
        )


@functools.cache
def warn_once(text: str) -> None:
    logger.warning("%s", text)
