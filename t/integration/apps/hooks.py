"""A batch task that notes its hooks and signals."""

from celery import signals
from celery.utils.log import get_task_logger

from celery_batches import Batches
from t.harness.tasks import app, ledger, options, run_batch


class Hooked(Batches):
    def on_reschedule(self, request):
        ledger.write("hook", name="on_reschedule", held=request.args[0])
        raise RuntimeError("a broken hook")


def noting(name):
    return lambda *args, **kwargs: ledger.write("hook", name=name)


for hook in ("before_start", "on_success", "on_failure", "on_retry", "after_return"):
    setattr(Hooked, hook, noting(hook))
signals.task_failure.connect(noting("task_failure"), weak=False)
signals.task_retry.connect(noting("task_retry"), weak=False)
signals.task_postrun.connect(lambda **_: ledger.write("postrun"), weak=False)


@app.task(name="hooked", base=Hooked, bind=True, **options.get("hooked", {}))
def hooked(self, requests):
    get_task_logger(__name__).info("in the body")
    self.update_state(state="PROGRESS", meta={"of": len(requests)})
    run_batch(self, requests)
