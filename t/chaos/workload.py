"""What each numbered request is, and what must come of it."""

import random

KEYS = 5
ORDERED_KEYS = 9
PARTITIONS = 6

#: What can be wrong with a request. A fatal one kills its process, and a killer the whole worker.
FAILS = "fails"
FATAL_REQUEST = "fatal-request"
KILLER_REQUEST = "killer-request"
UNDECODABLE = "undecodable"
#: The error that the dead letter of each must name.
ERRORS = {
    FAILS: "ValueError",
    FATAL_REQUEST: "WorkerLostError",
    KILLER_REQUEST: "WorkerLostError",
    UNDECODABLE: "DecodeError",
}
#: The body's database is down while the run's folder has a file of this name.
DATABASE_DOWN = "database.down"


def task_id(number):
    return f"chaos-{number}"


def number_of(task_id):
    """An awaited call chooses its own id, and is known by a negative number made of that."""
    if task_id.startswith("chaos-"):
        return int(task_id.removeprefix("chaos-"))
    return -1 - int(task_id[-12:], 16)


def workload(number):
    """Return the request's task and its seconds. A few outlast the grace, and a short lease."""
    if number < 0:
        return "served", 0.01
    if number % 4 == 1:
        return "keyed", 0.03
    if number % 8 == 2:
        return "ordered", 0.03
    if number % 100:
        return "batch", 0.03
    if number % 5000 == 100:
        return "single", 6
    return "single", 0.6 if number % 1000 == 0 else random.Random(number).uniform(0, 0.05)


def key_of(number):
    return number % (KEYS if workload(number)[0] == "keyed" else ORDERED_KEYS)


def document(number):
    """About two requests of a key have each, and are coalesced if they wait together."""
    return number // 40


def result_of(number):
    return document(number) if workload(number)[0] == "keyed" else number * 2
