"""Keep a search index in step with a burst of edits, with one write for each tenant."""

from celery import Celery
from celery.contrib.testing.worker import start_worker

from celery_batches import Batches

app = Celery(broker="memory://", backend="cache+memory://")
app.conf.broker_transport_options = {"polling_interval": 0.01}

index = {}  # stands in for the search engine


@app.task(
    base=Batches,
    flush_every=100,
    flush_interval=10,
    flush_key=lambda request: request.kwargs["tenant"],
    max_batches_per_key=1,  # a tenant's batches run one at a time, in order
    coalesce=lambda request: request.kwargs["doc"],  # only a document's newest edit is written
    debounce=1,  # as soon as the tenant's edits have stopped for a second
)
def index_edit(requests):
    edits = [request.kwargs for request in requests]
    print(f"{edits[0]['tenant']}: writing {[(edit['doc'], edit['version']) for edit in edits]}")
    for edit in edits:
        # A retry or a redelivery can bring an old edit late, so the index keeps the newer one.
        key = edit["tenant"], edit["doc"]
        index[key] = max(edit["version"], index.get(key, 0))
    for request in requests:
        request.succeed()  # and so do the edits that it replaced


def main():
    results = [
        index_edit.delay(tenant=tenant, doc=doc, version=version)
        for tenant in ("acme", "globex")
        for version in range(1, 16)
        for doc in ("faq", "prices")
    ]
    with start_worker(app, perform_ping_check=False):
        for result in results:
            result.get(timeout=30, interval=0.01)
    print(f"{len(results)} edits, index: {sorted(index.items())}")


if __name__ == "__main__":
    main()
