"""The README's usage example, in a worker that notes each task message that kombu parses."""

import textwrap

from kombu.message import Message

from t.harness.programs import ROOT
from t.harness.settings import from_environment

app, ledger, _ = from_environment()


def insert_all(rows):
    return [type("Row", (), {"id": row["value"]}) for row in rows]


def example():
    """Return the part that defines the task."""
    text = (ROOT / "README.rst").read_text().split(".. code-block:: python")[1]
    return textwrap.dedent(text.split("    ingest.delay(")[0])


exec(example())

build = Message.__init__


def note(message, *args, **kwargs):
    build(message, *args, **kwargs)
    if "task" in message.headers:
        ledger.write("parsed")


Message.__init__ = note
