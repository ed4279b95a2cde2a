"""The README's first example, on the test's broker and with a database that can be broken.

The files ``slow`` and ``down`` do that. The value -1 is a bad row, and -9 kills its process.
"""

import os
import signal
import sqlite3
import textwrap
import time
from functools import partial

from t.harness.programs import ROOT

from .parsed import app, ledger

__all__ = ["app"]


class Database(sqlite3.Connection):
    def executemany(self, statement, rows):
        numbers = [value for *_, value in rows]
        ledger.write("start", numbers=numbers)
        while (ledger.folder / "slow").exists():
            time.sleep(0.02)
        if (ledger.folder / "down").exists():
            raise OSError("down")
        if -1 in numbers:
            raise sqlite3.IntegrityError("a bad row")
        if -9 in numbers:
            os.kill(os.getpid(), signal.SIGKILL)
        super().executemany(statement, rows)
        ledger.write("end", numbers=numbers)


def example():
    """Return all of it but the line that makes the app."""
    text = (ROOT / "README.rst").read_text().split(".. code-block:: python\n")[1]
    lines = textwrap.dedent(text[: text.index("\n\nSave")]).splitlines()
    return "\n".join(line for line in lines if not line.startswith("app = "))


sqlite3.connect = partial(sqlite3.connect, factory=Database)
exec(example())
