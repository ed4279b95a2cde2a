"""Twenty batch tasks."""

from celery_batches import Batches
from t.harness.tasks import app, run_batch

for n in range(20):
    app.task(name=f"batch{n}", base=Batches, bind=True, flush_interval=0.1, acks_late=True)(
        run_batch
    )
