"""A worker that notes each task message that kombu parses."""

from kombu.message import Message

from t.harness.tasks import app, ledger

__all__ = ["app", "ledger"]

build = Message.__init__


def note(message, *args, **kwargs):
    build(message, *args, **kwargs)
    if "task" in message.headers:
        ledger.write("parsed")


Message.__init__ = note
