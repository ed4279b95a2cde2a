"""Which outcome each request has once the body has ended. Nothing here stores or publishes.

A state that the body stored through the backend stands. Next comes the outcome that the body gave
the request, and last what the body raised.
"""

from typing import Any

from celery.exceptions import Ignore, MaxRetriesExceededError, Reject, Retry
from celery.utils.time import get_exponential_backoff_interval, maybe_iso8601, maybe_make_aware

from ..compat.types import Task
from ..exceptions import PauseKey
from ..request import Outcome, SimpleRequest, Status, cause_of
from .errors import Errors

ACKED = Outcome(Status.ACKED)
SUSPECTED = Outcome(Status.SUSPECTED)
#: Seconds. A body that always asks to run again at once would otherwise spin.
SHORTEST_WAIT = 0.05


def choose(
    task: Task, request: SimpleRequest, error: Exception | None, shared: Outcome | None, split: bool
) -> Outcome:
    """Return a request's outcome, given what the body raised.

    ``shared`` is what that means for all requests, where they must not differ. With ``split``, a
    failure of the whole batch is not yet blamed on any of them.
    """
    outcome = request._outcome
    if outcome is None:
        if error is None:
            return _unanswered(request)
        outcome = shared or outcome_of(error, task, request.retries)
        if split and outcome.status is Status.FAILED:
            return SUSPECTED
    if outcome.status is not Status.RETRIED or _may_retry(task, request, outcome):
        return outcome
    # A last attempt is split, unless the body has retried this request by itself.
    whole = request._outcome is None or (isinstance(error, Retry) and error.exc is outcome.value)
    if split and whole:
        return SUSPECTED
    spent = MaxRetriesExceededError(f"Can't retry {request.name}[{request.id}]")
    return Outcome(Status.FAILED, outcome.value or spent)


def outcome_of(error: Exception, task: Task, retries: int) -> Outcome:
    """Say what an exception from the body means for a request that has no outcome."""
    # ``self.retry()`` has given its outcomes already, so with ``Retry`` the body sent it itself.
    if isinstance(error, (Ignore, Retry)):
        return Outcome(Status.IGNORED)
    if isinstance(error, PauseKey):
        return Outcome(Status.PAUSED, error, wait=max(error.seconds, SHORTEST_WAIT))
    if isinstance(error, Reject):
        return Outcome(Status.REQUEUED if error.requeue else Status.REJECTED, error)
    retried = tuple(getattr(task, "autoretry_for", ()))
    excepted = tuple(getattr(task, "dont_autoretry_for", ()))
    if not isinstance(error, retried) or isinstance(error, excepted):
        return Outcome(Status.FAILED, error)
    options = dict(getattr(task, "retry_kwargs", {}))
    if backoff := getattr(task, "retry_backoff", False):
        options["countdown"] = get_exponential_backoff_interval(
            factor=int(max(1.0, float(backoff))),
            retries=retries,
            maximum=int(getattr(task, "retry_backoff_max", 600)),
            full_jitter=getattr(task, "retry_jitter", True),
        )
    return Outcome(Status.RETRIED, error, options=options)


def share(outcome: Outcome, older: SimpleRequest, errors: Errors) -> Outcome:
    """Return what a request's outcome means for one that it has replaced."""
    status = outcome.status
    if status in (Status.ACKED, Status.UNANSWERED):
        return _unanswered(older)
    if status is Status.RETRIED:  # whatever its own count
        options = {**(outcome.options or {}), "max_retries": older.retries + 1}
        return outcome._replace(options=options)
    if status is Status.MARKED_FAILED:  # the body stored that for the newest alone
        return errors.failure(cause_of(outcome))
    return SUSPECTED if status is Status.WITHDRAWN else outcome


def wait_in_place(task: Task, options: dict[str, Any]) -> float | None:
    """Return the seconds until a retry, unless it changes the message and so must be published."""
    given = {name: value for name, value in options.items() if value is not None}
    if given.keys() - {"countdown", "eta", "max_retries"}:
        return None
    if "countdown" in given or "eta" not in given:
        return max(float(given.get("countdown", task.default_retry_delay)), 0)
    eta = maybe_make_aware(maybe_iso8601(given["eta"]), task.app.timezone)
    return max(float((eta - task.app.now()).total_seconds()), 0)


def has_links(request: SimpleRequest) -> bool:
    return bool(request.chain or request.callbacks)


def _unanswered(request: SimpleRequest) -> Outcome:
    return Outcome(Status.UNANSWERED) if request.chord or has_links(request) else ACKED


def _may_retry(task: Task, request: SimpleRequest, outcome: Outcome) -> bool:
    limit = (outcome.options or {}).get("max_retries")
    limit = task.max_retries if limit is None else limit
    return limit is None or request.retries < limit
