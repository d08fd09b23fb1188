"""The plots. Runs keep one colour throughout."""

import io
import math
import statistics
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from core_hooks.verbs.report.series import Run, short_names

_POINTS = 500
_MOST_METRICS = 16
"""Of the plugins' metrics. The page's table has the last value of all."""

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
_DASHES = ("--", ":", "-.", (0, (5, 1, 1, 1, 1, 1)))
_SOURCE_COLOURS = matplotlib.colormaps["Set3"]


def draw(runs: Sequence[Run], image_format: str) -> bytes:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        curves = [run.plugin_metrics for run in runs]
        metrics = list(dict.fromkeys(name for each in curves for name in each))[:_MOST_METRICS]
        rows = 2 + math.ceil(len(metrics) / 2)
        figure = Figure(figsize=(12, 4 * rows), layout="constrained")
        training, validation, speed, blend, *others = (
            figure.add_subplot(rows, 2, n + 1) for n in range(4 + len(metrics))
        )
        for axes, name in zip(others, metrics, strict=True):
            for number, each in enumerate(curves):
                axes.plot(*_thinned(each.get(name, {})), **_line(each.get(name, {}), number))
        lines = []
        for number, run in enumerate(runs):
            lines += training.plot(*_thinned(run.losses), **_line(run.losses, number))
            speed.plot(*_thinned(run.speeds), **_line(run.speeds, number))
            validation.plot(*_thinned(run.validation), **_line(run.validation, number))
        _sources(validation, runs)
        _blend(blend, runs)
        titles = ["Training loss", "Validation loss", "Tokens a second", *map(_clipped, metrics)]
        for axes, title in zip([training, validation, speed, *others], titles, strict=True):
            axes.set(title=title, xlabel="step", xlim=(0, 1.03 * max(run.rows[-1]["step"] for run in runs)))
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10], nbins=7))
            axes.grid(alpha=0.3)
        speed.set_ylim(0, 1.1 * speed.get_ylim()[1])
        speed.yaxis.set_major_formatter(EngFormatter(sep=""))
        if not any(run.validation for run in runs):
            _blank(validation, "No validation: set validation.eval_iters")
        names = [f"{_clipped(run.name)} ({run.manifest['hardware']})" for run in runs]
        figure.legend(lines, names, loc="outside upper center", ncols=min(3, len(runs)), fontsize=11)
        figure.savefig(image := io.BytesIO(), format=image_format, dpi=110)
    return image.getvalue()


def _line(curve: dict[int, float], number: int) -> dict[str, Any]:
    return {"color": f"C{number}", "marker": "o" if len(curve) <= 30 else None, "markersize": 3.5}


def _thinned(curve: dict[int, float]) -> tuple[list[float], list[float]]:
    """Means over equal stretches, so that a page stays small however long the run."""
    width = max(1, math.ceil(len(curve) / _POINTS))
    steps, values = (
        [statistics.fmean(column[start : start + width]) for start in range(0, len(column), width)]
        for column in (list(curve), list(curve.values()))
    )
    return steps, values


def _sources(axes: Any, runs: Sequence[Run]) -> None:
    """Each source's own loss, as far as lines can be told apart."""
    curves = [run.source_validation for run in runs]
    names = list(dict.fromkeys(name for each in curves if len(each) > 1 for name in each))
    if not 0 < len(names) <= len(_DASHES):
        return
    handles = axes.plot([], [], color="grey")
    for name, dash in zip(names, _DASHES, strict=False):
        handles += axes.plot([], [], color="grey", linestyle=dash, linewidth=1)
        for number, each in enumerate(curves):
            axes.plot(*_thinned(each.get(name, {})), color=f"C{number}", linestyle=dash, linewidth=1, alpha=0.7)
    axes.legend(handles, ["all sources", *map(_clipped, short_names(names))])


def _blend(axes: Any, runs: Sequence[Run]) -> None:
    axes.set_title("Blend: each source's share of the whole run")
    names = list(dict.fromkeys(name for run in runs for name in run.shares))
    if not names:
        _blank(axes, "This kind of data reports no shares")
        return
    bars = [(run, unit) for run in runs for unit in next(iter(run.shares.values()), ())]
    starts, handles = [0.0] * len(bars), []
    for number, name in enumerate(names):
        widths = [run.shares.get(name, {}).get(unit, 0) for run, unit in bars]
        colour = _SOURCE_COLOURS(number % _SOURCE_COLOURS.N)
        handles.append(axes.barh(range(len(bars)), widths, 0.7, left=starts, color=colour, edgecolor="white"))
        axes.bar_label(handles[-1], [f"{width:.0%}" if width >= 0.07 else "" for width in widths], label_type="center")
        starts = [start + width for start, width in zip(starts, widths, strict=True)]
    axes.set_yticks(
        range(len(bars)), [f"{_clipped(run.name, 18)}\n{unit}" if len(runs) > 1 else unit for run, unit in bars]
    )
    axes.set(xlim=(0, 1), ylim=(len(bars) - 0.5, -0.5))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    labels = [_clipped(name, 24) for name in short_names(names)][: _SOURCE_COLOURS.N]
    axes.legend(handles[: len(labels)], labels, loc="upper center", bbox_to_anchor=(0.5, -0.08), ncols=3)


def _blank(axes: Any, text: str) -> None:
    axes.set_axis_off()
    axes.text(0.5, 0.5, text, transform=axes.transAxes, ha="center", color="grey")


def _clipped(text: str, width: int = 36) -> str:
    return text if len(text) <= width else f"…{text[1 - width :]}"
