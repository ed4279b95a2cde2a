"""Stock Celery, until a command makes the running worker import celery_batches."""

from celery.worker.control import control_command

from t.harness.settings import from_environment

app, ledger, _ = from_environment()


@app.task(name="single")
def single(number, **kwargs):
    ledger.write("end", numbers=[number])


@control_command()
def register(state):
    from celery_batches import Batches

    @app.task(name="batch", base=Batches, flush_every=20, acks_late=True, lazy=False)
    def batch(requests):
        ledger.write("end", numbers=[request.args[0] for request in requests])

    state.consumer.update_strategies()
    return {"ok": "registered"}
