"""Deliver each tenant's events in order, on any number of workers."""

import functools
import os
import time
from email.utils import mktime_tz, parsedate_tz
from urllib.parse import quote

import httpx
from celery import Celery
from pydantic import BaseModel, JsonValue

from celery_batches import PauseKey, SimpleRequest, batch_task

app = Celery(broker=os.environ["BROKER_URL"])


class Event(BaseModel):
    tenant: str
    type: str
    data: dict[str, JsonValue]


@batch_task(
    app=app,
    name="webhooks.deliver",
    flush_every=100,
    flush_interval=0.5,
    flush_key=lambda request: request.payload.tenant,
    partitions=32,
    key_rate_limit="10/s",
    autoretry_for=(httpx.HTTPError,),
    retry_backoff=True,  # 1, 2, 4 and up to 600 seconds
    retry_jitter=False,
    max_retries=150,  # about a day
    time_limit=60,  # httpx's timeout is for each read, so a slow reply could last for ever
)
def deliver(requests: list[SimpleRequest[Event]]) -> None:
    tenant = requests[0].payload.tenant  # a batch never mixes keys
    # A batch can be sent twice. The ids stay the same, so the receiver can tell.
    events = [{"id": each.id, **each.payload.model_dump(mode="json")} for each in requests]
    reply = client().post(url_of(tenant), json=events)
    if reply.status_code == 429:
        raise PauseKey(seconds_in(reply.headers.get("Retry-After", "")))
    reply.raise_for_status()


@functools.cache
def client() -> httpx.Client:
    """Each pool process makes its own, and keeps its connections between batches."""
    return httpx.Client(timeout=10)


def url_of(tenant: str) -> str:
    """If tenants choose their URLs, send through a proxy that refuses private addresses."""
    return os.environ["WEBHOOK_URL"].format(tenant=quote(tenant, safe=""))


def seconds_in(retry_after: str) -> float:
    """The header has seconds or a date. It is the tenant's word, so keep it within bounds."""
    try:
        date = parsedate_tz(retry_after)
        seconds = mktime_tz(date) - time.time() if date else int(retry_after)
    except (ValueError, OverflowError):
        seconds = 30
    return min(max(seconds, 1), 3600)


if __name__ == "__main__":
    deliver.delay_many(
        (Event(tenant=tenant, type="order.paid", data={"order": order}),)
        for order in range(10)
        for tenant in ("acme", "globex")
    )
