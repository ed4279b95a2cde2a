"""The harness's tasks, in a worker where rare races of Celery's come out badly every time."""

from types import SimpleNamespace

from celery import bootsteps, signals, version_info
from celery.apps import worker
from celery.worker.consumer import Tasks

from t.harness.tasks import app


class Disconnect(bootsteps.StartStopStep):
    """Up to kombu 5.6, closing one Redis connection takes all of them off the event loop."""

    requires = ("celery.worker.consumer.mingle:Mingle",)
    done = False

    def start(self, consumer):
        if not self.done:
            self.done, cycle = True, consumer.connection.transport.cycle
            cycle._fd_to_chan[-1] = None
            cycle._on_connection_disconnect(SimpleNamespace(_sock=None))
            cycle._fd_to_chan.pop(-1, None)


@signals.worker_ready.connect
def miss_a_result(sender, **_):
    """As when a new process runs a job that its killed forerunner had been sent."""
    for counter in sender.pool._pool._on_ready_counters.values():
        counter.value -= 1


def print_amid_a_log_line(*_):
    raise RuntimeError("reentrant call inside <_io.BufferedWriter name='<stderr>'>")


if version_info < (5, 5):
    worker.safe_say = print_amid_a_log_line
app.steps["consumer"].add(Disconnect)
Tasks.requires = (*Tasks.requires, Disconnect)
