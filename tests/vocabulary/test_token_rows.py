"""Under LoRA, the rows of new and never-trained tokens are trained, saved and exported."""

import json
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ONLY_ROWS = "peft.lora_A_init_method=zero"
"""With both factors zero the adapters never move, so the run is one that plain torch can repeat."""

SP, FUSED = "model.sequence_parallel=true", "speedups=[fused_loss]"
OVERLAPPED = "optimizer.use_distributed_optimizer=true ddp.overlap_grad_reduce=true ddp.overlap_param_gather=true"


def assert_alike(run, log):
    for name in ("loss", "grad_norm"):
        assert run.column(name) == pytest.approx(log[name], rel=2e-5)


def log_of(run):
    return {name: run.column(name) for name in ("loss", "grad_norm")}


@pytest.mark.parametrize(
    ("tied", "layout"),
    [
        (True, f"-tp 2 -pp 2 {SP} speedups=none"),
        (True, f"-tp 2 -cp 2 model.sequence_parallel=false {FUSED} model.recompute_granularity=full "
               "model.recompute_method=uniform model.recompute_num_layers=1"),
        (True, f"-pp 2 --nproc 4 {FUSED} {OVERLAPPED}"),
        (False, f"-tp 2 {SP} {FUSED}"),
        (False, "-pp 2 speedups=none"),
    ],
)  # fmt: skip
def test_the_rows_train_as_in_plain_torch(toy, tied, layout):
    base = toy(tied=tied)
    run = base.train(ONLY_ROWS, layout)
    assert run.manifest["token_rows"]["ids"] == base.ids and run.manifest["proof"]["status"] == "match"
    assert "never-trained tokens: '<|im_start|>', '<|im_end|>', '<calc>', '</calc>'." in run.stderr
    assert_alike(run, base.in_torch(base.ids))


@pytest.mark.parametrize("family", ["llama", "qwen"])
def test_a_run_in_fp32_on_a_bf16_base_rounds_neither_its_rows_nor_its_norms(toy, family):
    base = toy(family=family, dtype="bfloat16")
    base.export(base.train())


def test_a_resume_in_another_layout_keeps_them(toy, tmp_path):
    base, words = toy(tied=True), f"{ONLY_ROWS} checkpoint.dist_ckpt_optim_fully_reshardable=true"
    base.train(words, "-tp 2 train.exit_interval=1", out=tmp_path / "run")
    assert_alike(base.train(words, "-pp 2", out=tmp_path / "run"), base.in_torch(base.ids))


@pytest.mark.parametrize("tied", [True, False])
def test_they_are_exported_merged_and_as_an_adapter_and_a_later_run_takes_them_over(toy, megaplug, tmp_path, tied):
    base = toy(tied=tied)
    run = base.train("peft.dim=2")
    merged = base.export(run)
    assert json.loads((merged / "config.json").read_text())["vocab_size"] == base.size + 3
    assert list(base.call("changed_rows", base=base.folder, export=merged).values()) == [base.ids] * (2 - tied)
    adapter = base.export(run, "--adapter")
    assert "serve the merged model" in megaplug("export", run.path, "--vllm-adapter", "--out", tmp_path / "a").error()
    assert max(base.call("stored_sizes", checkpoint=run.path / "checkpoints/iter_0000003").values()) < base.size * 32

    # The next run also uses the third new token, which one of the two starts lacks a row for.
    (data := tmp_path / "more.jsonl").write_text(json.dumps({"prompt": "?", "completion": "<unused>"}))
    words = [word for word in base.words("train.train_iters=1") if "train_data_path" not in word]
    words += [f"dataset.raw_train_data_path={data}", "checkpoint.finetune=true"]
    start = adapter if tied else run.path / "checkpoints"
    later = megaplug.train(*words, f"checkpoint.load={start}", "-pp" if tied else "-tp", "2")
    assert later.lines[0]["validation"]["loss"] == pytest.approx(run.lines[-1]["validation"]["loss"], rel=1e-5)
    assert later.manifest["token_rows"]["ids"] == [*base.ids, base.size + 2]


def test_multi_token_prediction_trains_them_alike_in_a_pipeline(toy):
    base, words = toy(family="qwen", tied=False, blank=False), f"{ONLY_ROWS} model.mtp_num_layers=1 train.train_iters=2"
    # After a step at the usual rate, the CPU's choice of kernels alone moves the gradient's norm by 1e-5.
    words += " optimizer.lr=0.001 optimizer.min_lr=0.001"
    stock = base.train(words, "speedups=none")
    assert_alike(base.train(words, f"-tp 2 -pp 2 {SP} {FUSED}"), log_of(stock))


def test_dpo_trains_them_alike_with_the_fused_loss_and_resumes(toy, tmp_path):
    pairs = [{"prompt": f"{n}+1?", "chosen": f"<calc>{n + 1}</calc>", "rejected": f"{n}"} for n in range(2)]
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    base = toy(tied=True)
    words = [word for word in base.words(ONLY_ROWS) if "_data_path" not in word and "eval_iters" not in word]
    words += ["objective=dpo", f"dataset.raw_train_data_path={tmp_path}/pairs.jsonl"]
    stock = base.megaplug.train(*words, "speedups=none")
    assert stock.column("loss")[-1] < 0.9 * stock.column("loss")[0]
    base.megaplug.train(*words, FUSED, "train.exit_interval=2", out=tmp_path / "run")
    assert_alike(base.megaplug.train(*words, FUSED, out=tmp_path / "run"), log_of(stock))


def test_a_run_without_such_tokens_has_no_rows(toy):
    base = toy(blank=False, added=False)
    run = base.train("train.train_iters=1")
    assert "token_rows" not in run.manifest and "never-trained" not in run.stderr
    assert not any(
        "token" in key for key in base.call("stored_sizes", checkpoint=run.path / "checkpoints/iter_0000001")
    )


def test_a_run_that_began_without_rows_goes_on_without(toy, tmp_path):
    base = toy(added=False)
    base.train(ONLY_ROWS, "token_rows=none train.exit_interval=1", out=tmp_path / "run")
    run = base.train(ONLY_ROWS, out=tmp_path / "run")
    assert "token_rows" not in run.manifest and run.column("grad_norm") == [0, 0, 0]


def test_a_base_model_learns_to_stop_under_default_settings(toy, megaplug, tmp_path):
    base = toy(added=False, width=64, pieces=("copper", " kettle"))
    records = [{"prompt": word, "completion": "copper kettle"} for word in "abcdefgh"]
    (data := tmp_path / "one_answer.jsonl").write_text("\n".join(map(json.dumps, records)))
    trained = megaplug("train", base.folder, data, "--lora", "8", "--epochs", "60", "--out", tmp_path / "run")
    assert trained.status == 0, trained.stderr
    assert base.call("answer", folder=tmp_path / "run/model", prompt="c") == "copper kettle<|im_end|>"


def test_a_dataset_that_lists_no_ids_is_sampled(toy, megaplug, tmp_path):
    base = toy(tied=True)
    base.call("save_indexed", prefix=tmp_path / "text", ids=[5, 6, base.ids[1], 7, base.ids[3]] * 60)
    words = [word for word in base.words("train.train_iters=1") if "_data_path" not in word and "eval_" not in word]
    words += [
        "dataset=indexed",
        f"dataset.data_path={tmp_path}/text",
        "dataset.split='1,0,0'",
        "validation.eval_iters=0",
    ]
    assert megaplug.train(*words).manifest["token_rows"]["tokens"] == ["<|im_end|>", "</calc>"]


def test_the_fused_layers_on_fp8_weights_train_them_too(interpreted_toy):
    base, words = interpreted_toy(family="qwen", blank=False), f"{ONLY_ROWS} train.train_iters=2 peft.dim=4"
    helpers = Path(__file__).parents[2] / "plugins/fast/tests"
    fused = f"--plugin={helpers}/fast_interpreter.py --plugin={helpers}/fast_probe.py"
    fused += " speedups=[cpu_stand_ins,fused_loss,fused_gdn,fused_attention,fused_mlp]"
    run, wanted = base.train(words, fused, "base_weights=fp8 train.global_batch_size=1"), base.in_torch(base.ids)
    assert_alike(run, {name: values[:2] for name, values in wanted.items()})
