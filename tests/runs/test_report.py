"""`megaplug report`."""

import json
import re
import shutil
import statistics
from html.parser import HTMLParser

import pytest

from core_hooks import MegaplugError
from core_hooks.runs.metrics import MetricsFile, read_metrics
from core_hooks.verbs import report

NAME = "_<script>$\\x$ & é"


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.links, self.texts = set(), [], []
        self.feed(file.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, text):
        self.texts.append(text)


@pytest.fixture
def copy(unbroken, tmp_path):
    return shutil.copytree(unbroken.out, tmp_path / NAME, ignore=shutil.ignore_patterns("checkpoints"))


def test_the_page_holds_everything_and_names_stay_text(unbroken, copy, tmp_path):
    with (copy / "metrics.jsonl").open("a") as file:
        file.write('{"step": 10, "loss": null, "tokens": 5, "seconds": 1.0}\n{"step": 11, "lo')
    first, second = report([unbroken.out, copy], out=tmp_path / "r.html")["runs"]
    rows = read_metrics(unbroken.out / "metrics.jsonl")
    assert (first["last_loss"], first["best_validation_loss"]) == (rows[-1]["loss"], rows[-1]["validation"]["loss"])
    assert first["tokens_per_second"] == statistics.median(row["tokens"] / row["seconds"] for row in rows[1:])
    assert [share["rows"] for share in first["shares"].values()] == [13 / 18, 5 / 18]
    assert (second["name"], second["steps"], second["tokens"]) == (NAME, 10, first["tokens"] + 5)
    page = Page(tmp_path / "r.html")
    assert "svg" in page.tags and not page.tags & {"script", "link", "img", "iframe"}
    assert all(link.startswith("#") for link in page.links)
    assert {"Training loss", "Validation loss", "Tokens a second", "words.jsonl", "72%", NAME} < set(page.texts)
    assert f"{NAME} (cpu:1)" in page.texts


def test_the_curves_are_the_metrics(unbroken, monkeypatch):
    from matplotlib.figure import Figure

    from core_hooks.verbs.report.figure import draw
    from core_hooks.verbs.report.series import Run

    drawn = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *rest, **options: drawn.extend(figure.axes))
    draw([Run.read(unbroken.out, "run")], "png")
    rows = read_metrics(unbroken.out / "metrics.jsonl")
    assert [axes.lines[0].get_xydata().tolist() for axes in drawn[:3]] == [
        [[row["step"], row["loss"]] for row in rows[1:]],
        [[row["step"], row["validation"]["loss"]] for row in rows if "validation" in row],
        [[row["step"], row["tokens"] / row["seconds"]] for row in rows[1:]],
    ]


def test_a_long_run_without_validation_or_a_blend_stays_small(megaplug, copy):
    manifest = json.loads((copy / "manifest.json").read_text())
    manifest["data"]["shares"] = None
    (copy / "manifest.json").write_text(json.dumps(manifest))
    rows = ({"step": step, "loss": 1 + step % 7, "tokens": 9, "seconds": 1 + step % 3} for step in range(1, 20_001))
    (copy / "metrics.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    assert report([copy])["out"] == str(copy / "report.html")
    assert (copy / "report.html").stat().st_size < 100_000 and "No validation" in (copy / "report.html").read_text()
    assert "20,000 of 9" in megaplug("report", copy, "--out", copy / "r.PNG").stdout
    assert (copy / "r.PNG").read_bytes().startswith(b"\x89PNG")


def test_mistakes(copy, tmp_path):
    with pytest.raises(MegaplugError, match="holds no run"):
        report([tmp_path])
    with pytest.raises(MegaplugError, match=re.escape("must end in .html or .png")):
        report([copy], out=copy / "metrics.jsonl")
    for rest in ('oops\n{"step": 3}\n', '{"step": 2,}\n', '{"step": 2, "loss": "n/a"}\n'):
        (copy / "metrics.jsonl").write_text('{"step": 1}\n' + rest)
        with pytest.raises(MegaplugError, match="line 2"):
            report([copy])


def test_metrics_cut_off_at_any_byte_resume_with_one_line_a_step(tmp_path):
    file, lines = tmp_path / "metrics.jsonl", [b'{"step": %d, "loss": 1.5}\n' % step for step in (1, 2, 3)]
    for length in range(len(lines[0]), len(whole := b"".join(lines)) + 1):
        file.write_bytes(whole[:length] + b"\0" * (length % 2))  # a power cut can leave zeros
        metrics = MetricsFile(file, 1)
        metrics.record(2, loss=1.5)
        metrics.record(3, loss=1.5)
        assert file.read_bytes() == whole
