"""The check must fail the histories that break a guarantee, and only those."""

import pytest

from . import report
from .check import check
from .history import Call, Fault, History, Incident, Letter, Run, Sample
from .schedule import WEIGHTS, plan


def history(*faults, broker="redis"):
    """Ten requests, run by w1 from 100 to 101 and stored."""
    return History(
        broker,
        sent=dict.fromkeys(range(10), 99),
        stored=set(range(10)),
        runs=[Run(list(range(10)), "w1", 11, 100, 101)],
        faults=list(faults),
    )


def without(numbers, seen):
    seen.stored -= set(numbers)
    seen.runs[0].numbers = sorted(seen.stored)
    return seen


def repeated(seen, acked=None):
    seen.acks = {("w1", 3): [acked]} if acked else {}
    seen.runs.append(Run([3], "w2", 22, 110, 111))
    return seen


def test_a_clean_history_passes():
    assert not check(history()).violations


def test_a_request_that_is_nowhere_is_lost():
    seen = without([3], history())
    verdict = check(seen)
    assert verdict.requests == {"lost": [3]}
    assert verdict.violations == {"lost"}
    assert "chaos-3" in report.describe(seen, verdict)


def test_an_unconfirmed_request_is_owed_only_if_it_ran():
    seen = history()
    seen.uncertain = {10, 11}
    seen.runs[0].numbers.append(11)
    assert check(seen).requests == {"no result": [11]}


def test_what_is_still_in_the_broker_is_stranded_or_left_held():
    seen = without([3], history())
    seen.left = {3: "in the unacked hash", 4: "in the unacked hash"}
    assert check(seen).requests == {"stranded": [3], "left held": [4]}


@pytest.mark.parametrize(
    "fault",
    [
        Fault("sigkill", 100.5, 100.5, "w1"),
        Fault("cut", 105, 105, "w1"),
        Fault("child-kill", 100.5, 100.5, "w1", pid=11),
        Fault("broker-restart", 98, 103),
        Fault("sigstop", 95, 109.9, "w2"),
    ],
    ids=lambda fault: fault.kind,
)
def test_a_fault_while_a_run_is_open_or_unacked_explains_its_duplicate(fault):
    verdict = check(repeated(history(fault)))
    assert (verdict.duplicates, verdict.violations) == (1, set())


UNRELATED = {
    "another worker": Fault("sigkill", 100.5, 100.5, "w3"),
    "another child": Fault("child-kill", 100.5, 100.5, "w1", pid=12),
    "before the run": Fault("cut", 98, 98, "w1"),
    "after the ack": Fault("cut", 101.4, 101.4, "w1"),
    "a shutdown in which it was acked": Fault("sigterm", 100.5, 102, "w1"),
    "an outage in which it was acked": Fault("backend-outage", 100.5, 102),
    "latency": Fault("latency", 100.5, 102, "w1"),
    "harmless": Fault("pool-restart", 100.5, 100.6, "w1"),
    "only the second run": Fault("cut", 110.5, 110.5, "w2"),
}


@pytest.mark.parametrize("case", UNRELATED)
def test_any_other_duplicate_is_unexplained(case):
    seen = repeated(history(UNRELATED[case]), acked=101.1)
    verdict = check(seen)
    assert verdict.requests == {"unexplained": [3]}
    assert "FAILED (unexplained)" in report.describe(seen, verdict)


@pytest.mark.parametrize(
    ("start", "number", "wrong"), [(102, 21, False), (102, 19, True), (100.5, 21, True)]
)
def test_a_keys_runs_must_neither_overlap_nor_go_back(start, number, wrong):
    seen = history()
    seen.stored |= {20, number}
    seen.runs.append(Run([20], "w1", 11, 100, 101, key=0, in_order=[20]))
    seen.runs.append(Run([number], "w1", 12, start, 103, key=0, in_order=[number]))
    assert check(seen).requests == ({"out of order": [number]} if wrong else {})


def test_a_failure_must_be_a_dead_letter_and_nothing_else_may():
    seen = history()
    seen.flaws = {6: "fails"}
    seen.dead_letters = {2}
    assert check(seen).requests == {"dead letter": [2, 6]}


DOWN = "ConnectionError('the database is down')"


@pytest.mark.parametrize(
    ("error", "flaw", "raised", "deaths", "wrong"),
    [
        ("ValueError(3)", "fails", False, 0, False),
        ("ValueError(3)", None, False, 0, True),
        ("WorkerLostError()", "fails", False, 0, True),
        (DOWN, None, True, 0, False),
        (DOWN, None, False, 0, True),
        ("WorkerLostError()", None, False, 3, False),
        ("WorkerLostError()", None, False, 2, True),
    ],
)
def test_a_letter_needs_a_cause_that_its_request_met(error, flaw, raised, deaths, wrong):
    seen = history()
    seen.flaws = {3: flaw} if flaw else {}
    seen.runs[0].raised = raised
    seen.runs += [Run([3], "w1", 11, 102 + n, 103, finished=False) for n in range(deaths)]
    seen.letters = {Letter(3, error, 110)}
    assert check(seen).requests.get("wrong letter") == ([3] if wrong else None)


@pytest.mark.parametrize(
    ("broker", "killed", "wrong"), [("sqs", 106, False), ("sqs", 102, True), ("redis", 106, True)]
)
def test_on_sqs_a_fault_after_its_last_copy_explains_a_letter(broker, killed, wrong):
    seen = history(Fault("sigkill", killed, killed, "w2"), broker=broker)
    seen.trials, seen.letters = {3: [105]}, {Letter(3, "WorkerLostError()", 110)}
    assert check(seen).requests.get("wrong letter") == ([3] if wrong else None)
    seen.runs.append(Run([3], "w1", 11, 105.5, 105.6))  # the copy has run, and on another worker
    assert check(seen).requests["wrong letter"] == [3]


@pytest.mark.parametrize(("replays", "wrong"), [([105], False), ([115], True), ([], True)])
def test_only_an_earlier_replay_lets_a_failed_request_run_again(replays, wrong):
    seen = repeated(history(Fault("database-outage", 99, 102)), acked=101.1)
    seen.runs[0].raised = True
    seen.replays = {3: replays}
    assert check(seen).requests.get("unexplained") == ([3] if wrong else None)


def partitioned(numbers, worker, start, **notes):
    return Run(numbers, worker, 1, start, start + 1, in_order=numbers, partition_key=0, **notes)


LINES = {
    "in order": ([partitioned([10, 11], "w1", 0), partitioned([12], "w2", 2)], None),
    "overtaken": ([partitioned([10, 12], "w1", 0), partitioned([11], "w2", 2)], [12]),
    "reversed": ([partitioned([11, 10, 12], "w1", 0)], [12]),
    "beside": ([partitioned([10], "w1", 0), partitioned([11], "w2", 0.5)], [11, 11]),
    "past a crash": (
        [partitioned([10], "w1", 0, finished=False), partitioned([11], "w2", 2)],
        [11],
    ),
    "past a retry": ([partitioned([10], "w1", 0, retried=[10]), partitioned([11], "w1", 2)], [11]),
}


@pytest.mark.parametrize("case", LINES)
def test_a_partitioned_key_keeps_its_order_across_workers(case):
    runs, wrong = LINES[case]
    seen = History("redis", runs=runs, lines={0: [10, 11, 12]})
    assert check(seen).requests.get("out of order") == wrong


def test_a_killed_run_has_ended_its_requests_only_if_it_stored_their_results():
    runs = [partitioned([10], "w1", 0, finished=False), partitioned([11], "w2", 2)]
    seen = History("redis", runs=runs, lines={0: [10, 11]}, stored={10, 11})
    assert not check(seen).violations
    seen.runs.append(partitioned([10], "w2", 4))
    assert check(seen).requests["out of order"] == [11]


@pytest.mark.parametrize(
    ("ran", "replaced", "stale"), [(21, [(1, 21)], []), (1, [(21, 1)], [21, 21]), (1, [], [21])]
)
def test_the_newest_version_of_a_value_must_run(ran, replaced, stale):
    seen = History("redis", stored={1, 21}, runs=[Run([ran], "w1", 11, 0, 1, replaced=replaced)])
    assert check(seen).requests.get("stale", []) == stale


def test_a_request_that_runs_or_is_coalesced_before_its_eta_is_early():
    seen = history()
    seen.runs[0].replaced = [(-1, 9)]
    seen.etas = {2: 100, 3: 100.01, -1: 200}
    assert check(seen).requests == {"early": [3, -1]}


@pytest.mark.parametrize(
    ("call", "wrong"),
    [
        (Call(4, 100, 101, "returned", 8), False),
        (Call(4, 100, 101, "returned", 10), True),
        (Call(4, 100), True),
        (Call(4, 51, 52, "raised", "TimeoutError()"), True),
        (Call(4, 51, 52, "unsent"), False),
        (Call(4, 100, 101, "unsent"), True),
    ],
)
def test_a_call_gets_its_own_result_unless_the_broker_was_down(call, wrong):
    seen = history(Fault("broker-restart", 50, 53))
    seen.calls = [call]
    assert ("FAILED (wrong call)" in report.describe(seen, check(seen))) == wrong


@pytest.mark.parametrize(("old", "wrong"), [({"w1"}, None), (set(), [3])])
def test_a_refused_letter_lets_only_1_1_run_its_request_again(old, wrong):
    seen = repeated(history(Fault("unwritable-letters", 99, 105)))
    seen.flaws = {3: "fails"}
    seen.old = old
    assert check(seen).requests.get("unexplained") == wrong


def test_an_unexpected_exit_fails():
    seen = history()
    seen.incidents.append(Incident("unexpected exits", "w1", 102, "exited with status 1"))
    assert check(seen).violations == {"unexpected exits"}


def test_steady_growth_is_a_leak_and_a_spike_or_a_dip_is_not():
    seen = history()
    seen.samples["w1"] = [Sample(4, 20 + second // 4, 60) for second in range(60)]
    seen.samples["w2"] = [Sample(4, 20, 60)] * 58 + [Sample(40, 200, 600)] * 2
    seen.samples["w3"] = [Sample(4, 35 if 12 <= at < 30 else 44, 60) for at in range(60)]
    verdict = check(seen)
    assert verdict.leaks == ["w1"]
    assert "descriptors 20 21 22" in report.describe(seen, verdict)


def test_a_seed_fixes_the_plan_and_every_kind_is_in_it():
    assert plan(1, 100) == plan(1, 100) != plan(2, 100)
    assert sorted(step.kind for step in plan(1, len(WEIGHTS))) == sorted(WEIGHTS)


@pytest.mark.parametrize(("acked", "copied"), [(95.1, 0), (97, 1)])
def test_a_copy_explains_a_duplicate_only_if_a_fault_came_before_its_ack(acked, copied):
    seen = repeated(history(Fault("sigkill", 96, 96, "w0")), acked=101)
    seen.copies = {3: [["w0", 95, acked]]}
    verdict = check(seen)
    assert (verdict.copied, verdict.violations) == (copied, set() if copied else {"unexplained"})


def test_an_interrupted_copy_explains_one_later_run_only():
    seen = repeated(history(Fault("sigkill", 96, 96, "w0")), acked=101)
    seen.copies, seen.acks["w2", 3] = {3: [["w0", 95, 97]]}, [111]
    seen.runs.append(Run([3], "w1", 11, 120, 121))
    assert check(seen).requests == {"unexplained": [3]}


@pytest.mark.parametrize(("reruns", "found"), [(2, {}), (3, {"unexplained": [3]})])
def test_a_kill_explains_a_repeat_of_both_a_copy_and_its_original(reruns, found):
    seen = history(Fault("cut", 96, 96, "w0"), Fault("sigkill", 101, 101, "w1"))
    seen.copies, seen.acks["w2", 3] = {3: [["w0", 95, 97]]}, [111, 121, 131]
    seen.runs.append(Run([3], "w1", 12, 100.5, 100.8))
    seen.runs += [Run([3], "w2", 22, at, at + 0.5) for at in (110, 120, 130)[:reruns]]
    assert check(seen).requests == found


def test_a_run_that_is_repeated_after_a_later_one_is_out_of_order():
    seen = history(Fault("sigkill", 0, 200, "w1"))
    seen.runs += [Run([n], "w1", 11, at, at, True, 0, [n]) for at, n in enumerate([5, 9, 5])]
    assert check(seen).requests["out of order"] == [5]
