"""The picture: its panels in a grid, under the runs' names."""

import io
import math
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from core_hooks.verbs.report.panels import panels
from core_hooks.verbs.report.plots import clipped
from core_hooks.verbs.report.series import Run

_STYLE: Any = {
    "text.parse_math": False,  # a name with dollar signs stays text
    "svg.fonttype": "none",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "legend.frameon": False,
    "legend.fontsize": 9,
}


def draw(runs: Sequence[Run], image_format: str) -> bytes:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        chosen = list(panels(runs))
        columns = 2 if len(chosen) <= 4 else 3
        rows = math.ceil(len(chosen) / columns)
        figure = Figure(figsize=(13, 0.4 + 3.4 * rows), layout="constrained")
        for number, panel in enumerate(chosen, 1):
            end = rows * columns if number == len(chosen) else number  # the last takes the rest of its row
            panel(figure.add_subplot(rows, columns, (number, end)), runs)
        lines = [Line2D([], [], color=f"C{number}") for number in range(len(runs))]
        names = [f"{clipped(run.name)} ({run.manifest['hardware']})" for run in runs]
        figure.legend(lines, names, loc="outside upper center", ncols=min(3, len(runs)), fontsize=11)
        figure.savefig(image := io.BytesIO(), format=image_format, dpi=110)
    return image.getvalue()
