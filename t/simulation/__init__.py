"""Workers, a broker and their faults, played out from a seed on a clock that jumps.

``scenario`` draws what is to happen, ``worker`` drives the real ``Engine``, ``broker`` is what the
workers share, and ``world`` keeps the time and checks the guarantees. ``partitions`` extends each
of them for a task that has partitions. To follow one schedule::

    python -m t.simulation BROKER WEATHER SEED
"""

from . import partitions
from .scenario import draw
from .world import World


def world_of(broker: str, weather: str, seed: int, trace=None) -> World:
    if weather in partitions.WEATHERS:
        return partitions.PartitionedWorld(partitions.draw(broker, weather, seed), trace)
    return World(draw(broker, weather, seed), trace)
