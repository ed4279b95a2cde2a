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

    def write(self, event, **fields):
        worker = os.environ.get("T_WORKER")
        entry = {"event": event, "at": time.time(), "pid": os.getpid(), "worker": worker, **fields}
        with self.path.open("ab", buffering=0) as file:
            file.write(json.dumps(entry, default=repr).encode() + b"\n")

    def read(self, event, **match):
        lines = self.path.read_bytes().split(b"\n")[:-1]
        wanted = {"event": event, **match}.items()
        return [e for e in map(json.loads, lines) if all(e.get(k) == v for k, v in wanted)]

    def open_gate(self, name="gate"):
        (self.folder / f"{name}.open").touch()

    def wait_at_gate(self, name):
        while not (self.folder / f"{name}.open").exists():
            time.sleep(0.02)
