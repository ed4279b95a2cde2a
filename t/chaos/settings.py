"""All that the run configures. No batch task of this package has a safety option."""

from .workload import PARTITIONS, document, key_of

#: The defaults of ``lease`` and of ``park_after``, and what a quick run has for both.
DEFAULT_WAIT = 60
QUICK_WAIT = 4
MAX_CRASHES = 3

_KEYED = {"flush_interval": 0.5, "flush_key": lambda request: key_of(request.args[0])}
BATCH_TASKS = {
    "batch": {"flush_every": 50, "flush_interval": 0.3},
    "keyed": {
        **_KEYED,
        "flush_every": 20,
        "max_batches_per_key": 1,
        "coalesce": lambda request: document(request.args[0]),
    },
    "ordered": {**_KEYED, "flush_every": 50, "partitions": PARTITIONS},
    "served": {"flush_every": 20, "flush_interval": 0},
}


def for_workers(broker, options, backend_url, wait):
    """Return the workers' Celery settings."""
    conf = {
        "broker_transport_options": dict(options),
        "result_backend": backend_url,
        # Otherwise Celery opens a connection for each greenlet and leaves it to the collector.
        "result_backend_thread_safe": True,
        # One of the faults needs this.
        "worker_pool_restarts": True,
        # With the default, RabbitMQ takes several minutes to notice each silent connection.
        "broker_heartbeat": 3,
    }
    if wait != DEFAULT_WAIT:
        conf |= {"batches_lease": wait, "batches_park_after": wait, "worker_lost_wait": 2}
    if broker == "sqs":
        # What SQS gives to the open poll of a killed worker has no lease yet.
        conf["broker_transport_options"]["visibility_timeout"] = 2 * wait
    return conf


def for_tasks(wait):
    """An ordinary task with a mixin keeps Celery's defaults, and so needs these."""
    late = {"acks_late": True, "reject_on_worker_lost": True, "lease": wait}
    return {"single": {**late, "reschedule_on_shutdown": True, "shutdown_grace": 0.3}}


def for_old_workers(broker, conf):
    """Return the settings with which 1.1 is as safe as it can be."""
    conf = {**conf, "broker_channel_error_retry": True}
    conf.pop("batches_park_after", None)
    if broker == "redis":
        conf["broker_transport_options"] = {"socket_timeout": 5, "socket_connect_timeout": 5}
    return conf


def for_old_tasks(wait):
    safe = {"acks_late": True, "lease": wait, "max_crashes": MAX_CRASHES}
    batches = {name: {**safe, "dead_letter_queue": f"{name}.dead"} for name in BATCH_TASKS}
    return for_tasks(wait) | batches
