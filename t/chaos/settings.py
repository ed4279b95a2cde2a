"""What a careful user would configure."""

LEASE = 3


def for_workers(broker, options, backend_url, baseline):
    """Return the workers' Celery settings."""
    conf = {
        "broker_connection_max_retries": None,
        "broker_connection_retry_on_startup": True,
        "broker_channel_error_retry": True,
        "broker_heartbeat": 3,
        "result_backend": backend_url,
        # Otherwise Celery opens a connection for each greenlet and leaves it to the collector.
        "result_backend_thread_safe": True,
        "result_backend_always_retry": True,
        "result_backend_max_sleep_between_retries_ms": 500,
        "redis_socket_timeout": 3,
        "redis_socket_connect_timeout": 3,
        "redis_backend_health_check_interval": 2,
        "worker_pool_restarts": True,
        # The default of 10 s would make every killed child the slowest thing to recover.
        "worker_lost_wait": 2,
    }
    if broker == "redis":
        conf["broker_transport_options"] = {
            "visibility_timeout": 3600,
            "socket_timeout": 3,
            "socket_connect_timeout": 3,
            "socket_keepalive": True,
            "health_check_interval": 2,
        }
    if broker == "sqs":
        conf["broker_transport_options"] = {**options, "visibility_timeout": 2 * LEASE}
    if baseline:
        # 0.11 does not raise the prefetch to fit a batch.
        conf["worker_prefetch_multiplier"] = 50
    return conf


def for_tasks(baseline, dead_letter_queue):
    """Return each task's options."""
    both = {"acks_late": True, "reject_on_worker_lost": True}
    if not baseline:
        both |= {"lease": LEASE, "reschedule_on_shutdown": True, "shutdown_grace": 0.3}
    batch = {**both, "flush_every": 50, "flush_interval": 0.3}
    return {
        "batch": {**batch, "max_crashes": 3, "dead_letter_queue": dead_letter_queue},
        "keyed": {**batch, "flush_every": 20, "max_batches_per_key": 1},
        "single": both,
    }
