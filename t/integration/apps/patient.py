"""Pool processes that wait for the main process's signal for as long as a test may take."""

from celery_batches.run import stop_signals
from t.harness.tasks import app

__all__ = ["app"]

stop_signals._WAIT = 60
