"""`cuda_graphs` on a CPU, with emulated graphs. test_gpu_graphs.py has the real ones."""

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
from torch.multiprocessing.reductions import StorageWeakRef

from core_hooks import MegaplugError
from megaplug_fast.graphs.graph import Pool
from megaplug_fast.graphs.recording import Recording

ROW = 64
PLUGINS = (f"--plugin={HERE}/fast_interpreter.py", f"--plugin={HERE}/fast_graphs_on_cpu.py")
GRAPHS = "graphs_on_cpu,cuda_graphs"
NO_TOKENIZER = "tokenizer.tokenizer_type=NullTokenizer tokenizer.vocab_size=384 tokenizer.tokenizer_model=null"
SELECTIVE = "model.recompute_granularity=selective model.recompute_modules=[moe]"


def require_replays(folder, ranks):
    """A graph's first replay belongs to the pass that captured it, and so shows nothing stale."""
    counts = [map(int, file.read_text().split()) for file in folder.glob("**/graphs-*")]
    assert len(counts) == ranks and all(replays > graphs for graphs, replays in counts)


CASES = {
    "merged rows, with recompute": ("lora", Layout("moe", 1, 2, f"{MERGED} {FULL_RECOMPUTE}")),
    "TP and EP": ("full", Layout("nano", 2, 1, f"-tp 2 -ep 2 {SP} {UNPACKED} train.micro_batch_size=1 {SELECTIVE}")),
    "two micro-batches in flight": ("full", Layout("toy_gemma3_text", 2, 2, "-pp 2")),
    "Core's scheduler": ("lora", Layout("toy_llama", 1, 4, f"{SCHEDULED} model.pad_packed_seq_alignment=max")),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_replays_give_megatrons_losses_and_gradients(interpreting_megaplug, tmp_path, name):
    """Each step has other weights. Each row has other boundaries, supervised tokens and routing."""
    recipe, layout = CASES[name]
    write_inputs(tmp_path, ROW)
    run = (3, interpreting_megaplug, tmp_path, ROW, recipe, layout)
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
    eager, manifest = probed_steps(*run, "[probe,fused_mlp]", *more)
    found, _ = probed_steps(*run, f"[probe,fused_mlp,{GRAPHS}]", *more)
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
    words += [*PLUGINS, f"speedups=[fused_loss,fused_mlp,{GRAPHS}]", "train.train_iters=5"]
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


@pytest.fixture
def layer():
    layer = torch.nn.Linear(3, 3, bias=False)
    layer.weight.main_grad = torch.zeros(3, 3)
    layer.weight.register_post_accumulate_grad_hook(lambda weight: setattr(weight, "grad", None))  # as DDP does
    return layer


@pytest.fixture
def recording():
    with mock.patch.dict(vars(torch.cuda), STAND_INS, current_stream=lambda: None):
        yield Recording(Pool())


@pytest.fixture
def train(recording):
    """Run one pass through these functions."""

    def train(*functions, rows=2):
        x = torch.randn(rows, 3)
        for function in functions:
            x = recording.run(function, x)
        x.sum().backward()
        recording.end_pass()

    return train


@pytest.mark.parametrize("change", ["function", "shape", "more", "fewer"])
def test_a_pass_that_differs_from_the_captured_one_is_stopped(train, layer, change):
    train(layer, torch.tanh)
    train(layer, torch.tanh)
    functions = {"function": [layer, torch.relu], "more": [layer, torch.tanh, torch.tanh], "fewer": [layer]}
    with pytest.raises(MegaplugError, match="another way through the layers"):
        train(*functions.get(change, [layer, torch.tanh]), rows=1 if change == "shape" else 2)


@pytest.mark.parametrize("keep_results", [True, False])
def test_a_result_that_nothing_saved_is_freed_only_on_request(recording, layer, keep_results):
    result = recording.run(layer, torch.ones(2, 3), keep_results=keep_results)
    storage, loss = StorageWeakRef(result.untyped_storage()), result.sum()
    del result
    assert storage.expired() != keep_results
    loss.backward()
    assert layer.weight.main_grad.eq(2).all()


def test_a_parameter_that_has_moved_is_noticed(train, layer):
    train(layer)
    layer.weight.data = layer.weight.data.clone()
    with pytest.raises(MegaplugError, match="has moved"):
        train(layer)
