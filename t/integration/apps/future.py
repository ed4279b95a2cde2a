"""A Celery that is later than any that has been tested."""

import celery

celery.version_info = celery.version_info._replace(minor=99)

from t.harness.tasks import app  # noqa: E402

__all__ = ["app"]
