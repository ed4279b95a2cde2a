"""The small state machines of ``core``: slots, AMQP windows, the shutdown and the back-off."""

from hypothesis import given, settings
from hypothesis import strategies as st

from celery_batches.core.clock import Backoff
from celery_batches.core.drain import LAST_TRIES, Drain, JobAction, Phase
from celery_batches.core.prefetch import Need, Window, WindowState
from celery_batches.core.slots import PoolKind, Slots

steady = settings(derandomize=True, deadline=None)
SECONDS = st.integers(0, 30)


@steady
@given(st.integers(1, 3), st.lists(st.sampled_from(["claim", "grant", "end"])))
def test_slots_are_granted_in_order_and_never_too_many(size, steps):
    slots, claims, granted = Slots(PoolKind.THREADS), 0, []
    for step in steps:
        if step == "claim":
            slots.claims.append(claims := claims + 1)
        elif step == "end" and slots.in_use:
            slots.in_use.pop()
        elif step == "grant":
            possible = bool(slots.claims) and len(slots.in_use) < size
            claim = slots.grant(size)
            assert (claim is not None) == possible
            if claim:
                granted.append(claim)
                slots.in_use.add(claim)
        assert slots.must_claim(size, holding=True) == bool(slots.claims)  # nobody overtakes
    assert granted == list(range(1, len(granted) + 1))


def test_only_a_green_pool_is_kept_from_blocking_and_only_while_we_hold_something():
    for kind in PoolKind:
        slots = Slots(kind)
        slots.in_use.add("job")
        assert slots.must_claim(1, holding=True) == (kind is PoolKind.GREEN)
        assert not slots.must_claim(1, holding=False)


@steady
@given(st.integers(1, 500), st.integers(1, 16), st.integers(0, 5000), st.integers(0, 5000))
def test_a_flood_of_etas_never_leaves_a_task_without_its_budget(budget, prefetch, flood, earlier):
    def need(exempt):
        return Need(budget, budget, room=budget, used=0, exempt=exempt, backlog=False)

    window, exempt, subscriptions = Window.after(None, need(earlier), prefetch), 0, 1
    while True:
        window.unacked = min(flood - exempt, window.size)
        exempt += window.unacked
        state = window.state(need(exempt), reserved=0)
        if state is WindowState.OPEN:
            break
        assert state is WindowState.STARVED
        window, subscriptions = Window.after(window, need(exempt), prefetch), subscriptions + 1
    assert exempt == flood
    assert window.size - window.unacked >= budget
    assert subscriptions <= 20


def test_a_window_is_renewed_only_for_tasks_with_room_and_no_full_batch():
    window = Window(20, 4, unacked=24)
    part_filled = Need(20, 20, room=20, used=24, exempt=0, backlog=False)
    assert window.state(part_filled, reserved=0) is WindowState.STARVED
    assert window.state(part_filled, reserved=20) is WindowState.USED_UP
    assert window.state(part_filled._replace(backlog=True), reserved=0) is WindowState.USED_UP
    assert window.state(part_filled._replace(room=-4), reserved=0) is WindowState.USED_UP
    assert window.state(Need(5, 5, -19, 24, 0, True), reserved=0) is WindowState.TOO_LARGE


@steady
@given(st.none() | SECONDS, st.none() | SECONDS, SECONDS)
def test_a_job_ends_at_its_grace_or_the_cold_deadline_and_no_sooner(grace, cold_at, soft):
    drain, ended = Drain(0), None
    for now in range(70):
        if cold_at is not None and now >= cold_at:
            drain.turn_cold(now, soft)
        action = drain.action(now, grace)
        if ended is None and action is not JobAction.WAIT:
            ended = now
            assert action is (JobAction.END if grace is None else JobAction.HAND_BACK)
    deadlines = [grace, None if cold_at is None else cold_at + soft]
    assert ended == min((each for each in deadlines if each is not None), default=None)


@steady
@given(SECONDS, SECONDS, SECONDS)
def test_a_shutdown_goes_through_its_phases_and_ends(work, poll, owe):
    drain = Drain(0)
    phases = [drain.phase(now, now < work, now < poll, now < owe) for now in range(40)]
    assert phases == sorted(phases)
    free = max(work, poll)
    assert phases.index(Phase.DONE) == min(max(free, owe), free + LAST_TRIES)


def test_the_back_off_doubles_up_to_a_limit_and_ends_with_a_success():
    backoff, waits = Backoff(), []
    for failed in [True] * 7 + [False, True]:
        backoff.record(100, failed)
        waits.append(max(backoff.until - 100, 0))
    assert waits == [1, 2, 4, 8, 16, 30, 30, 0, 1]


def test_a_takeover_ends_when_the_queue_is_twice_empty_with_nothing_come_between():
    window = Window(20, 4, unacked=5, is_behind=True)
    for ready, unacked in (0, 5), (0, 9), (3, 9), (0, 9):
        window.unacked = unacked
        window.note_ready(ready)
        assert window.is_behind
    window.note_ready(0)
    assert not window.is_behind


def test_a_window_is_used_up_at_the_largest_prefetch_that_amqp_has():
    window = Window(72_768, 32, unacked=65_535)
    need = Need(window=72_768, most=72_768, room=7233, used=65_535, exempt=0, backlog=False)
    assert window.state(need, reserved=0) is WindowState.STARVED
