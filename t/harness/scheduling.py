"""Which tests run, in what order, and which of them share one of pytest-xdist's processes."""

import itertools
from collections import Counter

import pytest

#: What is slow to start, and over how many processes the tests that need it are spread. Each
#: process starts its own.
COSTLY = {"sqs": 4, "own_rabbitmq": 2, "kafka": 1, "postgres": 1, "mypy": 1}


def broker_of(item):
    """Return the name of the test's broker, or None if it has none."""
    if "broker" not in item.fixturenames:
        return None
    return item.callspec.params.get("broker", "redis") if hasattr(item, "callspec") else "redis"


def is_quick(item):
    """A quick run has the tests that need no broker, and the short core tests on Redis."""
    if item.get_closest_marker("long"):
        return False
    if broker_of(item) is None:
        return item.path.parent.name != "integration"  # Some there start servers of their own.
    return bool(item.get_closest_marker("core")) and broker_of(item) in ("redis", "own_redis")


def arrange(items):
    """Put the longest work first, so that no process is left to finish it alone."""
    turns = {name: itertools.cycle(range(count)) for name, count in COSTLY.items()}
    groups = {}
    for item in items:
        needs = [broker_of(item), *item.fixturenames]
        if name := next((name for name in COSTLY if name in needs), None):
            groups[item] = f"{name}-{next(turns[name])}"
            item.add_marker(pytest.mark.xdist_group(groups[item]))
    sizes = Counter(groups.values())

    def rank(item):
        # Tests that need no broker come last. They are short, and fill the gaps at the end.
        is_long = bool(item.get_closest_marker("long"))
        return not is_long, -sizes[groups.get(item)], broker_of(item) is None

    items.sort(key=rank)
