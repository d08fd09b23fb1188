"""Through `megaplug run` on CPU ranks, the speedups train as stock does."""

from pathlib import Path

import pytest

QWEN, NANO = "qwen35_tiny_sft_thd_config", "nemotron_3_nano_tiny_sft_config"
SHORT = ("train.train_iters=2", "checkpoint.save=null", "optimizer.adam_eps=1e-5", "model.seq_length=128")
HERE = Path(__file__).parent


def same_training(megaplug, speedups, *words):
    stock, fast = (megaplug.train(words[0], *SHORT, *words[1:], f"speedups={each}") for each in ("none", speedups))
    for column in ("loss", "grad_norm", "supervised_tokens"):
        assert fast.column(column) == pytest.approx(stock.column(column), rel=2e-5), column
    for ours, theirs in zip(fast.metrics, stock.metrics, strict=True):
        assert ours.get("validation", {}).get("sources") == pytest.approx(theirs.get("validation", {}).get("sources"))
    return fast


LAYOUTS = {
    "tied, with MTP, mean of micro-batches": """
        model.mtp_num_layers=1 model.calculate_per_token_loss=false --nproc 1""",
    "tensor, sequence and context parallel, with MTP and ranks that have nothing supervised": """
        -tp 2 -cp 2 model.sequence_parallel=true model.mtp_num_layers=1 train.global_batch_size=2 dispatcher=lopsided
        model=qwen35_tiny_moe""",
    "tensor parallel without sequence parallel": "-tp 2 train.global_batch_size=2",
    "tied across a pipeline, with overlapped data parallelism": """
        -pp 2 --nproc 4 ddp.overlap_grad_reduce=true ddp.overlap_param_gather=true""",
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_fused_loss(megaplug, layout):
    words = (QWEN, *LAYOUTS[layout].split(), "--plugin", HERE / "fast_faults.py")
    run = same_training(megaplug, "[fused_loss,small_chunks]", *words)
    assert run.manifest["kernels"]["speedup.fused_loss"] == ["PyTorch cross entropy on supervised tokens"]


def test_the_fused_loss_in_validation(megaplug):
    held_out = ("dataset.validation_proportion=0.2", "validation.eval_iters=2", "validation.eval_interval=2")
    assert len(same_training(megaplug, "auto", QWEN, *held_out).metrics[-1]["validation"]["sources"]) == 2


def test_auto_in_bridges_own_gpt_with_several_rows_a_micro_batch(megaplug):
    shape = ("model.num_layers=2", "model.hidden_size=64", "model.num_attention_heads=4", "model.seq_length=32")
    batches = ("train.global_batch_size=4", "train.micro_batch_size=2", "validation.eval_iters=0", "--warmup_iters=0")
    run = same_training(megaplug, "auto", "vanilla_gpt_pretrain_config", *shape, *batches)
    assert run.manifest["kernels"]["speedup.fused_loss"]


@pytest.mark.slow
def test_lora_resumes_with_the_speedups_on_or_off(interpreting_megaplug, tmp_path):
    megaplug, fast = interpreting_megaplug, "[fused_loss,fused_adam,fused_mlp]"
    start = megaplug.train(QWEN, "train.train_iters=1", "model.seq_length=128").path / "checkpoints"
    words = ("tiny_lora", *SHORT[2:], f"checkpoint.pretrained_checkpoint={start}", "scheduler.lr_decay_iters=3")
    words += (
        "--plugin",
        HERE / "fast_faults.py",
        "--plugin",
        HERE / "fast_interpreter.py",
        "train.global_batch_size=1",
    )
    stock = megaplug.train(*words, "train.train_iters=3")
    for steps, speedups in enumerate([fast, "none", fast], start=1):
        run = megaplug.train(*words, f"train.train_iters={steps}", f"speedups={speedups}", out=tmp_path)
    for column in ("loss", "grad_norm"):
        assert run.column(column) == pytest.approx(stock.column(column), rel=2e-5), column
    assert run.manifest["kernels"]["speedup.fused_loss"] and run.manifest["kernels"]["speedup.fused_mlp"]


def test_a_step_that_weights_the_loss_otherwise_is_stopped(megaplug, tmp_path):
    words = (QWEN, *SHORT, "--plugin", HERE / "fast_faults.py", "speedups=[fused_loss,doubled]")
    result = megaplug("run", *words, "--out", tmp_path)
    assert result.status and "the loss is not weighted as in Bridge's step" in result.stderr


MODELS = {
    "dense, with recompute": (
        f"{QWEN} model.recompute_granularity=full model.recompute_method=uniform "
        "model.recompute_num_layers=2 train.train_iters=1",
        {"fused_gdn", "fused_attention", "fused_mlp"},
    ),
    "nemotron": (f"{NANO} train.train_iters=1", {"fused_mamba", "fused_scan", "fused_attention", "fused_experts"}),
}


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_the_fused_layers_in_tritons_interpreter(interpreting_megaplug, model):
    words, layers = MODELS[model]
    more = ("--plugin", HERE / "fast_interpreter.py", "train.global_batch_size=1", "ddp.overlap_grad_reduce=true")
    more += ("model.seq_length=64", "dataset.overlong=truncate")
    kernels = same_training(interpreting_megaplug, "auto", *words.split(), *more).manifest["kernels"]
    assert {slot for slot, ran in kernels.items() if ran} >= {f"speedup.{name}" for name in {*layers, "fused_loss"}}
    assert (kernels["speedup.fused_attention"] == ["Triton norm"]) == (model == "nemotron")  # no rotation or gate
    assert not kernels.get("dispatcher") and "PyTorch convolution" not in kernels.get("attention.gdn", [])


@pytest.mark.slow
def test_the_fused_layers_and_optimizer_with_a_pipeline_overlap_and_mtp(interpreting_megaplug):
    words = (QWEN, "model=qwen35_tiny_moe", "model.mtp_num_layers=1", "train.global_batch_size=2")
    words += ("--plugin", HERE / "fast_interpreter.py", "-pp", "2", "--nproc", "4")
    words += ("ddp.overlap_grad_reduce=true", "ddp.overlap_param_gather=true")
    words += ("model.seq_length=64", "dataset.overlong=truncate", "--plugin", HERE / "fast_probe.py")
    speedups = "[fused_loss,fused_adam,fused_gdn,fused_attention,fused_experts,two_configs,cpu_stand_ins]"
    manifest = same_training(interpreting_megaplug, speedups, *words, "--plugin", HERE / "fast_faults.py").manifest
    assert manifest["kernels"]["speedup.fused_experts"] and "speedup.fused_adam" in manifest["components"]


@pytest.mark.slow
def test_the_fused_optimizer_with_tensor_context_and_expert_parallelism(interpreting_megaplug):
    """The first step clips, and the second shows its update."""
    words = (NANO, "-tp", "2", "-cp", "2", "-ep", "2", "-etp", "1", "model.sequence_parallel=true", "optimizer.lr=0.01")
    words += ("optimizer.clip_grad=0.1", "scheduler.lr_warmup_iters=0", "train.global_batch_size=1")
    run = same_training(interpreting_megaplug, "fused_adam", *words, "--plugin", HERE / "fast_interpreter.py")
    assert "speedup.fused_adam" in run.manifest["components"] and run.column("grad_norm")[0] > 0.1


@pytest.mark.slow
def test_the_fused_optimizer_stops_at_a_gradient_that_is_not_finite(interpreting_megaplug, tmp_path):
    words = (QWEN, *SHORT, "train.global_batch_size=2", "--nproc", "2", "speedups=[fused_adam,spoiled]")
    words += ("--plugin", HERE / "fast_interpreter.py", "--plugin", HERE / "fast_faults.py")
    assert "The gradient after step 1 is not finite" in interpreting_megaplug("run", *words, "--out", tmp_path).error()


@pytest.mark.slow
def test_stock_resumes_what_the_fused_optimizer_saved(interpreting_megaplug, tmp_path):
    words = (QWEN, *SHORT[2:], "train.global_batch_size=2", "scheduler.lr_decay_iters=3", "--nproc", "2")
    words += ("--plugin", HERE / "fast_interpreter.py")
    stock = interpreting_megaplug.train(*words, "train.train_iters=3")
    interpreting_megaplug.train(*words, "train.train_iters=1", "speedups=fused_adam", out=tmp_path)
    resumed = interpreting_megaplug.train(*words, "train.train_iters=3", out=tmp_path)
    for column in ("loss", "grad_norm"):
        assert resumed.column(column) == pytest.approx(stock.column(column), rel=2e-5), column
    assert resumed.manifest["resumes"][0]["components"]["speedup.fused_adam"] == ["fused_adam", None]
