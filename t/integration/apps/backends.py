"""Result backends with overrides, and a body that stores from a thread."""

from concurrent.futures import ThreadPoolExecutor

from celery.backends.redis import RedisBackend

from celery_batches import Batches
from t.harness.tasks import app, ledger


class Aliased(RedisBackend):
    """Refuses with an error of its own, from a function of another name."""

    def write(self, *args, **kwargs):
        if not (ledger.folder / "backend.open").exists():
            raise RuntimeError("closed")
        return super().store_result(*args, **kwargs)

    store_result = write


class Unreadable(RedisBackend):
    """Takes writes, but answers no lookup of revokes until its gate is open."""

    def mget(self, keys):
        if not (ledger.folder / "backend.open").exists():
            raise RuntimeError("closed")
        return super().mget(keys)


class Audited(RedisBackend):
    def _set_with_state(self, key, value, state):
        ledger.write("audit", state=state)
        return super()._set_with_state(key, value, state)


@app.task(name="threaded", base=Batches, flush_every=2, acks_late=True)
def threaded(requests):
    first = requests[0]
    with ThreadPoolExecutor() as helpers:
        helpers.submit(lambda: app.backend.mark_as_done(first.id, 7, request=first)).result()
    raise ValueError("after the first was stored")
