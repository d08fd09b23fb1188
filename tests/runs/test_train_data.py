"""What `megaplug train` and `run` do by default with data that is awkward, on a toy Llama."""

import json
import shutil
from pathlib import Path

import pytest

from core_hooks.verbs.train.job import Job

pytestmark = pytest.mark.slow

SUPPORT = Path(__file__).parents[1] / "support"
QUICK = ("optimizer.lr=0.02", "dataset.num_workers=0", "train.train_iters=2")
POSITIONS = 128
SHORT = [{"prompt": f"What is {number}?", "completion": "A number."} for number in range(200)]
LONG = {"prompt": "Count.", "completion": "1234567890" * 18}


def write(path, records):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    return folder


def validations(out):
    lines = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    return {line["step"]: line["validation"]["loss"] for line in lines if "validation" in line}


@pytest.fixture(scope="module")
def llama(megaplug, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model") / "llama"
    megaplug.call(SUPPORT / "exported_models.py", "save_llama", folder=folder)
    return edit_config(folder, max_position_embeddings=POSITIONS)


def test_a_run_under_its_own_glob_resumes_and_drops_the_longest_percent_of_all_files(megaplug, llama, tmp_path):
    files = [write(tmp_path / "a.jsonl", SHORT), write(tmp_path / "more/b.jsonl", [SHORT[0], LONG])]
    out = tmp_path / "run"
    words = ("train", llama, tmp_path / "**/*.jsonl", *QUICK, "train.exit_interval=1", "--out", out)
    assert "dataset.overlong=drop" in megaplug(*words).stderr
    resumed = megaplug(*words)
    assert resumed.status == 0, resumed.stderr
    assert "resuming from step 1" in resumed.stderr and "Packed 201 of 202" in resumed.stderr
    assert "have changed" not in resumed.stderr

    def job(*data):
        unset = {"lora": False, "epochs": None, "seq_length": None, "ignore_memory": False, "allow_changes": False}
        return Job.create(str(llama), [str(each) for each in data], [], out=out, allow_mismatch=False, **unset)

    assert job(*files, out / "metrics.jsonl").digest() == job(*files).digest()
    before = job(tmp_path).digest()
    shutil.copytree(out / "model", tmp_path / "export")
    shutil.copytree(out, tmp_path / "another")
    assert job(tmp_path).digest() == before
    write(files[0], SHORT[1:])
    assert job(tmp_path).digest() != before

    each_a_source = megaplug("train", llama, write(files[0], SHORT), files[1], *QUICK, "--out", tmp_path / "blend")
    assert each_a_source.status == 0 and "Packed 1 of 2" in each_a_source.stderr


def test_a_folder_s_validation_data_is_evaluated_and_nothing_else_is_promised(megaplug, llama, tmp_path):
    words = ("train", llama, write(tmp_path / "a.jsonl", SHORT[:60]), *QUICK)
    root = write(tmp_path / "root/validation.jsonl", SHORT[60:65]).parent
    said = megaplug(*words, f"dataset.dataset_root={root}", "validation.eval_interval=7", "--out", tmp_path / "run")
    assert "validates before the first step, every 7 steps" in said.stderr and "held out" not in said.stderr
    losses = validations(tmp_path / "run")
    assert losses[2] < losses[0]
    off = megaplug(*words, "dataset.do_validation=false", "--out", tmp_path / "off")
    assert (off.status, "validates" in off.stderr, validations(tmp_path / "off")) == (0, False, {})


def test_samples_beyond_the_positions_are_refused_and_the_remedy_trains(megaplug, llama, tmp_path):
    data, root = write(tmp_path / "a.jsonl", [*SHORT[:20], LONG]), tmp_path / "root"
    assert "dataset.overlong=" in megaplug("train", llama, data, *QUICK, "--out", tmp_path / "a").error()
    remedy = "set max_position_embeddings to 256, and scale RoPE by setting rope_theta to 20000."
    assert remedy in megaplug("train", llama, data, "--seq-length", "512", *QUICK, "--out", tmp_path / "b").error()
    recipe = ("hf_sft_config", f"hf_model={llama}", "model.seq_length=512", *QUICK)
    assert remedy in megaplug("run", *recipe, f"dataset.raw_train_data_path={data}", "--out", tmp_path / "c").error()
    short = write(tmp_path / "short.jsonl", SHORT)
    assert megaplug("check", *recipe, f"dataset.raw_train_data_path={short}").status == 0
    assert megaplug("check", *recipe, f"dataset.raw_train_data_path={data}", "model.rotary_base=20000").status == 0
    text = write(tmp_path / "text.jsonl", [{"text": f"Line {number}."} for number in range(200)])
    joined = megaplug("check", *recipe, "dataset=indexed_text", f"dataset.raw_train_data_path={text}")
    assert "samples of up to 512 tokens" in joined.stdout

    rope = {"rope_type": "default", "rope_theta": 20000}
    scaled = edit_config(shutil.copytree(llama, tmp_path / "scaled"), max_position_embeddings=256, rope_parameters=rope)
    held = {"prompt": "Count on.", "completion": "0987654321" * 18}
    write(root / "validation.jsonl", [held])
    said = megaplug("train", scaled, data, f"dataset.dataset_root={root}", *QUICK, "--out", tmp_path / "run")
    assert said.status == 0, said.stderr
    judged = megaplug.call(SUPPORT / "answer_loss.py", "answer_loss", folder=tmp_path / "run/model", **held)
    assert validations(tmp_path / "run")[2] == pytest.approx(judged, abs=1e-3)


def test_a_chat_model_that_is_tuned_on_text_stops_where_a_document_ends(megaplug, llama, tmp_path):
    chat = shutil.copytree(llama, tmp_path / "chat")
    settings = json.loads((chat / "tokenizer_config.json").read_text())
    (chat / "tokenizer_config.json").write_text(json.dumps(settings | {"eos_token": "<|im_end|>"}))
    tokens = {each["content"]: each["id"] for each in json.loads((chat / "tokenizer.json").read_text())["added_tokens"]}
    (chat / "generation_config.json").write_text(json.dumps({"eos_token_id": tokens["<|im_end|>"]}))
    text = write(tmp_path / "text.jsonl", [{"text": f"Line {number}."} for number in range(200)])
    assert megaplug("train", chat, text, *QUICK, "--out", tmp_path / "run").status == 0
    ends = json.loads((tmp_path / "run/model/generation_config.json").read_text())["eos_token_id"]
    assert ends == [tokens["<|im_end|>"], tokens["<|endoftext|>"]]
