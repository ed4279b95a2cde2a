"""Insert 500 rows at a time. The rows that the database refuses fail alone."""

import sqlite3
import tempfile
from collections import Counter
from contextlib import closing

from celery import Celery
from celery.contrib.testing.worker import start_worker

from celery_batches import Batches

app = Celery(broker="memory://", backend="cache+memory://")
app.conf.broker_transport_options = {"polling_interval": 0.01}


@app.task(
    base=Batches,
    flush_every=500,
    flush_interval=2,
    acks_late=True,
    isolate_failures=True,
    throws=(sqlite3.IntegrityError,),  # expected, so logged without a traceback
)
def save_order(requests):
    # One transaction: a batch that fails leaves nothing behind, so its halves can run again.
    with closing(sqlite3.connect(app.conf.orders_database)) as db, db:
        db.executemany("INSERT INTO orders VALUES (:id, :quantity)", [r.kwargs for r in requests])
    # Only after the commit, because an outcome stands even if the body then raises.
    for request in requests:
        request.succeed()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        app.conf.orders_database = f"{folder}/orders.db"
        with closing(sqlite3.connect(app.conf.orders_database)) as db:
            db.execute("CREATE TABLE orders (id PRIMARY KEY, quantity CHECK (quantity > 0))")
            results = [save_order.delay(id=n, quantity=n % 100) for n in range(1, 501)]
            with start_worker(app, perform_ping_check=False):
                for n, result in enumerate(results, 1):
                    if error := result.get(timeout=30, interval=0.01, propagate=False):
                        print(f"order {n}: {error}")
            print(dict(Counter(result.state for result in results)))
            print("rows:", *db.execute("SELECT count(*) FROM orders").fetchone())
