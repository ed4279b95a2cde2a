"""Keep a search index in step with a table of documents."""

import os
import sqlite3
from contextlib import closing

from celery import Celery
from pydantic import BaseModel

from celery_batches import SimpleRequest, batch_task

app = Celery(broker=os.environ["BROKER_URL"])


class Change(BaseModel):
    tenant: str
    document: str


def connect(name: str) -> sqlite3.Connection:
    """Two SQLite files stand in for your database and your search engine."""
    db = sqlite3.connect(os.path.join(os.environ.get("DATA_DIR", "."), f"{name}.db"))
    db.execute("CREATE TABLE IF NOT EXISTS docs (tenant, id, version, text, UNIQUE (tenant, id))")
    return db


@batch_task(
    app=app,
    name="index.sync",
    flush_every=100,
    flush_interval=10,
    flush_key=lambda request: request.payload.tenant,
    partitions=16,  # all of a tenant's changes reach one worker
    coalesce=lambda request: request.payload.document,  # many edits make one write
    debounce=1,  # once the tenant's edits have stopped for a second
    autoretry_for=(sqlite3.OperationalError,),
    retry_backoff=True,
    max_retries=20,
)
def sync(requests: list[SimpleRequest[Change]]) -> None:
    # Read each document as it is now, for two senders' messages can arrive in either order.
    read = "SELECT * FROM docs WHERE tenant = :tenant AND id = :document"
    with closing(connect("source")) as db:
        rows = [row for each in requests for row in db.execute(read, each.payload.model_dump())]
    # The index keeps the higher version, so a batch that runs twice or late does no harm.
    write = """INSERT INTO docs VALUES (?, ?, ?, ?) ON CONFLICT (tenant, id) DO UPDATE
               SET version = excluded.version, text = excluded.text
               WHERE excluded.version > version"""
    with closing(connect("index")) as index, index:
        index.executemany(write, rows)


def save(tenant: str, document: str, text: str | None) -> None:
    """A text of None deletes the document. Its row stays, so that its version does."""
    write = """INSERT INTO docs VALUES (?, ?, 1, ?) ON CONFLICT (tenant, id) DO UPDATE
               SET version = version + 1, text = excluded.text"""
    with closing(connect("source")) as db, db:
        db.execute(write, (tenant, document, text))
    sync.delay(Change(tenant=tenant, document=document))  # only after the commit


if __name__ == "__main__":
    for draft in range(1, 16):
        for tenant in ("acme", "globex"):
            save(tenant, "faq", f"Draft {draft}")
