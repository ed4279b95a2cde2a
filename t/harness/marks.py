"""Short ways to say where a test runs."""

import pytest


def on(*brokers):
    return pytest.mark.parametrize("broker", brokers)


def across(*cases):
    """Parametrize broker and pool from "broker/pool". A leading "*" puts one in the core set."""
    return pytest.mark.parametrize(
        ("broker", "pool"),
        [
            pytest.param(*case.lstrip("*").split("/"), marks=[pytest.mark.core] * ("*" in case))
            for case in cases
        ],
    )
