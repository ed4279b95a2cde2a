"""Requests that have been delivered before, and what their earlier runs mean for them.

They are sorted out once a tick, so that one call to the broker serves them all. Whatever has come
behind them waits too, and so keeps its place.
"""

import logging
import time
from typing import Any

from celery.exceptions import WorkerLostError

from ..brokers import Broker
from ..core.crashes import HEADER, Crashes, Suspect, narrow
from ..core.registry import BrokerAction, Delivery, Event, State
from ..core.schedule import UNREAD
from ..request import Outcome, Status
from .history import Note, fingerprint
from .letters import Letters
from .pool import Job, Pool
from .receive import Receiver
from .task_queue import Arrival, Place, TaskQueue, reads_requests

logger = logging.getLogger(__name__)


class Redeliveries:
    def __init__(self, pool: Pool, receiver: Receiver, letters: Letters) -> None:
        self._pool = pool
        self._receiver = receiver
        self._letters = letters
        self._settler = pool.settler
        self._history = pool.settler.history

    def sort_out(self, broker: Broker, queue: TaskQueue) -> None:
        arrivals = {each.delivery: each for each in queue.arrivals}
        queue.arrivals.clear()
        worn = [d for d, each in arrivals.items() if broker.nears_delivery_limit(d, each.parts)]
        self._settler.replace_by_copies(worn, redelivered=True)
        if returned := [d for d in arrivals if d.crashes and d.state is State.READY]:
            notes = self._history.read(queue.name, returned)
            running = self._lost_runs(queue)
            for delivery in returned:
                if found := running.pop(fingerprint(delivery), None):
                    self._rejoin(delivery, *found)
                elif not self._apply(broker, queue, arrivals[delivery], notes.get(delivery)):
                    del arrivals[delivery]
        waiting = {d: each for d, each in arrivals.items() if d.state is State.READY}
        places = self._classify(queue, waiting)
        for delivery, arrival in waiting.items():
            if (place := places[delivery]) is None:
                continue
            if delivery.crashes and delivery.crashes.held and arrival.eta is None:
                suspect = Suspect(delivery, delivery.crashes, *place[:2])
                queue.schedule.add_suspect(suspect, delivery.received)
            else:
                self._receiver.buffer(queue, arrival, place)

    def _lost_runs(self, queue: TaskQueue) -> dict[str, tuple[Job, int]]:
        """Find the requests that still run here, though the broker has taken them back."""
        now = time.monotonic()
        return {
            fingerprint(delivery): (job, position)
            for job in self._pool.jobs
            if job.task.name == queue.name and not job.recording
            for position, delivery in enumerate(job.deliveries)
            if delivery.lost or (delivery.claimed and delivery.lease and delivery.lease_ends <= now)
        }

    def _rejoin(self, delivery: Delivery, job: Job, position: int) -> None:
        """Let the run that is under way settle the new delivery."""
        old = job.deliveries[position]
        self._settler.forget([old])
        job.deliveries[position] = delivery
        delivery.key = old.key
        delivery.started = old.started
        delivery.crashes = old.crashes or delivery.crashes
        events = [Event.TAKE, Event.DISPATCH] + [Event.START] * (job.pid is not None)
        for event in events:
            self._pool.registry.move([delivery], event)

    def _apply(self, broker: Broker, queue: TaskQueue, arrival: Arrival, note: Note | None) -> bool:
        """Act on what is known of a request, and say whether it is still to run."""
        delivery, options = arrival.delivery, queue.options
        if note and note.is_complete:
            self._end(queue, delivery, note.error)
            return False
        delivery.crashes = crashes = self._crashes(broker, queue, arrival, note)
        if not options.max_crashes or crashes.alone < options.max_crashes:
            return True
        error = WorkerLostError(f"The request has killed its worker {crashes.alone} times")
        if crashes.alone > options.max_crashes:  # even to record its failure, which decodes it
            logger.error("%s[%s] fails unread: %r", queue.name, delivery.id, error)
            self._end(queue, delivery, repr(error))
        else:
            queue.failed[delivery] = Outcome(Status.FAILED, error)
        return False

    def _end(self, queue: TaskQueue, delivery: Delivery, error: str | None) -> None:
        if error and queue.options.dead_letter_queue:
            self._letters.add(queue, {delivery: error})
        else:
            self._settler.finish([delivery], BrokerAction.ACK)

    def _crashes(
        self, broker: Broker, queue: TaskQueue, arrival: Arrival, note: Note | None
    ) -> Crashes:
        count = broker.redeliveries(arrival.parts)
        carried = Crashes.from_header(arrival.parts.headers.get(HEADER), count)
        if note and not carried.on_trial:
            return Crashes(max(note.held, carried.held), max(note.alone, carried.alone))
        if carried.held or arrival.eta or self._history.is_shared(queue.name):
            return carried
        # The broker's count is all there is. It takes in hand-backs, so the first is free.
        return Crashes.estimated(count - 1, queue.options.flush_every, queue.options.max_crashes)

    def _classify(
        self, queue: TaskQueue, arrivals: dict[Delivery, Arrival]
    ) -> dict[Delivery, Place | None]:
        """Call the user's functions. They run in the main process, which they too may kill."""
        most, classify = queue.options.max_crashes, self._receiver.classify
        guarded = [d for d in arrivals if d.crashes] if reads_requests(queue.options) else []
        places: dict[Delivery, Any] = {
            d: (UNREAD, 0)
            for d in guarded
            if d.crashes and d.crashes.is_last_chance(most) and arrivals[d].eta is None
        }
        suspects = [Suspect(d, d.crashes) for d in guarded if d.crashes and d not in places]
        groups = [[each.item for each in suspects if not each.crashes.held]]
        suspects = [each for each in suspects if each.crashes.held]
        groups += [flush.items for flush in narrow(suspects, queue.buffer.limits, keep_order=True)]
        for group in filter(None, groups):
            # One with an ETA has no run in which to use its last chance.
            self._history.write_ahead(
                group, len(group) == 1, None if arrivals[group[0]].eta else most
            )
            places.update((each, classify(queue, arrivals[each])) for each in group)
            self._history.remember(group)
        self._history.flush()
        return {
            d: places[d] if d in places else classify(queue, each) for d, each in arrivals.items()
        }
