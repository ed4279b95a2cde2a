"""Insert 500 rows at a time. The rows that the database refuses fail alone."""

import sqlite3
import sys
from collections import Counter
from contextlib import closing

from celery import Celery
from celery.contrib.testing.worker import start_worker

from celery_batches import Batches

DATABASE = sys.argv[1] if len(sys.argv) > 1 else "orders.db"

app = Celery(broker="memory://", backend="cache+memory://")
app.conf.broker_transport_options = {"polling_interval": 0.01}


@app.task(
    base=Batches,
    flush_every=500,
    flush_interval=2,
    isolate_failures=True,
    autoretry_for=(sqlite3.OperationalError,),  # the database's fault, not a row's
    retry_backoff=True,
    throws=(sqlite3.IntegrityError,),  # expected, so logged without a traceback
)
def save_order(requests):
    # A batch may run again after its commit, so a row that is there already is no error.
    insert = "INSERT INTO orders VALUES (:id, :quantity) ON CONFLICT (id) DO NOTHING"
    # One transaction: a batch that fails leaves nothing behind, so its halves can run again.
    with closing(sqlite3.connect(DATABASE)) as db, db:
        db.executemany(insert, [request.kwargs for request in requests])
    # Only after the commit, because an outcome stands even if the body then raises.
    for request in requests:
        request.succeed()


def main():
    with closing(sqlite3.connect(DATABASE)) as db:
        db.execute("CREATE TABLE IF NOT EXISTS orders (id PRIMARY KEY, quantity CHECK (quantity))")
        results = save_order.apply_many({"id": n, "quantity": n % 100} for n in range(1, 501))
        with start_worker(app, perform_ping_check=False):
            for n, result in enumerate(results, 1):
                if error := result.get(timeout=30, interval=0.01, propagate=False):
                    print(f"order {n}: {error}")
        print(dict(Counter(result.state for result in results)))
        print("rows:", *db.execute("SELECT count(*) FROM orders").fetchone())


if __name__ == "__main__":
    main()
