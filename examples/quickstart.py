"""Send 25 calls and run them as three batches, with a broker and a worker in this process."""

from celery import Celery
from celery.contrib.testing.worker import start_worker

from celery_batches import Batches

app = Celery(broker="memory://", backend="cache+memory://")
app.conf.broker_transport_options = {"polling_interval": 0.01}


# A batch runs when it has 10 requests, or when its oldest has waited half a second.
@app.task(base=Batches, flush_every=10, flush_interval=0.5)
def square(requests):
    print(f"batch of {len(requests)}:", [request.args[0] for request in requests])
    for request in requests:
        request.succeed(request.args[0] ** 2)


if __name__ == "__main__":
    results = [square.delay(n) for n in range(25)]
    with start_worker(app, perform_ping_check=False):
        print("sum of squares:", sum(result.get(timeout=30, interval=0.01) for result in results))
