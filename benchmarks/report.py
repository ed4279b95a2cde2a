"""Results as reStructuredText, which also reads well in a terminal.

Results map a case's name to its trials' labels, and each label to the figures of every round.
"""

import math
import os
import platform
import re
import statistics
import textwrap
from importlib.metadata import version
from pathlib import Path

import psutil

from t.harness.brokers import Redis

from .lab import BASELINE

HEADINGS = {
    "count": "Messages",
    "cpu": "Worker µs",
    "producer": "Producer µs",
    "broker": "Broker µs",
    "rate": "Messages/s",
    "memory": "Peak MB",
    "main": "Main process, peak MB",
    "growth": "Growth, MB",
    "stop": "Shutdown, s",
    "p50": "Median ms",
    "p99": "99th ms",
    "script": "Longest script ms",
    "busiest": "Run by the busiest",
    "returned": "Returned",
    "first": "First, s",
    "all": "All, s",
    "summary": "Summary, s",
    "replay": "Replay, s",
    "leases": "All, in leases",
    "share": "Worker, % of a core",
    "broker_share": "Broker, % of a core",
}

METHOD = (
    "Each figure is the median of three alternating rounds, unless its command says otherwise, ± "
    "half their range. One with no ± may be from a single round. Every run is checked for "
    "count and checksum. Each worker is a plain ``celery worker``, with heartbeats, gossip and "
    "mingle on, one prefork process, late acks and log level WARNING. "
    '"ours" is this package, "0.11" is celery-batches 0.11 with a prefetch of two '
    'batches, and "ordinary" is a Celery task. µs are CPU microseconds a message, without '
    "start-up. A worker's CPU and peak resident memory are those of the main process plus the "
    "pool's. Gain is 0.11's worker CPU divided by the row's. A machine's speed drifts, so compare "
    "rows only within a case, where they ran in turn."
)


def values(rounds, figure):
    return [figures[figure] for figures in rounds if figures.get(figure) is not None]


def number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def cell(samples):
    if not samples:
        return "n/a"
    if math.inf in samples:
        return "not returned"
    middle, spread = statistics.median(samples), (max(samples) - min(samples)) / 2
    return number(middle) + (f" ±{spread / middle:.0%}" if spread and middle else "")


def ratio(above, below, figure):
    if not above:
        return "n/a"
    top, bottom = (statistics.median(values(rounds, figure)) for rounds in (above, below))
    return f"{top / bottom:.2f}x"


def rows(table, results):
    for case in table.cases:
        trials = results.get(case.name, {})
        for label, rounds in trials.items():
            row = [case.title, label, *(cell(values(rounds, c)) for c in table.columns)]
            if table.gain:
                row.append(ratio(trials.get(BASELINE), rounds, table.gain))
            yield row + [ratio(rounds, trials[case.trials[0].label], c) for c in table.growth]


def section(table, results):
    """Return the table under its heading, or "" if none of its cases ran."""
    body = list(rows(table, results))
    if not body:
        return ""
    head = ["Case", "Run", *(HEADINGS[column] for column in table.columns)]
    head += ["Gain"] * bool(table.gain)
    head += ["Memory ratio" if column == "memory" else "CPU ratio" for column in table.growth]
    widths = [max(map(len, column)) for column in zip(head, *body, strict=True)]
    rule = ["=" * width for width in widths]
    lines = ["  ".join(map(str.ljust, r, widths)).rstrip() for r in (rule, head, rule, *body, rule)]
    heading = f"{table.title}\n{'~' * len(table.title)}"
    return "\n\n".join([heading, wrap(table.note), "\n".join(lines)]) + "\n"


def preface(brokers):
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    machine = [model[1] if model else platform.machine(), f"{os.cpu_count()} cores"]
    machine += [f"{psutil.virtual_memory().total / 2**30:.0f} GiB", platform.system()]
    versions = [f"Python {platform.python_version()}"]
    versions += [f"{name} {version(name)}" for name in ("celery", "kombu", "amqp")]
    versions += [f"redis-py {version('redis')}"]
    versions += [f"{name} {server_version(broker)}" for name, broker in brokers.items()]
    fields = [
        f":Machine: {', '.join(machine)}; brokers on loopback",
        f":Versions: {', '.join(versions)}",
    ]
    return "\n".join(fields) + f"\n\n{wrap(METHOD)}\n"


def server_version(broker):
    if isinstance(broker, Redis):
        return broker.client.info("server")["redis_version"]
    with broker.connect() as connection:
        return connection.connection.server_properties["version"]


def wrap(text):
    return textwrap.fill(text, 100, break_on_hyphens=False)
