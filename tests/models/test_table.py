"""Every cell of the table in docs/models.md, with transformers as the judge."""

import json
import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

TOYS = {
    "Llama": ["llama"],
    "Mistral": ["mistral"],
    "Qwen2": ["qwen2"],
    "Qwen3": ["qwen3"],
    "Qwen3-MoE": ["qwen3_moe"],
    "Qwen3.5": ["qwen35"],
    "Qwen3.5 with YaRN": ["qwen35_yarn"],
    "Qwen3.5 MoE": ["qwen35_moe"],
    "Nemotron-H": ["nemotron_h", "nemotron_h_latent"],
    "Gemma 3": ["gemma3", "gemma3_text"],
    "Gemma 4": ["gemma4_small", "gemma4", "gemma4_moe"],
    "GLM-4.5": ["glm45"],
    "DeepSeek-V3": ["deepseek_v3"],
    "gpt-oss": ["gpt_oss"],
}
OF_EVERY_FAMILY = {"host_batch", "fused_adam"}
CLOSE = {"abs": 2e-5}


def read_table():
    page = (Path(__file__).parents[2] / "docs/models.md").read_text()
    lines = re.search(r"^\| Family \| `model_type`.*?\n\n", page, re.MULTILINE | re.DOTALL)[0].strip().splitlines()
    heading, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return {row[0]: dict(zip(heading, row, strict=True)) for row in rows}


def names_in(cell):
    return set(re.findall(r"`(\w+)`", cell))


TABLE = read_table()
each_toy = pytest.mark.parametrize(
    ("row", "name"), [pytest.param(TABLE[family], name, id=name) for family, names in TOYS.items() for name in names]
)


def test_each_row_has_toys_of_its_model_types(bench):
    def model_type(name):
        return json.loads((bench.toy(name) / "config.json").read_text())["model_type"]

    tested = {family: set(map(model_type, names)) for family, names in TOYS.items()}
    assert {family: names_in(row["`model_type`"]) for family, row in TABLE.items()} == tested


@each_toy
def test_full_tuning(bench, row, name):
    assert row["Full tuning"] == "yes"
    toy = bench.toy(name)
    run = bench.train(toy)
    first, *_, last = run.validations
    assert bench.judge(toy, run.path / "model") == pytest.approx([first, last], **CLOSE)
    assert last < first - 0.1
    assert bench.shapes(run.path / "model") == bench.shapes(toy)
    assert run.stderr.count("Verified: ") == 2, "the start and the export"


@each_toy
def test_lora_merged_and_as_an_adapter(bench, row, name):
    assert row["LoRA, merged"] == row["LoRA adapter"] == "yes"
    toy = bench.toy(name)
    run = bench.train(toy, "--lora", 8)
    first, *_, last = run.validations
    losses = bench.judge(toy, run.path / "model", bench.export(run, "--adapter"))
    assert losses == pytest.approx([first, last, last], **CLOSE)
    assert abs(last - first) > 1e-3
    assert bench.shapes(run.path / "model") == bench.shapes(toy)
    assert run.stderr.count("Verified: ") == 2, "the start and the export"


@each_toy
def test_plan(bench, row, name):
    result = bench.megaplug("plan", bench.toy(name), "--on", "h100:2")
    if row["`plan`"] == "yes":
        assert result.status == 0 and "megaplug run" in result.stdout, result.stderr
    else:
        assert row["`plan`"] == "no" and "cannot be sized" in result.error()


@each_toy
def test_speedups(bench, row, name):
    checked = bench.megaplug("check", "hf_peft_config", f"hf_model={bench.toy(name)}", "--on", "h100", "--json").json()
    chosen = {each["name"] for slot, each in checked["components"].items() if slot.startswith("speedup.")}
    merged = set() if name == "gemma4_moe" else {"merged_rows"}
    # A toy always waits for the CPU.
    is_wholly_fused = "`fused_attention`" in row["Speedups on an H100"]
    graphs = {"cuda_graphs"} if is_wholly_fused else set()
    assert chosen == names_in(row["Speedups on an H100"]) | OF_EVERY_FAMILY | merged | graphs
