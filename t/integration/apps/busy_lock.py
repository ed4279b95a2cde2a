"""A lock of kombu's is held as the lease thread starts, which a race brings about now and then.

The lock is a green one from Python 3.12.
"""

import time

from kombu.transport.redis import Channel

from celery_batches.worker.renewal import Renewer
from t.harness.tasks import app

__all__ = ["app"]

start = Renewer.start


def start_under_lock(*args):
    with vars(Channel)["client"].lock:
        start(*args)
        time.sleep(1)


Renewer.start = start_under_lock
