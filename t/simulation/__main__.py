import sys

from . import world_of

broker, weather, seed = sys.argv[1:]
world = world_of(broker, weather, int(seed), trace=print)
scenario = world.scenario
print(*scenario.tasks, *scenario.calls, *scenario.faults, sep="\n")
print(f"{scenario.workers} workers with {scenario.slots} slots")
world.run()
