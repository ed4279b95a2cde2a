"""Stock Celery, which runs the calls of every task one at a time."""

import time

from t.harness.settings import from_environment

app, ledger, _ = from_environment()


def run(number, **kwargs):
    time.sleep(kwargs.get("sleep", 0) * 10)  # too slow to leave the others nothing
    ledger.write("end", numbers=[number])


for name in ("batch", "single", "plain"):
    app.task(name=name, acks_late=True, lazy=False)(run)
