"""The README's usage example, in a worker that notes each task message that kombu parses."""

import textwrap

from t.harness.programs import ROOT

from .parsed import app

__all__ = ["app"]


def upsert_all(rows):
    return [type("Row", (), {"id": row.value}) for row in rows.values()]


def example():
    """Return the part that defines the task."""
    text = (ROOT / "README.rst").read_text().split(".. code-block:: python")[1]
    return textwrap.dedent(text.split("    ingest.delay(")[0])


exec(example())
