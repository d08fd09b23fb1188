"""On a card that was not tested, the first run compares each fused branch with Megatron's, unseen by the training."""

import json

import pytest
from fast_layouts import FULL_RECOMPUTE, HERE, SP, Layout, errors, probed_steps, require_fused, write_inputs

pytestmark = pytest.mark.slow
UNTESTED = ("--plugin", HERE / "fast_untested.py")
INTERPRETED = ("--plugin", HERE / "fast_interpreter.py", *UNTESTED)
ROW = 64


class WithVariables:
    """Runs get a cache of their own, and note their comparisons beside it."""

    def __init__(self, megaplug, folder, broken=""):
        self.megaplug, self.folder = megaplug, folder
        self.variables = {"XDG_CACHE_HOME": f"{folder}/cache", "COMPARISONS": f"{folder}/compared", "BROKEN": broken}

    def train(self, *words, env, **options):
        self.run = self.megaplug.train(*words, env=env | self.variables, **options)
        return self.run

    @property
    def compared(self):
        return sorted((self.folder / "compared").read_text().split())

    @property
    def records(self):
        files = (self.folder / "cache/megaplug/kernels/checks").iterdir()
        return {file.name.partition("-")[0]: json.loads(file.read_text()) for file in files}


def differing(found, wanted, bound=2e-5):
    return {name: each for name, each in errors(found, wanted).items() if not each[0] <= bound * each[1]}


def test_faulty_kinds_are_turned_off_on_every_rank_and_remembered(interpreting_megaplug, tmp_path):
    write_inputs(tmp_path, ROW)
    megaplug = WithVariables(interpreting_megaplug, tmp_path, "grouped scan")
    step = (1, megaplug, tmp_path, ROW, "lora", Layout("nano", 2, 1, f"-tp 2 -ep 2 {SP} ddp.overlap_grad_reduce=true"))
    (stock,), _ = probed_steps(*step, "probe")
    for _ in range(2):
        (found,), manifest = probed_steps(*step, "auto", *INTERPRETED)
        assert not differing(found, stock)
        assert megaplug.compared == ["Attention"] * 2 + ["Moe"] * 2, "once a rank, in the first run alone"
        experts, scan = (line for line in megaplug.run.stderr.splitlines() if "RTX 5090" in line)
        assert experts.startswith("Running without fused_experts: on RTX 5090, the output differs from Megatron's by")
        assert scan.startswith("Running without fused_mamba: on RTX 5090, it raised RuntimeError out of resource")
        assert manifest["notices"][-2:] == [experts, scan]
        kernels = {slot.removeprefix("speedup."): " ".join(names) for slot, names in manifest["kernels"].items()}
        assert all(kernels[name].startswith("Megatron's own branch: on") for name in ("fused_experts", "fused_mamba"))
        assert kernels["fused_attention"].startswith("Triton") and not kernels["fused_scan"]


def test_sound_branches_stay_on_and_the_step_is_the_same(interpreting_megaplug, tmp_path):
    """The step's records include the routers' tallies and losses, and dropout shows the random state."""
    write_inputs(tmp_path, ROW)
    megaplug = WithVariables(interpreting_megaplug, tmp_path, "ties")
    layout = Layout("toy_glm45", 1, 1, f"peft.dropout=0.25 {FULL_RECOMPUTE}")
    step = (1, megaplug, tmp_path, ROW, "lora", layout, "auto")
    (unchecked,), _ = probed_steps(*step, *INTERPRETED[:2])
    (checked,), manifest = probed_steps(*step, *INTERPRETED)
    assert not differing(checked, unchecked, 0)
    require_fused(layout, manifest)
    assert megaplug.compared == ["Attention", "Mlp", "Moe"] and "RTX 5090" not in megaplug.run.stderr
    for name, record in megaplug.records.items():
        sizes = {what: size for what, (size, _) in record["differences_and_limits"].items()}
        assert bool(sizes.pop("the routing")) == (name == "fused_experts") and max(sizes.values()) < 2e-5


def test_a_rank_that_raises_alone_ends_the_run_and_the_next_goes_on(interpreting_megaplug, tmp_path):
    """The other rank waits in the branch's all-reduce."""
    write_inputs(tmp_path, ROW)
    megaplug = WithVariables(interpreting_megaplug, tmp_path, "norm_on_rank_1")
    step = (1, megaplug, tmp_path, ROW, "full", Layout("toy_llama", 2, 1, "-tp 2"), "[probe,fused_mlp]", *INTERPRETED)
    with pytest.raises(AssertionError, match=r"error: fused_mlp failed on some ranks only: .* Run again"):
        probed_steps(*step)
    probed_steps(*step)
    assert "Running without fused_mlp" in megaplug.run.stderr


def test_weights_in_fp8_are_compared_too_and_leave_no_fallback(interpreting_megaplug, tmp_path):
    """The first pass here is the comparison with transformers, without gradients. LoRA's B is still zero."""
    base = tmp_path / "base"
    interpreting_megaplug.call(HERE / "fast_folders.py", "save", size="qwen35_tiny_moe", folder=base, rounded=False)
    (tmp_path / "data.jsonl").write_text(json.dumps({"prompt": "1+1?", "response": "2"}))
    megaplug = WithVariables(interpreting_megaplug, tmp_path, "grouped")
    words = f"""hf_peft_config hf_model={base} dataset.raw_train_data_path={tmp_path}/data.jsonl base_weights=fp8
        model.seq_length=64 train.global_batch_size=1 dataset.num_workers=0 --plugin {HERE}/fast_probe.py
        speedups=[cpu_stand_ins,fused_gdn,fused_attention,fused_experts] --out {tmp_path}/run""".split()
    error = interpreting_megaplug("run", *words, *INTERPRETED, env=megaplug.variables).error()
    assert "fused_experts cannot run: on RTX 5090, the output differs" in error and "set base_weights=none" in error
    assert megaplug.records["fused_gdn"]["failure"] == ""


@pytest.mark.gpu
@pytest.mark.parametrize(("model", "recipe"), [("toy_qwen3_moe", "lora"), ("toy_qwen3", "full")])
def test_no_false_alarm_in_bf16(gpu_megaplug, tmp_path, model, recipe):
    write_inputs(tmp_path, 512)
    megaplug, layout = WithVariables(gpu_megaplug, tmp_path), Layout(model, 1, 1, "")
    step = (1, megaplug, tmp_path, 512, recipe, layout, "auto", *UNTESTED)
    (checked,), manifest = probed_steps(*step)
    print({name: record["differences_and_limits"] for name, record in megaplug.records.items()})
    require_fused(layout, manifest)
    assert len(megaplug.records) == 2 and not any(record["failure"] for record in megaplug.records.values())
    (unchecked,), _ = probed_steps(*step)
    assert len(megaplug.compared) == 2
    assert not differing(checked, unchecked, 5e-3)  # Attention's backward pass adds in any order.
