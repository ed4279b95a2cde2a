"""A later Celery and kombu, which have renamed private names that we use."""

import inspect

import celery
from kombu.transport import redis

for module, old in [(redis, "_q_for_pri")]:
    exec(inspect.getsource(module).replace(old, f"{old}_renamed"), vars(module))
celery.version_info = celery.version_info._replace(minor=99)

from t.harness.tasks import app  # noqa: E402

__all__ = ["app"]
