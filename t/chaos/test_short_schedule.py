import pytest

from . import report
from .check import check
from .experiment import experiment
from .schedule import weights


@pytest.mark.chaos
@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_the_guarantees_hold_through_every_kind_of_fault(broker, tmp_path):
    faults = len(weights(broker))
    history = experiment(tmp_path, broker, seed=1, requests=4000, faults=faults, quick=True)
    verdict = check(history)
    print(report.timeline(history), f"The logs are in {tmp_path}")
    assert not verdict.violations, report.describe(history, verdict, limit=10)
    assert {fault.kind for fault in history.faults} == set(weights(broker))
    assert history.lines and history.parked and history.calls and history.old
