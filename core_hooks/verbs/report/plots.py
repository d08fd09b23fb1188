"""Draw a value of each run against the step. A run keeps one colour throughout."""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

from matplotlib.ticker import MaxNLocator

from core_hooks.verbs.report.series import Run

type Curve = dict[int, float]
type Reduce = Callable[[list[float]], float]

_POINTS = 500


def plot(
    axes: Any,
    runs: Sequence[Run],
    title: str,
    curve: Callable[[Run], Curve],
    of: Reduce = statistics.fmean,
    **style: Any,
) -> None:
    for number, values in enumerate(map(curve, runs)):
        usual = {"color": f"C{number}", "marker": "o" if len(values) <= 30 else None, "markersize": 3.5}
        axes.plot(*thinned(values, of), **usual | style)
    last = max(run.rows[-1]["step"] for run in runs)
    axes.set(title=title, xlabel="step", xlim=(-0.03 * last, 1.03 * last))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10], nbins=6))
    axes.grid(visible=True, alpha=0.3)


def thinned(curve: Curve, of: Reduce = statistics.fmean) -> tuple[list[float], list[float]]:
    """One point for each equal stretch, so that a page stays small however long the run. Step 0 stays its own."""
    steps = [step for step in curve if step]
    width = max(1, math.ceil(len(steps) / _POINTS))
    stretches = [[0]] * (0 in curve) + [steps[start : start + width] for start in range(0, len(steps), width)]
    return list(map(statistics.fmean, stretches)), [of([curve[step] for step in each]) for each in stretches]


def from_zero(axes: Any) -> None:
    axes.set_ylim(0, 1.1 * axes.get_ylim()[1])


def clipped(text: str, width: int = 36) -> str:
    return text if len(text) <= width else f"…{text[1 - width :]}"
