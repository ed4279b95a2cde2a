"""What each numbered request is, and what must come of it."""

import random

from .settings import LEASE

KEYS = 5
FATAL_EVERY = 50_000


def task_id(number):
    return f"chaos-{number}"


def number_of(task_id):
    return int(task_id.removeprefix("chaos-"))


def workload(number):
    """Return the request's task and its seconds. A few outlast the grace, and fewer the lease."""
    if number % 100:
        return "keyed" if number % 4 == 1 else "batch", 0.03
    if number % 5000 == 100:
        return "single", LEASE + 2
    return "single", 0.6 if number % 1000 == 0 else random.Random(number).uniform(0, 0.05)


def document(number):
    """About two keyed requests have each, and are coalesced if they wait together."""
    return number // 40


def is_fatal(number):
    """It kills its process, which on threads and gevent is the worker."""
    return number % FATAL_EVERY == 1002


def fails(number):
    return number % 1000 == 6 or is_fatal(number)


def result_of(number):
    return document(number) if workload(number)[0] == "keyed" else number * 2
