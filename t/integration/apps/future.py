"""A later Celery and kombu, which have renamed private names that we use."""

import inspect

import celery
from celery.worker import request

for module, old in [(request, "_announce_revoked")]:
    exec(inspect.getsource(module).replace(old, f"{old}_renamed"), vars(module))
celery.version_info = celery.version_info._replace(minor=99)

from t.harness.tasks import app  # noqa: E402

__all__ = ["app"]
