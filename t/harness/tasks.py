"""The workers' app: ordinary and batch tasks that do what each request's keywords say.

``gate`` names a gate to wait at, ``sleep`` and ``spin`` take time, and ``do`` is how it ends.
The batch tasks use only what 0.11 has, unless a request asks for an outcome.
"""

import ctypes
import functools
import os
import signal
import sys
import time

from celery import Task
from celery.exceptions import Ignore, Reject

import celery_batches

from .settings import from_environment

app, ledger, options = from_environment()


def take_time(kwargs):
    if "gate" in kwargs:
        ledger.wait_at_gate(kwargs["gate"])
    if "sleep" in kwargs:
        time.sleep(kwargs["sleep"])
    if "hold_gil" in kwargs:
        ctypes.PyDLL(None).sleep(kwargs["hold_gil"])
    end = time.monotonic() + kwargs.get("spin", 0)
    while time.monotonic() < end:
        pass


def result_for(number):
    """Double a number, and add up the results of a chord's header."""
    return sum(number) if isinstance(number, list) else number * 2


def die_if_asked(do):
    if do == "kill-once":
        do = "kill" if len(ledger.read("start")) == 1 else None
    if do in ("outage", "fatal-outage") and not (ledger.folder / "outage.open").exists():
        if do == "outage":
            raise ConnectionError("down")
        do = "kill"
    if do == "kill-worker":  # as a container's OOM kill does
        os.killpg(0, signal.SIGKILL)
    if do == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif do == "exit":
        sys.exit(3)


def misbehave(task, do, number, retries):
    """End the whole run, as the same statement would in any task."""
    die_if_asked(do)
    if do == "raise":
        raise ValueError(f"bad {number}")
    elif do == "long-error":
        raise ValueError("a row of a hundred bytes".ljust(100) * 2000)
    elif do == "deep-error":
        raise ValueError(functools.reduce(lambda inner, _: [inner], range(100_000), []))
    elif do == "unreachable":
        raise ConnectionError(f"bad {number}")
    elif do == "flaky" and retries < 2:
        raise ConnectionError("flaky")
    elif do == "self-retry":
        raise task.retry(exc=ValueError(f"bad {number}"), countdown=0)
    elif do == "quiet-retry" and not retries:
        task.retry(countdown=0, throw=False)
    elif do == "garble":  # Celery cannot read this state back, and so can store no other
        task.update_state(state="FAILURE", meta={"reason": "no exception"})
    elif do == "MemoryError":
        raise MemoryError
    elif do == "Ignore":
        raise Ignore
    elif do == "Reject":
        raise Reject("no", requeue=False)


def run_batch(self, requests):
    numbers = [r.args[0] for r in requests]
    seen = [r.request_dict for r in requests if r.kwargs.get("show")]
    ledger.write("start", task=self.name, numbers=numbers, id=self.request.id, seen=seen)
    take_time({key: value for r in requests for key, value in r.kwargs.items()})
    for request, number in zip(requests, numbers, strict=True):
        do = request.kwargs.get("do")
        if do == "store":
            self.backend.mark_as_done(request.id, number * 2, request=request)
        elif do == "fail":
            request.fail(ValueError(f"bad {number}"))
        elif do == "retry":
            request.retry(ValueError(f"bad {number}"), countdown=0)
        elif do == "reject":
            request.reject()
        elif do == "requeue" and not request.redelivered:
            request.reject(requeue=True)
        elif do == "unserializable":
            request.succeed(lambda: None)
        elif do == "garble":
            self.update_state(request.id, "RETRY", {"reason": "no exception"})
            request.succeed()
        elif do:
            misbehave(self, do, number, request.request_dict["retries"])
            request.succeed(result_for(number))
    ledger.write("end", task=self.name, numbers=numbers)
    if any("unpicklable" in request.kwargs for request in requests):
        return lambda: "cannot be pickled"


def run_one(self, number, do=None, show=False, **kwargs):
    seen = [vars(self.request)] if show else []
    ledger.write("start", task=self.name, numbers=[number], id=self.request.id, seen=seen)
    take_time(kwargs)
    if do == "requeue" and not self.request.delivery_info["redelivered"]:
        raise Reject("again", requeue=True)
    same = {"fail": "raise", "retry": "self-retry", "reject": "Reject"}
    misbehave(self, same.get(do, do), number, self.request.retries)
    ledger.write("end", task=self.name, numbers=[number])
    if do == "unserializable":
        return lambda: None
    return result_for(number)


def key_of(request):
    if request.kwargs["key"] == "kill-worker":
        ledger.write("fatal key")
        os.killpg(0, signal.SIGKILL)
    return request.kwargs["key"]


NAMED = {
    "flush_key": key_of,
    "coalesce": lambda request: request.kwargs["doc"],
    "weigh": lambda request: request.kwargs["weight"],
    "autoretry_for": (ConnectionError,),
    "throws": (ValueError,),
}


def define(name, base, body):
    """Options that JSON cannot carry are given as true, and taken from NAMED."""
    given = {key: NAMED.get(key, value) for key, value in options.get(name, {}).items()}
    return app.task(name=name, base=base, bind=True, shared=False, **given)(body)


define("batch", celery_batches.Batches, run_batch)
define("other", celery_batches.Batches, run_batch)
define("plain", Task, run_one)

if hasattr(celery_batches, "LeaseMixin"):
    from celery_batches.signals import lease_lost, task_rescheduled

    class Resilient(celery_batches.RescheduleMixin, celery_batches.LeaseMixin, Task):
        pass

    define("single", Resilient, run_one)

    @task_rescheduled.connect
    def note_hand_back(request, **_):
        ledger.write("rescheduled", numbers=request.args[:1], started=request.started)

    @lease_lost.connect
    def note_lost_lease(request, **_):
        ledger.write("lost", numbers=request.args[:1])


@app.task(name="errback")
def errback(request, exc, traceback):
    ledger.write("errback", numbers=request.args[:1], error=type(exc).__name__)
