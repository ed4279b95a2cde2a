"""Render an exception once, and within limits.

A batch's error is stored, logged and sent for each of its requests. A database's error often quotes
every row, so at its full length the cost would grow with the square of the batch.
"""

import re
import traceback
from typing import NamedTuple

from celery.utils.serialization import get_pickleable_exception

from ..client import payloads
from ..request import Outcome, Status, cause_of

#: Characters of an error's text, and of its traceback.
MOST_TEXT = 2000
MOST_TRACEBACK = 10_000
#: As in the text of a ``ValidationError``, and as in the list that its ``errors`` returns.
_PYDANTIC_INPUT = re.compile(
    r", input_value=.{0,200}?(?=, input_type=)"
    r"|, 'input': .{0,1000}?(?=, 'url': 'https://errors\.pydantic\.dev)",
    re.DOTALL,
)


class Rendered(NamedTuple):
    #: What a result backend is given: the error itself, unless that is too long or does not pickle.
    stored: BaseException
    text: str
    traceback: str
    #: Whether anything was left out.
    is_cut: bool


class Errors:
    """Remembers the errors of one batch."""

    def __init__(self) -> None:
        # The error is kept so that no other gets its id.
        self._known: dict[int, tuple[BaseException, Rendered]] = {}
        #: The tracebacks that the log has shown.
        self.logged: set[str] = set()

    def __getitem__(self, error: BaseException) -> Rendered:
        if id(error) not in self._known:
            self._known[id(error)] = error, _render(error)
        return self._known[id(error)][1]

    def has_unlogged_cause(self, outcome: Outcome) -> bool:
        """Say whether its traceback quotes another error, which the log has not shown."""
        if not outcome.traceback:
            return False
        error = cause_of(outcome)
        is_chained = error.__cause__ is not None or error.__context__ is not None
        return is_chained and self[error].traceback not in self.logged

    def failure(self, error: BaseException) -> Outcome:
        """Return the outcome as it is stored. It keeps the error itself too, for the hooks."""
        rendered = self[error]
        return Outcome(Status.FAILED, rendered.stored, rendered.traceback, {"error": error})


def shorten(text: str, most: int = MOST_TEXT) -> str:
    """Keep both ends, for a cause is as often named last as first."""
    if len(text) <= most:
        return text
    end = (most - 40) // 2
    return f"{text[:end]} [{len(text) - 2 * end} characters left out] {text[-end:]}"


def without_inputs(text: str) -> str:
    """pydantic quotes each input, which may be a secret. So does any error that quotes pydantic."""
    return _PYDANTIC_INPUT.sub("", text)


def _render(error: BaseException) -> Rendered:
    lines = traceback.format_exception(error)
    trace = shorten("".join(shorten(without_inputs(line)) for line in lines), MOST_TRACEBACK)
    is_cut = len(trace) != sum(map(len, lines))
    stored = payloads.storable(error)
    try:
        fits = len(repr(stored)) <= MOST_TEXT
    except Exception:  # as with an argument that is nested too deeply
        fits = False
    if not fits:
        stored = _with_short_text(stored)
    stored = get_pickleable_exception(stored)
    return Rendered(stored, shorten(without_inputs(repr(stored))), trace, is_cut or not fits)


def _with_short_text(error: BaseException) -> BaseException:
    """Return an error of the same class, so that a caller's ``except`` still works."""
    try:
        text = shorten(without_inputs(str(error)), MOST_TEXT - 200)
    except Exception:
        text = "its arguments cannot be shown"
    try:
        short = type(error).__new__(type(error))  # its constructor may want anything
        short.args = (text,)
        repr(short)
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {text}")
    return short
