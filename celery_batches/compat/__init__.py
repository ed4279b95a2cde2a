"""All that we know of Celery beyond its public API. kombu's transports are in ``brokers``.

Here are the differences between its versions. ``hooks`` lists every patch, and ``check`` stops a
worker at start-up if Celery lacks a private name that the other modules use.
"""

import celery

VERSION = tuple(celery.version_info[:2])
NEWEST_TESTED = 5, 7

HAS_SOFT_SHUTDOWN = VERSION >= (5, 5)
#: A timed-out task that may not be acked is requeued, where before it was rejected.
TIMEOUT_REQUEUES = VERSION >= (5, 5)
#: ``Reject(requeue=False)`` stores FAILURE and calls the errbacks.
REJECT_IS_A_FAILURE = VERSION >= (5, 7)
