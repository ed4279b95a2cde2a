"""Short ways to say where a test runs."""

import celery
import pytest

CELERY = tuple(celery.version_info[:2])


def since(*version, reason):
    """Mark a test of something that Celery itself cannot do before this version."""
    return pytest.mark.skipif(version > CELERY, reason=f"this Celery lacks {reason}")


QUORUM = since(5, 5, reason="quorum queues")
SQS = since(5, 3, reason="an SQS transport that gets messages from moto on prefork")
KAFKA = since(5, 3, reason="a Kafka transport")

#: For a test of what a worker does with the ETAs that it holds, which must not fall due meanwhile.
holds_etas = pytest.mark.usefixtures("no_parking")


def _marks(case):
    marks = {"*": pytest.mark.core, "quorum": QUORUM, "sqs": SQS, "kafka": KAFKA}
    return [mark for word, mark in marks.items() if word in case]


def on(*brokers):
    return pytest.mark.parametrize("broker", [pytest.param(b, marks=_marks(b)) for b in brokers])


def across(*cases):
    """Parametrize broker and pool from "broker/pool". A leading "*" puts one in the core set."""
    return pytest.mark.parametrize(
        ("broker", "pool"),
        [pytest.param(*case.lstrip("*").split("/"), marks=_marks(case)) for case in cases],
    )
