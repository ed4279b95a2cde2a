"""Commands that put the prefork pool in states that races reach only now and then."""

from celery.worker.control import control_command

from t.harness.tasks import app

__all__ = ["app"]


@control_command()
def drop_jobs(state):
    state.consumer.pool._pool._cache.clear()
    return {"ok": "dropped"}


@control_command()
def miss_a_death(state):
    """Do what the pool does when a process has closed its pipes but cannot yet be reaped."""
    pool = state.consumer.pool._pool
    pool._untrack_child_process(pool._pool[0], state.consumer.hub)
    return {"ok": "missed"}
