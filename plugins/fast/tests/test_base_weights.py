"""`base_weights` trains as stock Bridge does on weights that were rounded beforehand."""

import json
import shlex

import pytest
from fast_layouts import HERE, LAYERS, SP

FOLDERS = HERE / "fast_folders.py"
PLUGINS = [f"--plugin={HERE}/fast_{name}.py" for name in ("probe", "interpreter", "watch")]
SHORT = "train.train_iters=3 model.seq_length=64 scheduler.lr_warmup_iters=0 dataset.num_workers=0"
LINEAR = ("optimizer.lr=0.03", "optimizer.adam_eps=1")  # or Adam magnifies the rounding of the smallest gradients
SIZES = {"dense": "qwen35_tiny", "moe": "qwen35_tiny_moe", "nano": "nemotron_3_nano_tiny"}
LORA_35B = "qwen35_text_35b_a3b_peft_thd_1gpu_h100_bf16_config"


def write_job(megaplug, folder, model, form, words, **options):
    """Write the data, and the model as `rounded` and as `original`. Return the words that both sides share."""
    answers = [{"prompt": f"{n}+1?", "chosen": f"{n + 1}", "rejected": f"{n}"} for n in range(8)]
    samples = [{"prompt": each["prompt"], "response": each["chosen"]} for each in answers]
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, answers if "objective=dpo" in words else samples)))
    for name, rounded in {"rounded": form, "original": None}.items():
        megaplug.call(FOLDERS, "save", size=SIZES.get(model, model), folder=folder / name, rounded=rounded, **options)
    data = f"dataset.raw_train_data_path={folder}/data.jsonl"
    return ["hf_peft_config", *SHORT.split(), data, "peft.dim=4", "train.global_batch_size=1", *LINEAR, *words]


@pytest.fixture
def job(interpreting_megaplug, tmp_path):
    """Its words for stock on rounded weights, and for the format on the same weights before rounding."""

    def make(model, *words, form="fp8"):
        common = [*write_job(interpreting_megaplug, tmp_path, model, form, words), *PLUGINS]
        fused = f"speedups=[watch,cpu_stand_ins,{','.join(LAYERS[model])}]"
        stock = [*common, f"hf_model={tmp_path}/rounded", "speedups=none"]
        return stock, [*common, f"hf_model={tmp_path}/original", fused, f"base_weights={form}"]

    return make


def test_each_weight_goes_to_the_nearest_number(interpreting_megaplug):
    assert interpreting_megaplug.call(FOLDERS, "rounding_errors") == [0] * 5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "model", "layout"),
    [
        ("fp8", "moe", f"-tp 2 -ep 2 -etp 1 {SP}"),
        ("fp8", "nano", "-pp 2 model.moe_router_bias_update_rate=0"),
        ("fp8", "toy_gemma3_text", ""),
        ("nf4", "toy_gpt_oss", f"-tp 2 -ep 2 -etp 1 {SP}"),
        ("nf4", "super", "model.moe_router_bias_update_rate=0"),
        ("nf4", "dense", "objective=dpo model.seq_length=128"),
    ],
)
def test_a_layout_trains_as_stock_does_on_rounded_weights(interpreting_megaplug, job, form, model, layout):
    sides = job(model, *layout.split(), "train.train_iters=2", form=form)
    stock, held = (interpreting_megaplug.train(*words) for words in sides)
    assert held.manifest["proof"]["status"] == "match" and "at most 0.001%" in held.manifest["proof"]["detail"]
    for name in ("loss", "grad_norm"):
        assert held.column(name) == pytest.approx(stock.column(name), rel=2e-5)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("moe", "-ep 2 train.global_batch_size=2 attention.gdn=reference"),
        ("toy_gpt_oss", f"-tp 2 -ep 2 -etp 1 {SP}"),
        ("dense", "-tp 2 objective=dpo model.seq_length=128 attention.gdn=reference"),
    ],
)
def test_nccl_ranks_train_on_nf4_as_stock_does_on_rounded_weights(gpu_megaplug, tmp_path, model, layout):
    """Both sides are in BF16. Stock on the original weights shows how far other weights would be."""
    words = f"{layout} peft.dim=16 checkpoint.save=null --share-gpus".split()
    common = write_job(gpu_megaplug, tmp_path, model, "nf4", words, for_bf16=True)
    held = gpu_megaplug.train(*common, f"hf_model={tmp_path}/original", "speedups=auto", "base_weights=nf4")
    stock, unrounded = (
        gpu_megaplug.train(*common, f"hf_model={tmp_path}/{name}", "speedups=none") for name in ("rounded", "original")
    )
    print(*(run.column(name) for name in ("loss", "grad_norm") for run in (held, stock, unrounded)), sep="\n")
    assert held.manifest["proof"]["status"] == "match"

    def error(run):
        pairs = zip(run.metrics, stock.metrics, strict=True)
        return max(abs(ours[name] / theirs[name] - 1) for ours, theirs in pairs for name in ("loss", "grad_norm"))

    assert error(held) < min(0.03, error(unrounded) / 2)


@pytest.mark.slow
def test_a_resume_is_guarded_and_the_export_keeps_the_original_weights(interpreting_megaplug, job, tmp_path):
    megaplug, out = interpreting_megaplug, tmp_path / "run"
    stock, held = job("dense", "peft.target_modules=[in_proj,linear_fc2]")
    megaplug.train(*held, "train.exit_interval=2", out=out)
    assert "base_weights: was fp8, is none" in megaplug("run", *held, "base_weights=none", "--out", out).error()
    resumed = megaplug.train(*held, out=out)
    assert resumed.column("loss") == pytest.approx(megaplug.train(*stock).column("loss"), rel=2e-5)
    megaplug("export", out, "--out", tmp_path / "model", "--json").json()
    changes = megaplug.call(FOLDERS, "largest_changes", before=tmp_path / "original", after=tmp_path / "model")
    assert all(bool(size) == ("in_proj" in name or "down_proj" in name) for name, size in changes.items()), changes
    assert "Frozen weights: `fp8`" in (tmp_path / "model/README.md").read_text()
    from_a_checkpoint = [word for word in held if "hf_model" not in word] + ["model=qwen35_tiny"]
    words = (f"checkpoint.pretrained_checkpoint={out}/checkpoints", "--out", tmp_path / "other")
    assert "export that checkpoint" in megaplug("run", *from_a_checkpoint, *words).error()


def test_a_reference_is_not_reused_once_a_matrix_has_changed(interpreting_megaplug, job, tmp_path):
    _, held = job("dense", "objective=dpo", "train.train_iters=2", "model.seq_length=128")
    interpreting_megaplug.train(*held, "train.exit_interval=1", out=tmp_path / "run")
    interpreting_megaplug.call(FOLDERS, "save", size=SIZES["dense"], folder=tmp_path / "new", rounded=None, change=0.05)
    (tmp_path / "new/model.safetensors").replace(tmp_path / "original/model.safetensors")
    assert "not those that the run began with" in interpreting_megaplug("run", *held, "--out", tmp_path / "run").error()
    # A run from before 0.6 has only the reference's own checksum.
    (tmp_path / "run/base.json").unlink()
    for name in ("provenance.json", "checksums.json"):
        (tmp_path / "run/checkpoints/iter_0000001" / name).unlink()
    assert "no longer those" in interpreting_megaplug("run", *held, "--out", tmp_path / "run").error()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("base_weights=bf16", "Known: fp8, nf4. base_weights=none keeps"),
        ("peft=null", "add peft=lora"),
        ("speedups=none", "needs the speedup fused_attention; set speedups=auto"),
        ("peft.share_expert_adapters=false", "fused_experts, and it knows only adapters that the experts share"),
        ("logger.log_params_norm=true", "does not support logger.log_params_norm"),
    ],
)
def test_what_it_cannot_do_is_refused(megaplug, words, message):
    assert message in megaplug("show", LORA_35B, "base_weights=fp8", words).error()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("mixed_precision=bf16_with_fp8_current_scaling_mixed", "does not support FP8 GEMMs"),
        (f"-tp 2 -etp 1 {SP} model.moe_shared_expert_intermediate_size=480", "a layer's 480 inputs into blocks of 32"),
    ],
)
def test_what_four_bits_cannot_do_is_refused(megaplug, words, message):
    assert message in megaplug("show", LORA_35B, "base_weights=nf4", *words.split()).error()


def test_four_bits_are_offered_only_where_eight_do_not_fit(megaplug):
    words = ("plan", "qwen35_35b_a3b", "--lora", "--on", "a100-40gb:1", "--json")
    refusal = megaplug(*words).error()
    assert "add base_weights=nf4." in refusal and "fp8" not in refusal
    program, *offered = shlex.split(refusal.splitlines()[-1])
    assert [program, *offered] == ["megaplug", *words[:3], "--on=a100-40gb:1", "base_weights=nf4"]
    assert megaplug(*offered, "--json").json()[0]["memory_gib"] < 38
    assert "nf4" not in megaplug("plan", "qwen35_35b_a3b", "--lora", "--on", "l40s:1").error()


def test_plan_offers_it_only_where_nothing_else_fits_and_diff_calls_it_convergence(megaplug, tmp_path):
    words = ("plan", "qwen35_35b_a3b", "--lora", "--on", "h100:1", "--json")
    assert "base_weights" not in megaplug(*words).stdout
    assert "would fit on 1: add base_weights=fp8." in megaplug(*words, "--seq-length", "131072").error()
    assert megaplug(*words, "--seq-length", "131072", "base_weights=fp8").json()[0]["memory_gib"] < 76
    (job := tmp_path / "job.yaml").write_text(f"recipe: {LORA_35B}\nbase_weights: fp8")
    differences = megaplug("diff", LORA_35B, job, "--json").json()
    assert [each["field"] for each in differences["convergence"]] == ["base_weights"]
