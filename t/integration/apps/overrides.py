"""Tasks with a mixin that override Celery's hooks."""

from t.harness.tasks import Resilient, app, run_one


class Broken(Resilient):
    """Its hook raises an error that a backend might have."""

    def on_failure(self, *_):
        raise ConnectionRefusedError("the pager is down")


class OwnCall(Resilient):
    """As in Flask's recipe for Celery, this does not call ``super()``."""

    def __call__(self, *args, **kwargs):
        return self.run(*args, **kwargs)


app.task(name="broken", base=Broken, bind=True, acks_late=True)(run_one)
app.task(name="own_call", base=OwnCall, bind=True, acks_late=True)(run_one)
