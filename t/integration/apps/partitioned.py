"""A task with keys, for a worker and for a sender alike.

A request's keywords say how its batch ends: ``retry`` and ``pause`` give seconds to wait, and
``times`` how often.
"""

import os

from celery_batches import Batches, PauseKey


def define(app, ledger, **options):
    if options.get("coalesce"):
        options["coalesce"] = key_of

    @app.task(name="batch", base=Batches, bind=True, shared=False, flush_key=key_of, **options)
    def batch(self, requests):
        numbers = [request.args[0] for request in requests]
        about = {"numbers": numbers, "key": key_of(requests[0])}
        retries = [request.retries for request in requests]
        ledger.write("start", **about, retries=retries)
        for number, request in zip(numbers, requests, strict=True):
            asked = request.kwargs
            if "gate" in asked:
                ledger.wait_at_gate(asked["gate"])
            runs = (
                sum(number in each["numbers"] for each in ledger.read("start"))
                if "times" in asked
                else 0
            )
            if "retry" in asked and runs <= asked["times"]:
                raise self.retry(exc=ConnectionError("down"), countdown=asked["retry"])
            if "pause" in asked and runs <= asked["times"]:
                raise PauseKey(asked["pause"])
        ledger.write("end", **about)

    return batch


def key_of(request):
    return request.kwargs["key"]


if "T_SETUP" in os.environ:
    from t.harness.settings import from_environment

    app, ledger, options = from_environment()
    define(app, ledger, **options["batch"])
