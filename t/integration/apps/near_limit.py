"""A worker that tells whether it is about to replace a message by a copy."""

from celery.worker.control import inspect_command

from t.harness.tasks import app

__all__ = ["app"]


@inspect_command()
def at_rest(state):
    """List the ids that are held, or none while a copy is still to be made or confirmed."""
    held = state.consumer.batches_step.runtime.registry.snapshot()
    return [] if any(each.near_limit for each in held) else [each.id for each in held]
