"""`cuda_graphs` on a CPU, with emulated graphs. test_gpu_graphs.py has the real ones."""

from functools import partial
from unittest import mock

import pytest
import torch
from fast_graphs_on_cpu import STAND_INS
from fast_layouts import (
    FULL_RECOMPUTE,
    HERE,
    MERGED,
    SCHEDULED,
    SP,
    UNPACKED,
    Layout,
    errors,
    probed_steps,
    write_inputs,
)

from core_hooks import MegaplugError
from megaplug_fast.branches.base import EagerRunner, FixedForm, LayerInputs
from megaplug_fast.graphs.recording import Recording
from megaplug_fast.graphs.tape import Pool

ROW = 64
PLUGINS = (f"--plugin={HERE}/fast_interpreter.py", f"--plugin={HERE}/fast_graphs_on_cpu.py")
GRAPHS = "graphs_on_cpu,cuda_graphs"
NO_TOKENIZER = "tokenizer.tokenizer_type=NullTokenizer tokenizer.vocab_size=384 tokenizer.tokenizer_model=null"
OVERLAPPED = "ddp.overlap_grad_reduce=true ddp.bucket_size=4096"
SELECTIVE = "model.recompute_granularity=selective model.recompute_modules=[moe]"


def require_replays(folder, ranks):
    """A graph's first replay belongs to the pass that captured it, and so shows nothing stale."""
    counts = [map(int, file.read_text().split()) for file in folder.glob("**/graphs-*")]
    assert len(counts) == ranks and all(replays > graphs for graphs, replays in counts)


CASES = {
    "merged rows, with recompute": ("lora", Layout("moe", 1, 2, f"{MERGED} {FULL_RECOMPUTE}")),
    "TP and EP": ("full", Layout("nano", 2, 1, f"-tp 2 -ep 2 {SP} {UNPACKED} train.micro_batch_size=1 {SELECTIVE}")),
    "experts that overflow once": ("full", Layout("toy_qwen3_moe", 4, 4, f"-ep 2 {OVERLAPPED}", skewed_step=2)),
    "samples that are long once": ("full", Layout("toy_gpt_oss", 2, 1, f"-cp 2 {FULL_RECOMPUTE}", long_step=2)),
    "two micro-batches in flight": ("full", Layout("toy_gemma3_text", 2, 2, "-pp 2")),
    "Core's scheduler": ("lora", Layout("toy_llama", 2, 4, f"{SCHEDULED} model.pad_packed_seq_alignment=max")),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_replays_give_megatrons_losses_and_gradients(interpreting_megaplug, tmp_path, name):
    """Each step has other weights. Each row has other boundaries, supervised tokens and routing."""
    recipe, layout = CASES[name]
    write_inputs(tmp_path, ROW)
    run = (4 if layout.skewed_step or layout.long_step else 3, interpreting_megaplug, tmp_path, ROW, recipe, layout)
    stock, _ = probed_steps(*run, "probe")
    found, _ = probed_steps(*run, f"[auto,{GRAPHS}]", *PLUGINS)
    for sizes in map(errors, found, stock):
        assert not {name: each for name, each in sizes.items() if not each[0] <= 2e-5 * each[1]}
    require_replays(tmp_path, layout.ranks)


@pytest.mark.slow
def test_replays_read_the_fp8_weights_of_their_own_step(interpreting_megaplug, tmp_path):
    """The first and the last layer are not in FP8."""
    write_inputs(tmp_path, ROW)
    run = (3, interpreting_megaplug, tmp_path, ROW, "full", Layout("toy_llama", 1, 1, "model.num_layers=3"))
    more = (*PLUGINS, f"--plugin={HERE}/fast_fp8_on_cpu.py", "platform=fp8_on_cpu")
    eager, manifest = probed_steps(*run, "[probe,fused_mlp,fused_attention]", *more)
    found, _ = probed_steps(*run, f"[probe,fused_mlp,fused_attention,{GRAPHS}]", *more)
    assert "FP8 products" in manifest["kernels"]["speedup.fused_mlp"]
    assert not {name for sizes in map(errors, found, eager) for name, (off, _, _) in sizes.items() if off}
    require_replays(tmp_path, 1)


@pytest.mark.slow
def test_a_run_with_an_objective_validates_saves_and_resumes(interpreting_megaplug, tmp_path):
    words = f"""qwen35_tiny_sft_thd_config model.seq_length=64 dataset.overlong=truncate optimizer.adam_eps=1e-5
        --nproc 2 train.global_batch_size=2 ddp.overlap_grad_reduce=true ddp.overlap_param_gather=true
        dataset.validation_proportion=0.2 validation.eval_iters=1 validation.eval_interval=3 scheduler.lr_decay_iters=4
        objective=by_sample --plugin {HERE.parents[2]}/tests/support/plugged.py""".split()
    stock = interpreting_megaplug.train(*words, "train.train_iters=5")
    interpreting_megaplug.train(*words, "train.train_iters=1", out=tmp_path)
    words += [*PLUGINS, f"speedups=[auto,{GRAPHS}]", "train.train_iters=5"]
    run = interpreting_megaplug.train(*words, out=tmp_path, env={"PROBE_OUT": str(tmp_path)})
    for column in ("loss", "grad_norm"):
        assert run.column(column) == pytest.approx(stock.column(column), rel=2e-5), column
    assert run.metrics[2]["validation"]["loss"] == pytest.approx(stock.metrics[2]["validation"]["loss"], rel=2e-5)
    require_replays(tmp_path, 2)


@pytest.mark.slow
def test_a_gb200_recipe_with_mtp_takes_these_graphs_in_place_of_its_own(interpreting_megaplug, tmp_path):
    """Its micro-batch has two rows that are not packed."""
    words = f"""qwen35_text_9b_pretrain_config model=qwen35_tiny model.cuda_graph_impl=none platform=cpu --nproc 1
        dataset=mock model.seq_length=16 {NO_TOKENIZER} train.global_batch_size=2 train.train_iters=3
        scheduler.lr_warmup_iters=1 optimizer.adam_eps=1e-5 checkpoint.save=null validation.eval_iters=0""".split()
    stock = interpreting_megaplug.train(*words)
    words += [*PLUGINS, f"speedups=[auto,{GRAPHS}]"]
    run = interpreting_megaplug.train(*words, out=tmp_path, env={"PROBE_OUT": str(tmp_path)})
    assert run.manifest["config"]["model"]["mtp_num_layers"] == 1
    for column in ("loss", "grad_norm"):
        assert run.column(column) == pytest.approx(stock.column(column), rel=2e-5), column
    require_replays(tmp_path, 1)


@pytest.mark.parametrize(
    ("lengths_by_rank", "schedule"),
    [
        ([[3, 5]], [[[1]], [[0]]]),
        ([[3, 5, 2], [9]], [[[3], [0, 2]], [[1], [1]]]),
        ([[], [4, 2]], [[[1], [0]]]),
    ],
    ids=["one rank", "two", "one has read nothing"],
)
def test_the_schedulers_samples_reach_the_ranks_as_in_core(megaplug, lengths_by_rank, schedule):
    arguments = {"lengths_by_rank": lengths_by_rank, "schedule": schedule}
    results = megaplug.call(HERE / "fast_rerouting.py", "both_ways", on_ranks=len(lengths_by_rank), **arguments)
    assert all(ours == cores != {} for cores, ours in results)


def smooth(inputs, x):
    """Its kernels depend on the samples, and it reads a value."""
    return torch.cat([sample.cumsum(0) for sample in x.split(inputs.packed_seq_params.tolist())]).tanh()


def scales(inputs):
    return inputs.rotary_pos_emb


@pytest.fixture
def emulated():
    with mock.patch.dict(vars(torch.cuda), STAND_INS, current_stream=lambda: None):
        yield


def gradient(run, x, lengths, scale):
    x = x.clone().requires_grad_()
    output = run(x, LayerInputs(None, torch.tensor(lengths), rotary_pos_emb=scale))
    output.square().sum().backward()
    return x.grad


def test_a_replay_runs_no_python_of_the_layers_and_sees_its_own_samples(emulated):
    calls = []

    def layers(x, runner):
        calls.append(runner)
        return runner.eagerly(smooth, x.sin() * runner.read(scales)).exp() * runner.read(scales)

    recording = Recording(Pool(), layers)
    for lengths in ([1, 5], [6], [2, 3, 1]):
        batch = (torch.randn(6, 3), lengths, torch.randn(3))
        found = gradient(lambda x, inputs: recording(x, inputs, when_done=list), *batch)
        assert torch.equal(found, gradient(lambda x, inputs: layers(x, EagerRunner(inputs)), *batch))
    assert calls.count(recording) == 1


def first_tokens(inputs, captured):
    """It describes rows of up to three samples."""
    lengths = inputs.packed_seq_params
    return (lengths.cumsum(0) - lengths).repeat_interleave(lengths) if len(lengths) <= 3 else None


def smooth_in_fixed_shapes(first, x):
    return ((first[:, None] == first).tril().float() @ x).tanh()


@pytest.mark.parametrize(
    ("rows", "calls_in_python"),
    [([[1, 5], [6], [2, 1, 2, 1], [2, 3, 1]], 2), ([[2, 1, 2, 1], [6], [1, 5]], 3)],
    ids=["captured", "never captured"],
)
def test_a_mixer_runs_in_python_only_for_samples_that_its_graph_cannot_take(emulated, rows, calls_in_python):
    """There it runs again for the backward pass."""
    counted = mock.Mock(side_effect=smooth)

    def layers(x, runner, mixer=counted):
        return runner.mix(mixer, FixedForm(first_tokens, smooth_in_fixed_shapes), x.sin()).exp()

    recording = Recording(Pool(), layers)
    for lengths in rows:
        batch = (torch.randn(6, 3), lengths, None)
        found = gradient(partial(recording, when_done=list), *batch)
        torch.testing.assert_close(found, gradient(lambda x, inputs: layers(x, EagerRunner(inputs), smooth), *batch))
    assert counted.call_count == calls_in_python


def test_a_pass_whose_shapes_differ_from_the_captured_ones_is_stopped(emulated):
    recording = Recording(Pool(), lambda x, runner: x * runner.read(scales))
    run = partial(recording, when_done=list)
    gradient(run, torch.randn(6, 3), [6], torch.randn(3))
    with pytest.raises(MegaplugError, match="shapes of a micro-batch have changed"):
        gradient(run, torch.randn(6, 3), [6], torch.randn(1))
