"""Build a report in one worker at a time, and free its lock when a shutdown hands it back.

Start two workers and send a report. Stop the worker that took it, and the other builds it::

    export REDIS_URL=redis://localhost:6379/0
    celery -A examples.unique_lock worker -n one@%h
    celery -A examples.unique_lock worker -n two@%h
    celery -A examples.unique_lock call build_report --args '["sales"]'
"""

import os
import time
from contextlib import suppress

from celery import Celery, Task
from redis import Redis
from redis.exceptions import LockNotOwnedError

from celery_batches import RescheduleMixin

app = Celery(broker=os.environ["REDIS_URL"], backend=os.environ["REDIS_URL"])
redis = Redis.from_url(os.environ["REDIS_URL"])


def lock(report):
    return redis.lock(f"lock:{report}", timeout=3600)


def unlock(report, task_id):
    with suppress(LockNotOwnedError):
        lock(report).do_release(task_id)


class Unique(RescheduleMixin, Task):
    def on_reschedule(self, request):
        # The run was killed before its `finally`. A request that only waited took no lock.
        if request.started:
            unlock(request.args[0], request.id)


@app.task(name="build_report", base=Unique, bind=True, acks_late=True, reschedule_on_shutdown=True)
def build_report(self, report):
    if not lock(report).acquire(blocking=False, token=self.request.id):
        if redis.get(f"lock:{report}") in (None, self.request.id.encode()):
            # An earlier run of this very request may have crashed. Try until its lock expires.
            raise self.retry(countdown=2, max_retries=2000)
        return f"{report} is already being built"
    try:
        print(f"building {report}")
        time.sleep(float(os.environ.get("BUILD_SECONDS", 20)))
        return f"{report} built by {self.request.hostname}"
    finally:
        unlock(report, self.request.id)
