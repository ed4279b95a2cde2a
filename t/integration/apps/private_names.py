"""A worker that tells which private names it has, on a Celery that may have renamed one."""

import importlib
import inspect
import operator
import os

from celery.worker.control import inspect_command

if renamed := os.environ.get("T_RENAMED"):
    path, _, old = renamed.rpartition(".")
    module = importlib.import_module(path)
    exec(inspect.getsource(module).replace(old, f"{old}_renamed"), vars(module))

from t.harness.tasks import app

__all__ = ["app"]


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
