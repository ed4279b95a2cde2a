"""What its earlier runs mean for a request that has been delivered before.

It may still be running here, it may have completed, or it may have killed its worker. Only if it
is none of these does it wait for a batch as any other does.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from .crashes import Crashes, Suspect, narrow
from .engine import Engine
from .history import Note, waits_in
from .policy import Outcome, Status
from .registry import Delivery, Event
from .schedule import Run
from .task_queue import TaskQueue


def sort_out(
    engine: Engine, queue: TaskQueue, counts: Mapping[Delivery, int], notes: Mapping[str, Any]
) -> list[Delivery]:
    """See to the requests that need no run, and return those that have failed as killers.

    ``counts`` has the broker's own count of each one's earlier deliveries, and ``notes`` what the
    broker has of the ``history``.
    """
    history = engine.history
    queue.waits.learn(waits_in(notes))
    running = _lost_runs(engine, queue)
    killers = []
    for delivery, count in counts.items():
        note = history.look_up(delivery, notes)
        if found := running.pop(history.key(delivery), None):
            _rejoin(engine, delivery, *found)
        elif note and history.is_complete(note):
            end_unrun(engine, delivery, note.error)
        else:
            delivery.retries = note.retries if note else 0
            delivery.crashes = crashes = _crashes(engine, queue, delivery, count, note)
            most = queue.config.rules.max_crashes
            if most and crashes.alone >= most:
                killers.append(delivery)
    return killers


def end_unrun(engine: Engine, delivery: Delivery, error: str | None) -> None:
    queue = engine.queues[delivery.task]
    if error and queue.config.policy.has_dead_letters:
        engine.settlement.dead_letter(delivery, Outcome(Status.FAILED, error))
    else:
        engine.settlement.finish([delivery])


def guarded_groups(queue: TaskQueue, deliveries: Sequence[Delivery]) -> list[list[Delivery]]:
    """Divide requests for the user's ``flush_key``, which can kill the worker as a body can."""
    suspects = [Suspect(each, each.crashes) for each in deliveries if each.crashes]
    unsuspected = [each.item for each in suspects if not each.crashes.held]
    batches = narrow([each for each in suspects if each.crashes.held], queue.config.limits, True)
    return [group for group in (unsuspected, *(batch.items for batch in batches)) if group]


def _lost_runs(engine: Engine, queue: TaskQueue) -> dict[str, tuple[Run, int]]:
    """Find the requests that still run here, though the broker has taken them back."""
    return {
        engine.history.key(delivery): (run, position)
        for run in queue.schedule.running
        if run.verdict is None
        for position, delivery in enumerate(run.deliveries)
        if delivery.may_be_lost(engine.clock.now)
    }


def _rejoin(engine: Engine, delivery: Delivery, run: Run, position: int) -> None:
    """Let the run that is under way settle the new delivery."""
    old = run.deliveries[position]
    engine.settlement.forget([old])
    run.deliveries[position] = delivery
    delivery.key = old.key
    delivery.started = old.started
    delivery.retries = old.retries
    delivery.crashes = old.crashes or delivery.crashes
    for event in Event.TAKE, Event.DISPATCH, *[Event.START] * run.accepted:
        engine.registry.move([delivery], event)


def _crashes(
    engine: Engine, queue: TaskQueue, delivery: Delivery, count: int, note: Note | None
) -> Crashes:
    carried = delivery.crashes or Crashes()
    if note and not carried.on_trial:
        return Crashes(max(note.held, carried.held), max(note.alone, carried.alone))
    if carried.held or delivery.eta is not None or queue.name in engine.history.shared:
        return carried
    # The broker's count is all there is. It takes in hand-backs, so the first is free.
    config = queue.config
    return Crashes.estimated(count - 1, config.limits.size, config.rules.max_crashes)
