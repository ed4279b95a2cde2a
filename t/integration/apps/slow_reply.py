"""The harness's tasks, and a command whose reply waits at the gate."""

from celery.worker.control import inspect_command

from t.harness.tasks import app, ledger

__all__ = ["app"]


@inspect_command()
def slow(state):
    ledger.write("asked", numbers=[0])
    ledger.wait_at_gate("gate")
    ledger.write("replying", numbers=[0])
    return {"ok": "at last"}
