"""Run workers under a seeded schedule of faults, then check that the guarantees held."""

import argparse
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from . import report
from .check import check
from .experiment import BROKERS, experiment


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m t.chaos", description=__doc__)
    parser.add_argument("--broker", choices=BROKERS, default="redis")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--faults", type=int, default=20)
    parser.add_argument("--quick", action="store_true", help="set lease and park_after to 4 s")
    parser.add_argument("--keep", action="store_true", help="keep the folder of a run that passes")
    given = parser.parse_args(arguments)

    folder = Path(tempfile.mkdtemp(prefix="chaos-"))
    print(f"{given.broker}, seed {given.seed}, in {folder}", flush=True)
    history = experiment(
        folder, given.broker, given.seed, given.requests, given.faults, given.quick
    )
    verdict = check(history)
    print(report.describe(history, verdict, limit=4))
    if verdict.violations or given.keep:
        (folder / "report.txt").write_text(report.describe(history, verdict))
        (folder / "timeline.txt").write_text(report.timeline(history))
        print(f"report.txt, timeline.txt and the logs are in {folder}")
    else:
        shutil.rmtree(folder)
    return 1 if verdict.violations else 0


if __name__ == "__main__":
    # Brokers and workers are in sessions of their own, and would outlive a plain SIGTERM.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())
