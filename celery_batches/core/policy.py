"""What the end of a run means for each of its requests.

``decide`` is the only place where that is settled. With the default ``Policy`` every row ends in
one of three ways: the request is done, it was dropped on purpose, or it is a dead letter.
"""

from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

from .crashes import Crashes


class Status(str, Enum):
    """How a request's run ended, in the words of the log."""

    ACKED = "acked"  # the body gave it no outcome
    UNANSWERED = "unanswered"  # the same, though a chain, chord or link waits for one
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    MARKED_FAILED = "marked failed"  # by the body, through the backend
    RETRIED = "retried"
    PAUSED = "paused"  # the body raised ``PauseKey``
    REJECTED = "rejected"
    REQUEUED = "requeued"
    IGNORED = "ignored"
    EXPIRED = "expired"
    TERMINATED = "terminated"  # revoked while it was running
    INVALID = "invalid"  # its message could not be decoded
    UNRECORDED = "unrecorded"  # the backend or the broker would not take its outcome
    POSTPONED = "postponed"  # the task's lifespan failed, so the body was not called
    SUSPECTED = "suspected"  # its batch failed or died, and it runs again in a smaller one
    WITHDRAWN = "withdrawn"  # the main process took it away
    # A run that dies reports nothing. ``decide`` turns these two into one of the above.
    CRASHED = "crashed"
    TIMED_OUT = "timed out"


#: The body has done the request's work.
PASSES = Status.SUCCEEDED, Status.ACKED, Status.UNANSWERED
#: The request has failed, and unless it is requeued, for good.
FAILURES = frozenset({Status.FAILED, Status.MARKED_FAILED, Status.INVALID})


class Outcome(NamedTuple):
    """What the body wants for a request, and once that is recorded, what became of it."""

    status: Status
    #: The result or the exception; in a report, its repr.
    value: Any = None
    traceback: str | None = None
    #: The keywords for ``Task.retry``; once it is recorded, the "error" as it was raised.
    options: dict[str, Any] | None = None
    #: If set, the request keeps its place and runs again, and its key waits for these seconds.
    wait: float | None = None


#: It is told from other outcomes by identity, so there must be only this one.
WITHDRAWN = Outcome(Status.WITHDRAWN)


class Action(Enum):
    ACK = "ack"
    REJECT = "reject"
    REQUEUE = "requeue"
    RERUN = "rerun"  # it stays with this worker, and keeps its place
    DEAD_LETTER = "dead letter"  # and an ack, once the broker has confirmed the letter


class Verdict(NamedTuple):
    #: What is stored, logged and counted.
    status: Status
    action: Action


@dataclass(frozen=True)
class Policy:
    """The options that bear on it, ours and Celery's."""

    acks_late: bool = True
    has_dead_letters: bool = True
    max_crashes: int | None = 3
    isolate_failures: bool = False
    #: A request must not go back to its queue, where it would be overtaken.
    reruns_in_place: bool = False
    #: The same for a retry or a requeue that the body asks for.
    retries_in_place: bool = False
    acks_on_failure: bool = True
    acks_on_timeout: bool = True
    requeues_on_timeout: bool = False
    reject_on_worker_lost: bool = False
    retry_on_worker_lost: bool = False


_RERUN = Verdict(Status.SUSPECTED, Action.RERUN)
_ACTIONS = {
    Status.REJECTED: Action.REJECT,
    Status.REQUEUED: Action.REQUEUE,
    Status.SUSPECTED: Action.RERUN,
    Status.PAUSED: Action.RERUN,
}


def decide(status: Status, policy: Policy, crashes: Crashes | None = None) -> Verdict:
    """``crashes`` is needed for a run that died, and counts that death already."""
    if status is Status.CRASHED:
        return _after_crash(policy, crashes or Crashes())
    if status is Status.TIMED_OUT:
        return _after_timeout(policy, crashes or Crashes())
    if status in FAILURES:
        acks = {Status.FAILED: policy.acks_on_failure, Status.MARKED_FAILED: True}.get(status)
        return Verdict(status, _final(policy, bool(acks)))
    if status is Status.POSTPONED or (status is Status.UNRECORDED and policy.acks_late):
        return Verdict(status, Action.RERUN if policy.reruns_in_place else Action.REQUEUE)
    return Verdict(status, _ACTIONS.get(status, Action.ACK))


def _after_crash(policy: Policy, crashes: Crashes) -> Verdict:
    counts = policy.acks_late and policy.max_crashes
    requeues = policy.acks_late and policy.reject_on_worker_lost
    may_run_again = counts or requeues or policy.isolate_failures or policy.retry_on_worker_lost
    if may_run_again and not crashes.alone:  # any request of the batch may be to blame
        return _RERUN
    if policy.retry_on_worker_lost:
        return Verdict(Status.RETRIED, Action.ACK)
    if (counts or (requeues and policy.isolate_failures)) and not _is_spent(policy, crashes):
        return _RERUN
    if requeues and not _is_spent(policy, crashes):  # so that the broker's own limit can act
        return Verdict(Status.REQUEUED, Action.REQUEUE)
    return Verdict(Status.FAILED, _final(policy, policy.acks_on_failure))


def _after_timeout(policy: Policy, crashes: Crashes) -> Verdict:
    if policy.acks_late and policy.requeues_on_timeout and not policy.acks_on_timeout:
        if not crashes.alone:
            return _RERUN
        if not _is_spent(policy, crashes):  # Celery stores the failure, and requeues all the same
            return Verdict(Status.FAILED, Action.REQUEUE)
    return Verdict(Status.FAILED, _final(policy, policy.acks_on_timeout))


def _is_spent(policy: Policy, crashes: Crashes) -> bool:
    """Say whether a request that died alone has shown that it would do the same again."""
    if policy.max_crashes:
        return crashes.alone >= policy.max_crashes
    return policy.isolate_failures and crashes.held > 1


def _final(policy: Policy, acks: bool) -> Action:
    if policy.has_dead_letters:  # a reject as well might make the broker keep a second letter
        return Action.DEAD_LETTER
    return Action.ACK if acks else Action.REJECT
