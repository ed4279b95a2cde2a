"""The chart for the docs: worker CPU a message, for each case of one table."""

import statistics

from matplotlib.figure import Figure

from .lab import BASELINE, ORDINARY, OURS
from .report import number, ratio, values

BARS = {
    OURS: ("this package", "#0072b2"),
    BASELINE: ("celery-batches 0.11", "#e69f00"),
    ORDINARY: ("ordinary task", "#aaaaaa"),
}
THICKNESS = 0.27


def draw(table, results, path):
    cases = [case for case in table.cases if results.get(case.name)]
    figure = Figure(figsize=(8, 1.2 + 0.7 * len(cases)), layout="constrained")
    axes = figure.subplots()
    legend = {}
    for row, case in enumerate(cases):
        trials = results[case.name]
        for place, (contender, rounds) in enumerate(trials.items()):
            name, colour = BARS[contender]
            samples = values(rounds, "cpu")
            middle = statistics.median(samples)
            legend[name] = axes.barh(
                row + (place - (len(trials) - 1) / 2) * THICKNESS,
                middle,
                THICKNESS,
                color=colour,
                xerr=[[middle - min(samples)], [max(samples) - middle]],
                error_kw={"linewidth": 0.8},
            )
            label = number(middle)
            if contender == OURS and BASELINE in trials:
                label += f" (gain {ratio(trials[BASELINE], rounds, 'cpu')})"
            axes.bar_label(legend[name], [label], padding=3, fontsize=8)
    axes.set_yticks(range(len(cases)), [case.title for case in cases])
    axes.invert_yaxis()
    axes.margins(x=0.2, y=0.02)
    axes.set_xlabel("Worker CPU, µs a message: median and range (less is better)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=150)
