"""A file through which workers tell a test what ran, and the test lets bodies go on."""

import json
import os
import time
from pathlib import Path


class Ledger:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.path = self.folder / "ledger.jsonl"
        self.path.touch()
        self._entries, self._size = [], 0

    def write(self, event, **fields):
        worker = os.environ.get("T_WORKER")
        entry = {"event": event, "at": time.time(), "pid": os.getpid(), "worker": worker, **fields}
        with self.path.open("ab", buffering=0) as file:
            file.write(json.dumps(entry, default=repr).encode() + b"\n")

    def read(self, event, **match):
        with self.path.open("rb") as file:
            file.seek(self._size)
            lines = file.read().split(b"\n")[:-1]
        self._size += sum(len(line) + 1 for line in lines)
        self._entries += map(json.loads, lines)
        wanted = {"event": event, **match}.items()
        return [e for e in self._entries if all(e.get(k) == v for k, v in wanted)]

    def open_gate(self, name="gate"):
        (self.folder / f"{name}.open").touch()

    def wait_at_gate(self, name):
        """Wait until the gate is opened for all, or as "<gate>-<worker>" for this worker."""
        names = name, f"{name}-{os.environ.get('T_WORKER')}"
        while not any((self.folder / f"{each}.open").exists() for each in names):
            time.sleep(0.02)
