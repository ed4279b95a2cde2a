"""Tasks as 0.11's users write them. Nothing here may need more than 0.11 has."""

import pickle

from celery import Task, current_task, signals
from celery.worker.control import control_command
from celery.worker.request import Request

from celery_batches import Batches, SimpleRequest
from t.harness.settings import from_environment

app, ledger, options = from_environment()


def note(requests, /, **fields):
    ledger.write("end", numbers=[r.args[0] for r in requests], **fields)


@app.task(name="inspect", base=Batches, flush_every=3, flush_interval=0.1)
def inspect(requests):
    note(
        requests,
        types=type(requests) is list and {type(r) for r in requests} == {SimpleRequest},
        current=current_task.name,
        requests=[
            {
                **{name: getattr(r, name) for name in ("id", "name", "kwargs", "hostname")},
                **{name: r.request_dict.get(name) for name in ("tenant", "retries")},
                "queue": r.delivery_info["routing_key"],
            }
            for r in pickle.loads(pickle.dumps(requests))
        ],
    )


@app.task(name="double", base=Batches, flush_every=3, flush_interval=0.00001)
def double(requests):
    for r in requests:
        how = r.kwargs.get("how")
        if how == "positional":
            app.backend.mark_as_done(r.id, r.args[0] * 2, r)
        elif how == "bare":
            app.backend.mark_as_done(r.id, r.args[0] * 2)
        elif how != "nothing":
            app.backend.mark_as_done(r.id, r.args[0] * 2, request=r)
    note(requests)
    return "for the signals"


class Audited(Task):
    def __call__(self, *args, **kwargs):
        ledger.write("called", size=len(args[0]))
        return super().__call__(*args, **kwargs)


class Deduplicating(Audited, Batches):
    def __init__(self):
        super().__init__()
        self.flush_every = 4

    def flush(self, requests):
        latest = {request.args[0]: request for request in requests}
        for request in requests:
            if latest[request.args[0]] is not request:
                request.acknowledge()
        return super().flush(list(latest.values()))


@app.task(name="unique", base=Deduplicating, flush_interval=300)
def unique(requests):
    note(requests)


class Hasty(Batches):
    def flush(self, requests):
        for request in requests:
            request.acknowledge()
        return super().flush(requests)


app.task(name="hasty", base=Hasty, flush_every=2, acks_late=True)(note)


class Noting(Request):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        ledger.write("built", numbers=self.args)

    def acknowledge(self):
        ledger.write("acked", numbers=self.args)
        super().acknowledge()


def gated(requests):
    ledger.write("start", numbers=[r.args[0] for r in requests])
    ledger.wait_at_gate("gate")
    note(requests)


for name, late in (("early", False), ("late", True)):
    settings = {"flush_every": 2, "flush_interval": 300, "acks_late": late, "Request": Noting}
    app.task(name=name, base=Batches, **settings)(gated)


class OnlyNoting(Request):
    def acknowledge(self):
        ledger.write("acked", numbers=self.args)


app.task(name="unacked", base=Batches, flush_every=2, Request=OnlyNoting)(note)


@control_command()
def register(state):
    app.task(name="newcomer", base=Batches, flush_every=2, lazy=False)(note)
    state.consumer.update_strategies()
    return {"ok": "registered"}


if "signals" in options:

    @signals.task_received.connect
    def on_received(request, **_):
        ledger.write("received", numbers=request.args)

    @signals.task_prerun.connect
    def on_prerun(sender, args, **_):
        ledger.write("signal", said=["prerun", sender.name, len(args[0])])

    @signals.task_success.connect
    def on_success(sender, result, **_):
        ledger.write("signal", said=["success", sender.name, result])

    @signals.task_postrun.connect
    def on_postrun(sender, state, **_):
        ledger.write("signal", said=["postrun", sender.name, state])
