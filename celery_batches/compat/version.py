"""The Celery release in use, as major and minor."""

import celery

VERSION = tuple(celery.version_info[:2])
