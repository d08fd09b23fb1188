"""`offload=` frees what full recompute keeps, and a frozen embedding, and changes no result."""

from pathlib import Path

import pytest

SPY = ("--plugin", Path(__file__).parents[1] / "support/offload_spy.py", "callbacks=[inputs]")
TINY = "qwen35_tiny_sft_thd_config train.train_iters=3 checkpoint.save=null attention.gdn=reference"
FULL = "model.recompute_granularity=full model.recompute_method=uniform model.recompute_num_layers="
MODELS = Path(__file__).parents[1] / "support/exported_models.py"
WITH_EMBEDDING = "offload=activations_and_embedding"
LONG = "hf_peft_config model=qwen35_9b model.seq_length=262144"


@pytest.mark.parametrize(
    "layout", [f"{FULL}1", pytest.param(f"{FULL}2 -pp 2 -cp 2 train.global_batch_size=4", marks=pytest.mark.slow)]
)
def test_it_trains_as_without(megaplug, layout):
    words = [*TINY.split(), *layout.split(), "speedups=watch", *SPY]
    plain, offloaded = (megaplug.train(*words, f"offload={each}") for each in ("none", "activations"))
    for name in ("loss", "grad_norm"):
        assert offloaded.column(name) == plain.column(name)
    assert max(offloaded.column("inputs")) <= 1 < min(plain.column("inputs"))
    assert offloaded.manifest["components"]["offload"]["name"] == "activations"


@pytest.mark.gpu
def test_on_a_gpu_it_trains_as_without(gpu_megaplug):
    """An input takes several pages, and the copies are slower than the layers. So a missing wait would show."""
    wide = "model.hidden_size=8192 model.seq_length=2560 train.global_batch_size=2 speedups=watch"
    words = [*TINY.split(), *wide.split(), *f"{FULL}1".split(), *SPY]
    plain, offloaded = (gpu_megaplug.train(*words, f"offload={each}") for each in ("none", "activations"))
    print(*(run.column(name) for name in ("loss", "grad_norm", "inputs") for run in (plain, offloaded)), sep="\n")
    for name in ("loss", "grad_norm"):
        assert offloaded.column(name) == pytest.approx(plain.column(name), rel=2e-3)
    assert max(offloaded.column("inputs")) <= 1 < min(plain.column("inputs"))


def lora_runs(megaplug, folder):
    """Train LoRA on a model with an untied embedding, with that embedding on the GPU and then without."""
    megaplug.call(MODELS, "save_released", size="qwen35_tiny_moe", folder=folder)
    words = [*TINY.split(), f"hf_model={folder}", "peft=lora", "optimizer.lr=0.01", "speedups=watch", *SPY]
    return [megaplug.train(*words, offload) for offload in ("offload=activations", WITH_EMBEDDING)]


def test_with_the_embedding_it_offloads_the_activations_too(megaplug, tmp_path):
    plain, offloaded = lora_runs(megaplug, tmp_path / "base")
    assert offloaded.column("loss") == plain.column("loss")
    assert max(offloaded.column("inputs")) <= 1


@pytest.mark.gpu
def test_on_a_gpu_the_embedding_takes_no_memory_and_trains_as_without(gpu_megaplug, tmp_path):
    plain, offloaded = lora_runs(gpu_megaplug, tmp_path / "base")
    for name in ("loss", "grad_norm"):
        assert offloaded.column(name) == pytest.approx(plain.column(name), rel=2e-3)
    assert (set(plain.column("embedding_on_gpu")), set(offloaded.column("embedding_on_gpu"))) == ({1}, {0})


@pytest.mark.parametrize(("words", "layers"), [((), 1), (("model.recompute_num_layers=2",), 2)])
def test_alone_it_turns_full_recompute_on(megaplug, words, layers):
    model = megaplug.show(*TINY.split(), "offload=activations", *words)["config"]["model"]
    assert (model["recompute_granularity"], model["recompute_num_layers"]) == ("full", layers)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("offload=weights", "Give activations, activations_and_embedding or none"),
        (WITH_EMBEDDING, "this run trains the embedding. Use offload=activations."),
        (f"{WITH_EMBEDDING} peft=lora", "is its output layer too"),
        ("offload=activations model.recompute_granularity=selective", "model.recompute_granularity"),
        ("offload=activations model.distribute_saved_activations=true", "Turn that off"),
    ],
)
def test_what_it_cannot_do_is_refused(megaplug, words, message):
    assert message in megaplug("show", *TINY.split(), *words.split()).error()


def test_the_estimate_moves_each_segments_input_to_the_cpu(megaplug):
    def estimate(offload):
        result = megaplug("check", *f"{LONG} {FULL}2 offload={offload} --on b300:1 --json".split())
        return result.json()["memory"]

    plain, offloaded = estimate("none"), estimate("activations")
    one_input = 262144 * 4096 * 2 / 2**30
    assert (plain["host"], offloaded["host"]) == (0, 32 * one_input)
    assert plain["total"] - offloaded["total"] == pytest.approx(31 * one_input)


@pytest.mark.parametrize("tp", [1, 2])
def test_the_estimate_moves_a_ranks_part_of_the_embedding_to_the_cpu(megaplug, tp):
    def estimate(offload):
        return megaplug("check", *f"{LONG} {offload} -tp {tp} --on b300:{tp} --json".split()).json()["memory"]

    plain, offloaded = estimate("offload=activations"), estimate(WITH_EMBEDDING)
    assert plain["total"] - offloaded["total"] == pytest.approx(248320 * 4096 * 2 / tp / 2**30)
    assert offloaded["host"] - plain["host"] == pytest.approx(2 / tp)
    assert offloaded["parameters"] == plain["parameters"]


def test_plan_offloads_only_what_would_not_fit_otherwise(megaplug):
    def best(length, *more):
        words = ("qwen35_9b", "--lora", "--seq-length", length, "--on", "h100:1", *more)
        return megaplug("plan", *words, "--json").json()[0]

    assert not [word for word in best("65536")["overrides"] if "offload" in word]
    assert {"offload=activations", "model.recompute_num_layers=2"} <= set(best("262144")["overrides"])
    assert "offload=activations" in best("262144", "model.recompute_num_layers=2")["overrides"]
    typo = megaplug("plan", "qwen35_9b", "--lora", "--on", "h100:1", "offload=activation").error()
    assert typo.startswith("error: offload=activation is unknown")


def test_on_a_small_card_plan_offloads_the_embedding_too_and_leaves_room_for_cuda(megaplug):
    def best(length):
        words = ("qwen35_27b", "--lora", "--seq-length", length, "--on", "rtx4090:1", "base_weights=nf4", "--json")
        return megaplug("plan", *words).json()[0]

    short, long = best("4096"), best("8192")
    assert WITH_EMBEDDING in long["overrides"] and WITH_EMBEDDING not in short["overrides"]
    assert max(short["memory_gib"], long["memory_gib"]) <= 22


def test_plan_offloads_the_embedding_where_the_weights_alone_would_not_fit(megaplug, tmp_path):
    """The 9B's weights take 16.7 GiB, and a plan leaves this card 1.5 GiB."""
    card = tmp_path / "card.py"
    card.write_text(
        "from core_hooks import Gpu, hookimpl\n@hookimpl\ndef megaplug_hardware():\n"
        "    yield Gpu(name='small', capability=(8, 9), memory_gib=18)\n"
    )
    words = "qwen35_9b --lora 8 --seq-length 1024 --on small:1 --json"
    assert WITH_EMBEDDING in megaplug("plan", *words.split(), "--plugin", card).json()[0]["overrides"]
