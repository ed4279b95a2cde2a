"""Drop a call while an equal one waits, with celery-singleton or celery-once.

Each lock is released as its batch begins, so a retry, or a call that comes while the body runs,
is not dropped. A call that is revoked or expires never begins, so give the locks an expiry.
"""

import json
import os

from celery import Celery
from celery_once import QueueOnce
from celery_singleton import Singleton

from celery_batches import Batches

URL = os.environ["REDIS_URL"]
app = Celery(broker=URL, backend=URL)
app.conf.ONCE = {"backend": "celery_once.backends.Redis", "settings": {"url": URL}}


class SingletonBatches(Singleton, Batches):
    lock_expiry = 600

    def apply_async(self, *args, **options):
        base = Batches if options.get("retries") else Singleton
        return base.apply_async(self, *args, **options)

    def before_start(self, task_id, args, kwargs):
        for request in args[0]:
            self.release_lock(request.args, request.kwargs)

    def on_success(self, *_):
        """The locks are released already."""

    on_failure = on_success


class OnceBatches(QueueOnce, Batches):
    once = {"graceful": True, "timeout": 600}

    def get_key(self, args=None, kwargs=None):
        return f"qo_{self.name}_{json.dumps([args or [], kwargs or {}], sort_keys=True)}"

    def before_start(self, task_id, args, kwargs):
        for request in args[0]:
            self.once_backend.clear_lock(self.get_key(request.args, request.kwargs))

    def after_return(self, *_):
        """The locks are released already."""


def refresh(requests):
    for request in requests:
        request.succeed(request.kwargs["page"])


with_singleton = app.task(name="singleton", base=SingletonBatches, flush_interval=1)(refresh)
with_once = app.task(name="once", base=OnceBatches, flush_interval=1)(refresh)
