"""Reminders that reach a user's inbox at a set time, unless they are cancelled."""

import os
import sqlite3
from contextlib import closing
from datetime import datetime, timedelta, timezone

from celery import Celery
from pydantic import BaseModel

from celery_batches import SimpleRequest, batch_task

app = Celery(broker=os.environ["REDIS_URL"])
DATABASE = os.environ.get("INBOX_DB", "inbox.db")


class Reminder(BaseModel):
    user: str
    text: str


@batch_task(app=app, name="remind", flush_every=500, flush_interval=0.5)
def remind(requests: list[SimpleRequest[Reminder]]) -> None:
    rows = [(each.id, each.payload.user, each.payload.text) for each in requests]
    with closing(sqlite3.connect(DATABASE)) as db, db:
        db.execute("CREATE TABLE IF NOT EXISTS inbox (id PRIMARY KEY, user, text)")
        # A request that runs twice has the same id both times, so the user sees it once.
        db.executemany("INSERT OR IGNORE INTO inbox VALUES (?, ?, ?)", rows)


def schedule(reminder: Reminder, when: datetime) -> str:
    """Return the id by which the reminder can be cancelled."""
    return remind.apply_async([reminder], eta=when).id


def cancel(reminder_id: str) -> None:
    """A worker must be running to hear this."""
    app.control.revoke(reminder_id)


if __name__ == "__main__":
    now = datetime.now(timezone.utc)
    schedule(Reminder(user="ann", text="Your tea is ready"), now + timedelta(minutes=3))
    trial = schedule(Reminder(user="bo", text="Your trial ends today"), now + timedelta(days=14))
    cancel(trial)  # Bo has subscribed
