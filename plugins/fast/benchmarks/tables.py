"""Write the figures of results.toml into README.md and docs/.

    python plugins/fast/benchmarks/tables.py

A page marks the place of a generated block with `<!-- results: NAME -->` and `<!-- end -->`.
"""

import re
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RESULTS = tomllib.loads(Path(__file__).with_name("results.toml").read_text())
BLOCK = re.compile(r"<!-- results: (\w+) -->\n.*?<!-- end -->", re.DOTALL)
DOES_NOT_FIT = "does not fit"
HEADLINE_JOBS = ("9b", "9b-fp8", "35b", "35b-roomy", "nano", "nano-fp8")
HEADLINE_GRAPHS = ("35b-sft", "nano-sft", "nano-pretrain")
HEADLINE_FAMILIES = ("Qwen3-8B LoRA", "Qwen3-30B-A3B LoRA, with full recompute", "Gemma 3 12B LoRA")

type Cell = str | int | float
type Section = Mapping[str, Any]


@dataclass(frozen=True)
class PublishedRuns:
    """An FP8 job's runs on the one kind of machine that the docs show. `baseline` is empty if it was not measured."""

    cpu: str
    speedups: Section
    baseline: Section

    @classmethod
    def of(cls, job: Section) -> "PublishedRuns":
        cpu = "fast" if "fast_cpu" in job else "slow"
        runs = job[f"{cpu}_cpu"]
        return cls(cpu, runs["speedups"], runs.get("baseline", {}))


def markdown_table(columns: Sequence[str], rows: Iterable[Sequence[Cell]]) -> str:
    def line(cells: Sequence[Cell]) -> str:
        return "| " + " | ".join(cell if isinstance(cell, str) else f"{cell:,}" for cell in cells) + " |"

    return "\n".join([line(columns), "|" + "---|" * len(columns), *map(line, rows)])


def with_method(table: str, benchmark: Section) -> str:
    return f"{table}\n\n{benchmark['hardware']}. {benchmark['method']}\n\n```sh\n{benchmark['command']}\n```"


def bf16_table(speed: Section) -> str:
    columns = ["Job", "Rows a step", "Tokens/s a GPU", "CUDA graphs", "Baseline", "Peak GiB", "Estimate"]
    rows = []
    for name, run in speed["main_table"].items():
        job = speed["jobs"][name]
        speeds = [run["tokens_per_second"], "yes" if run["has_graphs"] else "no", run.get("baseline", DOES_NOT_FIT)]
        ratios = [run.get("ratio", ""), job.get("ratio", "")]
        rows.append([job["title"], job["batch"], *speeds, run["peak_gib"], run["estimate_gib"], *ratios])
    return markdown_table([*columns, "Times the baseline", "The same on a fast CPU"], rows)


def fp8_table(speed: Section) -> str:
    columns = ["Job", "In `speed.py`", "Tokens/s", "Times our BF16", "Peak GiB", "Estimate", "CPU"]
    keys = ("tokens_per_second", "ratio", "peak_gib", "estimate_gib")
    rows = []
    for name, job in speed["fp8_jobs"].items():
        runs = PublishedRuns.of(job)
        figures = {**job, **runs.speedups}
        rows.append([job["title"], f"`{name}`", *(figures[key] for key in keys), runs.cpu])
        if runs.baseline:
            title = "The same without speedups, on Transformer Engine's FP8"
            rows.append([title, "", *(runs.baseline[key] for key in keys), runs.cpu])
    return markdown_table(columns, rows)


def graphs_table(speed: Section) -> str:
    columns = ["Job", "Tokens/s a GPU, eager", "With graphs", "And a busy core", "And 1.5 times the load"]
    rows = []
    for name in speed["graphs"]["published"]:
        job = (speed["jobs"] | speed["fp8_jobs"])[name]
        eager, graphs = job["slow_cpu"]["speedups"], job["slow_cpu"]["graphs"]
        disturbed = [graphs.get(key, "") for key in ("busy_core", "heavy_rank")]
        speeds = [eager["tokens_per_second"], graphs["tokens_per_second"], *disturbed]
        rows.append([job["title"], *speeds, eager["peak_gib"], graphs["peak_gib"]])
    return markdown_table([*columns, "Peak GiB, eager", "With graphs"], rows)


def cell(table: str, row: Cell, column: str) -> Cell:
    section = RESULTS["tables"][table]
    (cells,) = (cells for cells in section["rows"] if cells[0] == row)
    return cells[section["columns"].index(column)]


def headline_table(speed: Section) -> str:
    rows = []
    for name in HEADLINE_JOBS:
        if run := speed["main_table"].get(name):
            job = speed["jobs"][name]
            ratio = " to ".join(each["ratio"] for each in (job, run) if "ratio" in each) or f"baseline {DOES_NOT_FIT}"
        else:
            job = speed["fp8_jobs"][name]
            run = PublishedRuns.of(job).speedups
            # An FP8 job's ratio is to BF16, so it does not belong in this column.
            ratio = ""
        rows.append([job["title"], run["tokens_per_second"], ratio, run["peak_gib"]])
    for title in HEADLINE_FAMILIES:
        rows.append(
            [title, *(cell("families", title, name) for name in ("Tokens/s", "Times the baseline", "Peak GiB"))]
        )
    return markdown_table(["Job", "Tokens/s a GPU", "Times the baseline", "Peak GiB"], rows)


def headline_comparisons() -> str:
    unsloth_8b = cell("unsloth", "Qwen3-8B", "Our speed / its speed")
    unsloth_30b = cell("unsloth", "Qwen3-30B-A3B", "Our speed / its speed")
    unsloth_9b = cell("unsloth", "Qwen3.5-9B, with Unsloth's FlashQLA backend", "Our speed / its speed")
    runs = [RESULTS["speed"]["jobs"][name]["slow_cpu"] for name in HEADLINE_GRAPHS]
    gains = sorted(run["graphs"]["tokens_per_second"] / run["speedups"]["tokens_per_second"] for run in runs)
    dpo = cell("dpo", "Bridge's DPO, 24 rows a micro-batch", "Our DPO's speed / this speed")
    grpo = float(cell("grpo", "Qwen3-1.7B in trl", "Step")) / float(cell("grpo", "Qwen3-1.7B", "Step"))
    longest_row = cell("long_rows", "Qwen3.5-9B", "Tokens in the sample")
    small_pack = cell("packing", 7473, "Ratio")
    large_pack = cell("packing", 74730, "Ratio")
    blend = cell("large_blends", "100, random weights", "Time")
    return (
        f"- LoRA is {unsloth_8b} times as fast as [Unsloth's](docs/performance.md#other-comparisons) for Qwen3-8B, "
        f"{unsloth_9b} times for Qwen3.5-9B, and {unsloth_30b} times for Qwen3-30B-A3B.\n"
        f"- On a slow CPU, [CUDA graphs](docs/graphs.md) make one rank of the multi-GPU SFT and pretraining recipes "
        f"{gains[0]:.1f} to {gains[-1]:.1f} times as fast as it is without them.\n"
        f"- LoRA fits [Qwen3.5-122B-A10B on one H100](docs/memory.md), and Qwen3-30B-A3B in 22 GiB, on 4-bit weights. "
        f"The 9B takes a sample of {longest_row:,} tokens.\n"
        f"- A step of [GRPO](docs/rl.md#speed) on Qwen3-1.7B is {grpo:.2f} times as fast as trl's.\n"
        f"- [DPO](docs/preference.md#speed) is {dpo} times as fast as Bridge's.\n"
        f"- [Packing data](docs/data.md#speed) is {small_pack} to {large_pack} times as fast as Bridge's. "
        f"A blend of a billion samples from 100 sources opens in {blend}."
    )


def blocks() -> dict[str, str]:
    """Return the Markdown of every block, by name."""
    speed = RESULTS["speed"]
    generated = {
        "headlines": headline_table(speed) + "\n\n" + headline_comparisons(),
        "bf16": with_method(bf16_table(speed), speed),
        "fp8": fp8_table(speed),
        "graphs": with_method(graphs_table(speed), speed["graphs"]),
    }
    for name, table in RESULTS["tables"].items():
        generated[name] = with_method(markdown_table(table["columns"], table["rows"]), table)
    return generated


def updated(page: str) -> str:
    """Return the text of a page with each of its blocks written anew."""
    generated = blocks()
    return BLOCK.sub(lambda found: f"<!-- results: {found[1]} -->\n{generated[found[1]]}\n<!-- end -->", page)


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(updated(path.read_text(encoding="utf-8")), encoding="utf-8")
