"""A worker that tells which private names it has, on a Celery that may have lost one."""

import operator
import os

from celery.utils.imports import symbol_by_name
from celery.worker.control import inspect_command

from t.harness.tasks import app

__all__ = ["app"]

if removed := os.environ.get("T_REMOVED"):
    owner, _, attribute = removed.rpartition(".")
    delattr(symbol_by_name(owner), attribute)


@inspect_command()
def lacking(state, names):
    consumer = state.consumer
    owners = {"consumer": consumer, "process": consumer.pool._pool._pool[0]}

    def has(owner, _, name):
        try:
            operator.attrgetter(name)(owners[owner])
        except AttributeError:
            return False
        return True

    return {"lacking": [name for name in names if not has(*name.partition("."))]}
