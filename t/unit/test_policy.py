"""The table of what a run's end means."""

import itertools
from dataclasses import fields

import pytest

from celery_batches.core.crashes import Crashes
from celery_batches.core.policy import FAILURES, Action, Policy, Status, decide

HISTORIES = [Crashes(1), Crashes(1, 1), Crashes(3, 2), Crashes(4, 3), Crashes(9, 9)]
FLAGS = [field.name for field in fields(Policy) if field.type is bool]
POLICIES = [
    Policy(max_crashes=most, **dict(zip(FLAGS, values, strict=True)))
    for most in (None, 1, 3)
    for values in itertools.product([False, True], repeat=len(FLAGS))
]


@pytest.mark.parametrize(
    ("status", "crashes", "action"),
    [
        (Status.SUCCEEDED, None, Action.ACK),
        (Status.RETRIED, None, Action.ACK),
        (Status.EXPIRED, None, Action.ACK),
        (Status.TERMINATED, None, Action.ACK),
        (Status.REJECTED, None, Action.REJECT),
        (Status.REQUEUED, None, Action.REQUEUE),
        (Status.UNRECORDED, None, Action.REQUEUE),
        (Status.POSTPONED, None, Action.REQUEUE),
        (Status.FAILED, None, Action.DEAD_LETTER),
        (Status.MARKED_FAILED, None, Action.DEAD_LETTER),
        (Status.INVALID, None, Action.DEAD_LETTER),
        (Status.TIMED_OUT, Crashes(1), Action.DEAD_LETTER),
        (Status.CRASHED, Crashes(7), Action.RERUN),
        (Status.CRASHED, Crashes(3, 2), Action.RERUN),
        (Status.CRASHED, Crashes(3, 3), Action.DEAD_LETTER),
    ],
)
def test_the_defaults(status, crashes, action):
    assert decide(status, Policy(), crashes).action is action


@pytest.mark.parametrize(
    ("options", "status", "crashes", "expected"),
    [
        ({"has_dead_letters": False}, Status.FAILED, None, "failed ack"),
        ({"has_dead_letters": False}, Status.INVALID, None, "invalid reject"),
        (
            {"has_dead_letters": False, "acks_on_failure": False},
            Status.FAILED,
            None,
            "failed reject",
        ),
        ({"max_crashes": None}, Status.CRASHED, Crashes(1), "failed dead letter"),
        ({"acks_late": False}, Status.CRASHED, Crashes(1), "failed dead letter"),
        ({"acks_late": False}, Status.REQUEUED, None, "requeued requeue"),
        ({"acks_late": False}, Status.UNRECORDED, None, "unrecorded ack"),
        ({"acks_late": False}, Status.POSTPONED, None, "postponed requeue"),
        ({"reruns_in_place": True}, Status.UNRECORDED, None, "unrecorded rerun"),
        ({"retry_on_worker_lost": True}, Status.CRASHED, Crashes(1, 1), "retried ack"),
        (
            {"max_crashes": None, "reject_on_worker_lost": True},
            *(Status.CRASHED, Crashes(9, 9), "requeued requeue"),
        ),
        (
            {"requeues_on_timeout": True, "acks_on_timeout": False},
            *(Status.TIMED_OUT, Crashes(1, 1), "failed requeue"),
        ),
    ],
)
def test_what_each_option_changes(options, status, crashes, expected):
    verdict = decide(status, Policy(**options), crashes)
    assert f"{verdict.status.value} {verdict.action.value}" == expected


def test_whatever_the_options_no_failure_is_dropped_while_there_are_dead_letters():
    for policy, status, crashes in itertools.product(POLICIES, Status, HISTORIES):
        verdict = decide(status, policy, crashes)
        assert verdict.status not in (Status.CRASHED, Status.TIMED_OUT)
        if verdict.status in FAILURES and policy.has_dead_letters:
            assert verdict.action in (Action.DEAD_LETTER, Action.REQUEUE)
        if status is Status.FAILED:  # a body that raises is not run again unasked
            assert verdict.action not in (Action.RERUN, Action.REQUEUE)


def test_max_crashes_blames_only_a_request_that_died_alone_and_always_ends_it():
    for policy in (each for each in POLICIES if each.acks_late and each.max_crashes):
        assert decide(Status.CRASHED, policy, Crashes(50)).action is Action.RERUN
        spent = decide(Status.CRASHED, policy, Crashes(9, policy.max_crashes))
        assert spent.status in (Status.FAILED, Status.RETRIED)
        assert spent.action not in (Action.RERUN, Action.REQUEUE)
