"""The course of a shutdown: what becomes of each running job, and when the worker may exit."""

import math
from enum import Enum, IntEnum

#: Seconds for which a broker that refuses is tried, once nothing else is left to wait for.
LAST_TRIES = 3


class Phase(IntEnum):
    WORKING = 0  # jobs run that may still end in time
    POLLING = 1  # calls are under way, or a long poll that would take what was handed back
    SETTLING = 2  # the broker has yet to hear of some deliveries
    DONE = 3


class JobAction(Enum):
    WAIT = "wait"
    HAND_BACK = "hand back"  # end it, and return all of its work
    END = "end"  # end it, and return only what has not been acked


class Drain:
    def __init__(self, now: float) -> None:
        self._began = now
        self._cold_at = self._give_up_at = math.inf

    @property
    def is_cold(self) -> bool:
        return self._cold_at < math.inf

    def turn_cold(self, now: float, soft_timeout: float) -> None:
        self._cold_at = min(self._cold_at, now + soft_timeout)

    def action(self, now: float, grace: float | None) -> JobAction:
        """Decide for a running job. Only one that may be interrupted has a grace."""
        if grace is None:
            return JobAction.WAIT if now < self._cold_at else JobAction.END
        due = now >= min(self._began + grace, self._cold_at)
        return JobAction.HAND_BACK if due else JobAction.WAIT

    def phase(self, now: float, working: bool, polling: bool, owing: bool) -> Phase:
        if working and now < self._cold_at:
            return Phase.WORKING
        if polling:
            return Phase.POLLING
        self._give_up_at = min(self._give_up_at, now + LAST_TRIES)
        return Phase.SETTLING if owing and now < self._give_up_at else Phase.DONE
