"""Which panels a report has, and what each shows."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import matplotlib
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, PercentFormatter

from core_hooks.verbs.report.plots import clipped, from_zero, plot, thinned
from core_hooks.verbs.report.series import Run, short_names

_MOST_METRICS = 16
"""Of the plugins' metrics. The page's table has the last value of all."""

_BEFORE: Any = {"marker": "D", "markersize": 7, "markerfacecolor": "white", "linestyle": ""}
_TRAINING: Any = {"linewidth": 1, "alpha": 0.45, "marker": None}
_DASHES = ("--", ":", "-.", (0, (5, 1, 1, 1, 1, 1)))
_SOURCE_COLOURS = matplotlib.colormaps["Set3"]


def panels(runs: Sequence[Run]) -> Iterator[Callable[[Any, Sequence[Run]], None]]:
    yield lambda axes, runs: plot(axes, runs, "Training loss", lambda run: run.curve("loss"))
    yield from (_validation, _speed)
    for name, panel in (("lr", _learning_rate), ("grad_norm", _gradient_norm), ("peak_memory_gib", _memory)):
        if any(run.curve(name) for run in runs):
            yield panel
    for name in list(dict.fromkeys(name for run in runs for name in run.plugin_metric_names))[:_MOST_METRICS]:
        yield partial(_metric, name)
    if any(len(run.shares) > 1 for run in runs):
        yield _blend


def _validation(axes: Any, runs: Sequence[Run]) -> None:
    plot(axes, runs, "Validation loss", lambda run: run.validation)
    if not any(run.validation for run in runs):
        axes.set_axis_off()
        text = "No validation: set validation.eval_iters"
        axes.text(0.5, 0.5, text, transform=axes.transAxes, ha="center", color="grey")
    legend = {}
    for number, run in enumerate(runs):
        if 0 in run.validation:
            axes.plot(0, run.validation[0], color=f"C{number}", **_BEFORE)
            legend["before step 1"] = Line2D([], [], color="grey", **_BEFORE)
    if legend := legend | _sources(axes, runs):
        axes.legend(legend.values(), legend)


def _speed(axes: Any, runs: Sequence[Run]) -> None:
    plot(axes, runs, "Tokens a second", lambda run: run.speeds)
    from_zero(axes)
    axes.yaxis.set_major_formatter(EngFormatter(sep=""))


def _learning_rate(axes: Any, runs: Sequence[Run]) -> None:
    plot(axes, runs, "Learning rate", lambda run: run.curve("lr"))
    from_zero(axes)
    axes.yaxis.set_major_formatter("{x:.3g}")


def _gradient_norm(axes: Any, runs: Sequence[Run]) -> None:
    """A spike must show, and must not flatten the rest."""
    plot(axes, runs, "Gradient norm", lambda run: run.curve("grad_norm"), max)
    norms = [norm for run in runs for norm in run.curve("grad_norm").values()]
    if max(norms) > 20 * statistics.median(norms) > 0:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("")
    else:
        from_zero(axes)


def _memory(axes: Any, runs: Sequence[Run]) -> None:
    plot(axes, runs, "Peak memory of a rank, GiB", lambda run: run.curve("peak_memory_gib"), max)
    from_zero(axes)


def _metric(name: str, axes: Any, runs: Sequence[Run]) -> None:
    """An objective's or a callback's."""
    if not any(run.validated(name) for run in runs):
        plot(axes, runs, clipped(name), lambda run: run.curve(name))
        return
    plot(axes, runs, clipped(name), lambda run: run.curve(name), **_TRAINING)
    plot(axes, runs, clipped(name), lambda run: run.validated(name), linewidth=2)
    handles = [Line2D([], [], color="grey", **_TRAINING), Line2D([], [], color="grey", linewidth=2)]
    axes.legend(handles, ["training", "validation"])


def _sources(axes: Any, runs: Sequence[Run]) -> dict[str, Any]:
    """Each source's own loss, as far as lines can be told apart. Returns their legend."""
    curves = [run.source_validation for run in runs]
    names = list(dict.fromkeys(name for each in curves if len(each) > 1 for name in each))
    if not 0 < len(names) <= len(_DASHES):
        return {}
    handles = [Line2D([], [], color="grey")]
    for name, dash in zip(names, _DASHES, strict=False):
        handles.append(Line2D([], [], color="grey", linestyle=dash, linewidth=1))
        for number, each in enumerate(curves):
            axes.plot(*thinned(each.get(name, {})), color=f"C{number}", linestyle=dash, linewidth=1, alpha=0.7)
    return dict(zip(["all sources", *map(clipped, short_names(names))], handles, strict=True))


def _blend(axes: Any, runs: Sequence[Run]) -> None:
    axes.set_title("Blend: shares of the whole run")
    blends = [run for run in runs if len(run.shares) > 1]
    names = list(dict.fromkeys(name for run in blends for name in run.shares))
    bars = [(run, unit) for run in blends for unit in next(iter(run.shares.values()))]
    starts, handles = [0.0] * len(bars), []
    for number, name in enumerate(names):
        widths = [run.shares.get(name, {}).get(unit, 0) for run, unit in bars]
        colour = _SOURCE_COLOURS(number % _SOURCE_COLOURS.N)
        handles.append(axes.barh(range(len(bars)), widths, 0.7, left=starts, color=colour, edgecolor="white"))
        axes.bar_label(handles[-1], [f"{width:.0%}" if width >= 0.1 else "" for width in widths], label_type="center")
        starts = [start + width for start, width in zip(starts, widths, strict=True)]
    axes.set_yticks(
        range(len(bars)), [f"{clipped(run.name, 18)}\n{unit}" if len(runs) > 1 else unit for run, unit in bars]
    )
    axes.set(xlim=(0, 1), ylim=(len(bars) - 0.5, -0.5))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    labels = [clipped(name, 24) for name in short_names(names)][: _SOURCE_COLOURS.N]
    axes.legend(handles[: len(labels)], labels, loc="upper center", bbox_to_anchor=(0.5, -0.1), ncols=2)
