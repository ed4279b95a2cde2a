"""Tasks with a mixin that override Celery's hooks."""

from pathlib import Path

from celery.backends.filesystem import FilesystemBackend

from t.harness.tasks import Resilient, app, run_one


class Broken(Resilient):
    """Its hook raises an error that a backend might have."""

    def on_failure(self, *_):
        raise ConnectionRefusedError("the pager is down")


class OwnCall(Resilient):
    """As in Flask's recipe for Celery, this does not call ``super()``."""

    def __call__(self, *args, **kwargs):
        return self.run(*args, **kwargs)


class OwnStart(Resilient):
    def before_start(self, *_):
        """Nor does this."""


for name, base in {"broken": Broken, "own_call": OwnCall, "own_start": OwnStart}.items():
    app.task(name=name, base=base, bind=True, acks_late=True)(run_one)

Path("results").mkdir(exist_ok=True)
own = FilesystemBackend(app=app, url=Path("results").absolute().as_uri())
app.task(name="own_backend", base=Resilient, bind=True, acks_late=True, backend=own)(run_one)


@app.task(name="broken_errback")
def broken_errback(request, exc, traceback):
    """It runs in the failed task's process, and meets an outage of its own."""
    down = app.backend.__class__(app=app, url=f"redis://127.0.0.1:{request.args[0]}")
    down.retry_policy = {"max_retries": 0}
    down.store_result(request.id, None, "PAGED")
