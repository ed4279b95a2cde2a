"""Reads process groups as "+id" and "-id", and kills those still listed when its input ends.

That happens however the tests end, so an interrupt or a SIGKILL leaves no broker or worker behind.
"""

import contextlib
import os
import signal
import sys

groups = set()
for line in sys.stdin:
    (groups.add if line[0] == "+" else groups.discard)(int(line[1:]))
for group in groups:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)
