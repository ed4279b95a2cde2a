"""A task with a typed payload."""

from datetime import datetime
from typing import Any

from pydantic import BaseModel, Field, SecretStr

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


class Upload(BaseModel):
    user_id: int = Field(0, serialization_alias="userId")
    data: bytes
    limits: dict[str, Any]
    email: str | None = None
    token: SecretStr | None = None


@batch_task(app=app, name="prepare", **options["typed"])
def prepare(requests: list[SimpleRequest[Upload]]) -> None:
    for request in requests:
        request.succeed(request.payload) if request.retries else request.retry(countdown=0)


@batch_task(app=app, name="describe", **options["typed"])
def describe(requests: list[SimpleRequest[Upload]]) -> None:
    for request in requests:
        request.succeed(repr(request.payload.model_dump(exclude_unset=True)))
