"""A task with a typed payload."""

from datetime import datetime

from pydantic import BaseModel

from celery_batches import SimpleRequest, batch_task
from t.harness.tasks import app, ledger, options


class Event(BaseModel, strict=True):
    tenant: str
    qty: int
    at: datetime


keyed = {"flush_key": lambda request: request.payload.tenant} if "keyed" in options else {}


@batch_task(app=app, name="typed", **options["typed"], **keyed)
def typed(requests: list[SimpleRequest[Event]]) -> None:
    ledger.write("start", numbers=[request.payload.qty for request in requests])
    for request in requests:
        request.succeed(request.payload)
