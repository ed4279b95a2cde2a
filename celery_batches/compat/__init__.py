"""All that we know of Celery beyond its public API. kombu's transports are in ``brokers``.

Here are the differences between its versions. ``hooks`` lists every patch, ``check`` looks for
every private name at start-up, and the other modules use them.
"""

import celery

VERSION = tuple(celery.version_info[:2])

HAS_SOFT_SHUTDOWN = VERSION >= (5, 5)
#: A timed-out task that may not be acked is requeued, where before it was rejected.
TIMEOUT_REQUEUES = VERSION >= (5, 5)
#: ``Reject(requeue=False)`` stores FAILURE and calls the errbacks.
REJECT_IS_A_FAILURE = VERSION >= (5, 7)
