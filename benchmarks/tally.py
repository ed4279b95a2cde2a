"""Shared memory in which a worker's one pool process counts what it ran.

It costs the worker no system call, which would show in the figures.
"""

import mmap
import time
from pathlib import Path

COUNT, CHECKSUM, TIMES = range(3)
CAPACITY = 10_000_000  # The file is sparse.
MODULUS = 2**61 - 1


def checksum(arguments):
    """Digest (number, padding) pairs, in any order."""
    return sum((number + 1) ** 2 + len(padding) for number, padding in arguments) % MODULUS


class Tally:
    def __init__(self, folder, worker):
        with (Path(folder) / f"{worker}.tally").open("a+b") as file:
            file.truncate(8 * (TIMES + CAPACITY))
            self.cells = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")

    def add(self, arguments):
        cells, now = self.cells, time.monotonic_ns()
        for number, _ in arguments:
            cells[TIMES + number] = now
        cells[CHECKSUM] = (cells[CHECKSUM] + checksum(arguments)) % MODULUS
        # Last, because the reader waits on it.
        cells[COUNT] += len(arguments)

    @property
    def count(self):
        return self.cells[COUNT]

    def times(self, count):
        """Return when the body saw each number, on the clock of ``time.monotonic``."""
        return [cell / 1e9 for cell in self.cells[TIMES : TIMES + count]]

    def check(self, count, padding=""):
        assert self.count == count, f"{self.count} requests ran, of {count}"
        expected = checksum((number, padding) for number in range(count))
        assert self.cells[CHECKSUM] == expected, "the checksum is wrong"
