"""Notes Celery's heartbeats, and lets a test time them and a reconnect."""

from celery.signals import heartbeat_sent
from celery.worker.control import control_command

from t.harness.tasks import app, ledger

__all__ = ["app"]


@heartbeat_sent.connect
def note(**_):
    ledger.write("heartbeat")
    if (ledger.folder / "hold.open").exists():
        ledger.write("held heartbeat")
        ledger.wait_at_gate("heartbeat")


@control_command()
def hold_reconnect(state):
    """Have the next reconnect wait at a gate, once the consumer's steps have stopped."""
    consumer = state.consumer

    def connect():
        del consumer.connect
        ledger.write("reconnecting")
        ledger.wait_at_gate("reconnect")
        return consumer.connect()

    consumer.connect = connect
    return {"ok": "will wait"}
