"""A worker that builds a ``Request`` for each message, because a signal's receiver wants it."""

from celery.signals import task_received

from t.harness.tasks import app

__all__ = ["app"]


@task_received.connect
def listen(**_):
    pass
