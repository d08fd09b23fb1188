"""`megaplug report`: one file that needs no other, and no network."""

from collections.abc import Iterable, Sequence
from html import escape
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from core_hooks.api.errors import MegaplugError
from core_hooks.runs.checkpoints import write_whole
from core_hooks.runs.folder import names_by_slot
from core_hooks.upstream.tree import flatten
from core_hooks.verbs.report.series import Run, short_names

_PAGE = """\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<title>{title}</title>
<style>
body {{ font: 15px/1.4 system-ui, sans-serif; color: #222; background: #fff }}
body {{ max-width: 72em; margin: 2em auto; padding: 0 1em }}
svg {{ width: 100%; height: auto; margin: 1em 0 }}
table {{ border-collapse: collapse; margin-bottom: 1.5em }}
th, td {{ text-align: left; vertical-align: top; padding: .3em 1.2em .3em 0; border-bottom: 1px solid #ddd }}
td + td {{ overflow-wrap: anywhere }}
</style>
<h1>{title}</h1>
{body}
</html>
"""


def report(runs: Sequence[str | Path], *, out: str | Path | None = None) -> dict[str, Any]:
    """Draw the run folders side by side into `out`, an .html or .png file, and return their summaries."""
    paths = list(dict.fromkeys(Path(run).expanduser().resolve() for run in runs))
    if not paths:
        raise MegaplugError("Name at least one run folder.")
    file = Path(out).expanduser() if out else (paths[0] if len(paths) == 1 else Path()) / "report.html"
    if file.suffix.lower() not in (".html", ".png"):
        raise MegaplugError(f"--out {file} must end in .html or .png.")
    read = [Run.read(path, name) for path, name in zip(paths, short_names(list(map(str, paths))), strict=True)]
    if not find_spec("matplotlib"):
        raise MegaplugError("Drawing needs matplotlib, which is not installed. Run `python -m pip install matplotlib`.")
    from core_hooks.verbs.report.figure import draw

    content = draw(read, "png") if file.suffix.lower() == ".png" else _page(read, draw(read, "svg").decode()).encode()
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        write_whole(file, content)
    except OSError as error:
        raise MegaplugError(f"Cannot write {file}: {error.strerror}. Choose another --out.") from None
    return {"out": str(file), "runs": [run.summary() for run in read]}


def summary_rows(summaries: Iterable[dict[str, Any]]) -> list[list[str]]:
    def shown(value: float | None, form: str = ".4f") -> str:
        return "-" if value is None else format(value, form)

    validation = ["validation before", "best validation"]
    return [["run", "hardware", "steps", "tokens", "loss", *validation, "median tokens/s", "peak GiB"]] + [
        [
            each["name"],
            each["hardware"],
            f"{each['steps']:,} of {shown(each['planned_steps'], ',')}",
            f"{each['tokens']:,}",
            f"{shown(each['first_loss'])} to {shown(each['last_loss'])}",
            shown(each["initial_validation_loss"]),
            shown(each["best_validation_loss"])
            + (f" at step {step}" if (step := each["best_validation_step"]) else ""),
            shown(each["tokens_per_second"], ",.0f"),
            shown(each["peak_memory_gib"], ".1f"),
        ]
        for each in summaries
    ]


def _page(runs: Sequence[Run], svg: str) -> str:
    settings = [_settings(run.manifest) for run in runs]
    for each, run in zip(settings, runs, strict=True):
        each |= {f"last {name}": f"{value:.6g}" for name, value in run.summary()["metrics"].items()}
    keys = dict.fromkeys(key for each in settings for key in each)
    rows = [["", *(run.name for run in runs)], *([key, *(each.get(key, "") for each in settings)] for key in keys)]
    body = [_table(summary_rows(run.summary() for run in runs)), svg[svg.index("<svg") :], "<h2>Settings</h2>"]
    return _PAGE.format(title=escape(", ".join(run.name for run in runs)), body="\n".join([*body, _table(rows)]))


def _settings(manifest: dict[str, Any]) -> dict[str, str]:
    settings = {"recipe": manifest["recipe"]} | names_by_slot(manifest["components"])
    settings |= {key: str(value) for key, value in flatten(manifest.get("settings", {})).items() if value != {}}
    settings["kernels"] = ", ".join(name for names in manifest["kernels"].values() for name in names)
    settings["overrides"] = " ".join(manifest["overrides"])
    settings["resumed at steps"] = ", ".join(str(each["step"]) for each in manifest.get("resumes", ()))
    return {key: value for key, value in settings.items() if value}


def _table(rows: Sequence[Sequence[str]]) -> str:
    tags = ["th", *["td"] * (len(rows) - 1)]
    lines = ("".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) for tag, row in zip(tags, rows, strict=True))
    return "<table>\n" + "".join(f"<tr>{line}</tr>\n" for line in lines) + "</table>"
