"""Turn a burst of price updates into one write for each product."""

from celery import Celery
from celery.contrib.testing.worker import start_worker

from celery_batches import Batches

app = Celery(broker="memory://", backend="cache+memory://")
app.conf.broker_transport_options = {"polling_interval": 0.01}

prices = {}  # stands in for a table or a search index


@app.task(base=Batches, flush_every=100, flush_interval=1, acks_late=True)
def set_price(requests):
    # Retries and other workers reorder messages, so the sender's version says which is latest.
    updates = sorted((request.kwargs for request in requests), key=lambda u: u["version"])
    latest = {update["product"]: update for update in updates}
    print(f"{len(requests)} updates, {len(latest)} products")
    for product, update in latest.items():
        # In a database this check belongs in the write: UPDATE ... WHERE version < :version.
        if product not in prices or prices[product]["version"] < update["version"]:
            prices[product] = update
    for request in requests:
        request.succeed()


if __name__ == "__main__":
    results = [
        set_price.delay(product=product, version=version, price=base + version)
        for version in (*range(26, 51), *range(1, 26))  # the older half comes late
        for product, base in (("tea", 300), ("coffee", 400))
    ]
    with start_worker(app, perform_ping_check=False):
        for result in results:
            result.get(timeout=30, interval=0.01)
    for product, update in sorted(prices.items()):
        print(f"{product}: {update['price']} (version {update['version']})")
