"""The CPU time and memory of a process and its children, read from outside."""

import re
import time
from pathlib import Path


class Usage:
    def __init__(self, node):
        self.pids = [node.container.pid, *(child.pid for child in node.container.children())]
        self.zero = 0
        self.restart()

    def restart(self):
        self.zero += self.cpu()

    def cpu(self):
        """Return the seconds used since the last restart, by all threads."""
        # The id that clock_getcpuclockid(3) gives. /proc counts only in steps of 10 ms.
        return sum(time.clock_gettime(~pid << 3 | 2) for pid in self.pids) - self.zero

    def peak_megabytes(self, main_only=False):
        """Sum each process's peak resident size, so a shared page counts in each."""
        pids = self.pids[:1] if main_only else self.pids
        texts = (Path(f"/proc/{pid}/status").read_text() for pid in pids)
        return sum(int(re.search(r"VmHWM:\s*(\d+)", text)[1]) for text in texts) * 1024 / 1e6

    def wait_until_idle(self, timeout=3):
        """Let the work that trails a start or a run end, such as acknowledgements."""
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            before = self.cpu()
            time.sleep(0.1)
            if self.cpu() - before < 0.005:
                return
