"""What a bulk send makes of SQS's answers."""

import pytest

from celery_batches import Batches, PublishError
from t.harness.marks import on

from . import test_sqs
from .test_publishing import Overriding, define
from .test_sqs import HANG_UP, failing

pytestmark = on("sqs")
front = test_sqs.front

DENIED = 403, {"__type": "AccessDenied", "message": "no"}
THROTTLED = 400, {"__type": "RequestThrottled", "message": "slow down"}
BROKEN = 500, {"__type": "InternalError", "message": "sorry"}


def answering(cluster, front, answer, base=Batches, attempts=1):
    """Return a task whose calls to send get ``answer(number, call)``, or moto's if that is None."""
    config = {"retries": {"total_max_attempts": attempts}}
    cluster.configure({"client-config": config}, broker_url=front.url)
    front.answer = lambda action, call: (
        action.startswith("Send") and answer(len(sends(front)), call)
    )
    return define(cluster, base)


def sends(front):
    return [call for action, call in front.calls if action.startswith("Send")]


@pytest.mark.parametrize(
    ("answers", "uncertain"),
    [
        ([DENIED], []),
        ([THROTTLED, THROTTLED], []),
        ([BROKEN], list(range(10, 20))),
        ([HANG_UP, DENIED], list(range(10, 20))),
    ],
    ids=["denied", "throttled", "broken", "denied after silence"],
)
def test_calls_are_uncertain_only_if_an_attempt_had_no_answer(cluster, front, answers, uncertain):
    task = answering(cluster, front, lambda n, _: n > 1 and answers[n - 2], attempts=len(answers))
    with pytest.raises(PublishError) as caught:
        task.delay_many((n,) for n in range(25))
    assert (list(caught.value.sent), list(caught.value.uncertain)) == (list(range(10)), uncertain)
    assert len(sends(front)) == 1 + len(answers)


def test_a_refusal_of_an_overrides_call_is_certain(cluster, front):
    task = answering(cluster, front, lambda number, _: number > 2 and DENIED, Overriding)
    with pytest.raises(PublishError) as caught:
        task.delay_many((n,) for n in range(5))
    assert (list(caught.value.sent), caught.value.uncertain) == ([0, 1], {})


@pytest.mark.parametrize("fault", [("InternalError", False), ("RequestThrottled", True)])
def test_entries_that_fail_through_no_fault_of_theirs_are_sent_again(cluster, front, fault):
    def answer(number, call):
        return number == 1 and failing({"Entries": call["Entries"][3:5]}, *fault)

    assert len(answering(cluster, front, answer).delay_many((n,) for n in range(15))) == 15
    first, again, rest = ([e["MessageBody"] for e in call["Entries"]] for call in sends(front))
    assert (again, len(rest)) == (first[3:5], 5)


@pytest.mark.parametrize(
    ("fault", "calls"), [(("InternalError", False), 3), (("Invalid", True), 1)]
)
def test_an_entry_that_keeps_failing_is_reported_as_not_sent(cluster, front, fault, calls):
    task = answering(
        cluster, front, lambda _, call: failing({"Entries": call["Entries"][:1]}, *fault)
    )
    with pytest.raises(PublishError, match=fault[0]) as caught:
        task.apply_many([(n,) for n in range(15)], retry_policy={"max_retries": 2})
    assert (list(caught.value.sent), caught.value.uncertain) == (list(range(1, 10)), {})
    assert len(sends(front)) == calls
