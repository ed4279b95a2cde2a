"""A task with a mixin whose hook raises an error that a backend might have."""

from t.harness.tasks import Resilient, app, run_one


class Broken(Resilient):
    def on_failure(self, *_):
        raise ConnectionRefusedError("the pager is down")


app.task(name="broken", base=Broken, bind=True, acks_late=True)(run_one)
