"""Batch texts of similar length. An idle model answers at once, and calls merge while it works."""

import time

from celery import Celery
from celery.contrib.testing.worker import start_worker

from celery_batches import Batches

app = Celery(broker="memory://", backend="cache+memory://")
app.conf.broker_transport_options = {"polling_interval": 0.01}


def count_tokens(request):
    return len(request.args[0].split())  # runs in the worker's main process, so keep it cheap


def length_class(request):
    return count_tokens(request).bit_length()  # within a class, padding at most doubles the cost


def model(texts):
    time.sleep(0.1)  # stands in for a forward pass, which pads each text to the longest
    return [len(text) for text in texts]


@app.task(
    base=Batches,
    flush_every=32,
    flush_interval=0,
    flush_key=length_class,
    flush_weight=64,
    flush_weight_padded=True,
    weigh=count_tokens,
)
def score(requests):
    lengths = [count_tokens(request) for request in requests]
    print(f"texts: {len(lengths)}, tokens: {sum(lengths)}, padded: {len(lengths) * max(lengths)}")
    scores = model([request.args[0] for request in requests])
    for request, value in zip(requests, scores, strict=True):
        request.succeed(value)


if __name__ == "__main__":
    with start_worker(app, pool="threads", concurrency=1, perform_ping_check=False):
        score.delay("all alone").get(timeout=30, interval=0.01)
        # The last text is over the limit, so it goes alone.
        results = [score.delay("word " * length) for length in (*[2, 2, 2, 3, 20] * 4, 100)]
        print("scored:", len([result.get(timeout=30, interval=0.01) for result in results]))
