import sys

from .scenario import draw
from .world import World

broker, weather, seed = sys.argv[1:]
scenario = draw(broker, weather, int(seed))
print(*scenario.tasks, *scenario.calls, *scenario.faults, sep="\n")
print(f"{scenario.workers} workers with {scenario.slots} slots")
World(scenario, trace=print).run()
