"""Short ways to say where a test runs."""

import celery
import pytest

CELERY = tuple(celery.version_info[:2])


def since(*version, reason):
    """Mark a test of something that Celery itself cannot do before this version."""
    return pytest.mark.skipif(version > CELERY, reason=f"this Celery lacks {reason}")


QUORUM = since(5, 5, reason="quorum queues")


def _marks(case):
    return [pytest.mark.core] * ("*" in case) + [QUORUM] * ("quorum" in case)


def on(*brokers):
    return pytest.mark.parametrize("broker", [pytest.param(b, marks=_marks(b)) for b in brokers])


def across(*cases):
    """Parametrize broker and pool from "broker/pool". A leading "*" puts one in the core set."""
    return pytest.mark.parametrize(
        ("broker", "pool"),
        [pytest.param(*case.lstrip("*").split("/"), marks=_marks(case)) for case in cases],
    )
