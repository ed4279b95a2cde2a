"""A worker that looks for expired leases only once, as one that lives for a moment would."""

from celery_batches.brokers.redis.store import RedisStore
from t.harness.tasks import app

__all__ = ["app"]


def sweep_once(*args, stock=RedisStore.sweep, **kwargs):
    RedisStore.sweep = lambda *_, **__: 0
    return stock(*args, **kwargs)


RedisStore.sweep = sweep_once
