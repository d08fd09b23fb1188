"""The README and the docs show the figures of benchmarks/results.toml, each in one place."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

tables = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "benchmarks/tables.py")))
PAGES = {path.name: path.read_text(encoding="utf-8") for path in tables.PAGES}
SPEED = tables.RESULTS["speed"]


def test_the_pages_match_the_results():
    stale = [name for name, page in PAGES.items() if tables.updated(page) != page]
    assert not stale, "Run plugins/fast/benchmarks/tables.py."


def test_each_block_stands_on_one_page():
    placed = [name for page in PAGES.values() for name in tables.BLOCK.findall(page)]
    assert sorted(placed) == sorted(tables.blocks())


def test_no_page_repeats_a_jobs_speed_by_hand():
    jobs = SPEED["jobs"] | SPEED["fp8_jobs"]
    runs = [run for job in jobs.values() for cpu in ("fast_cpu", "slow_cpu") for run in job.get(cpu, {}).values()]
    speeds = {f" {run['tokens_per_second']:,} " for run in [*runs, *SPEED["main_table"].values()]}
    prose = {name: tables.BLOCK.sub("", page) for name, page in PAGES.items()}
    assert not [(name, speed) for name, text in prose.items() for speed in speeds if speed in text]


def test_every_job_is_published():
    assert SPEED["jobs"].keys() <= {*SPEED["main_table"], *SPEED["graphs"]["published"]}


@pytest.mark.parametrize("name", [name for name, run in SPEED["main_table"].items() if "baseline" in run])
def test_a_ratio_is_that_of_the_runs_beside_it(name):
    run, job = SPEED["main_table"][name], SPEED["jobs"][name]
    assert float(run["ratio"]) == pytest.approx(run["tokens_per_second"] / run["baseline"], abs=0.05)
    if "ratio" in job:
        fast, baseline = (job["fast_cpu"][side]["tokens_per_second"] for side in ("speedups", "baseline"))
        assert float(job["ratio"]) == pytest.approx(fast / baseline, abs=0.05)
