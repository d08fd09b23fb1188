"""Reading a Hugging Face folder: quantised releases, and files that are missing or damaged."""

import json
import runpy
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from core_hooks import MegaplugError
from core_hooks.weights import folder as weight_folder
from core_hooks.weights.folder import WeightFolder

SUPPORT = Path(__file__).parents[1] / "support"
QUANTIZED = runpy.run_path(str(SUPPORT / "quantized_toys.py"))
UP, INDEX = "model.layers.0.mlp.up_proj.weight", "model.safetensors.index.json"
REMEDY = "unquantised release"


def write(folder, tensors, **config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return folder


def shard(folder):
    """Into two files and an index."""
    tensors, places = load_file(folder / "model.safetensors"), {}
    for number in range(2):
        file, names = f"model-0000{number + 1}-of-00002.safetensors", sorted(tensors)[number::2]
        save_file({name: tensors[name] for name in names}, folder / file, {"format": "pt"})
        places |= dict.fromkeys(names, file)
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}))
    (folder / "model.safetensors").unlink()
    return folder / "model-00002-of-00002.safetensors"


@pytest.mark.parametrize("kind", QUANTIZED["KINDS"])
def test_a_quantised_release_reads_as_the_plain_weights_that_it_stands_for(tmp_path, kind):
    torch.manual_seed(0)
    tensors = {UP: torch.randn(96, 64), "model.norm.weight": torch.randn(64).bfloat16()}
    tensors["model.layers.1.mlp.experts.down_proj"] = torch.randn(3, 64, 64)
    QUANTIZED["quantize"](write(tmp_path / "source", tensors), tmp_path / "release", tmp_path / "twin", kind)
    weights, expected = WeightFolder(tmp_path / "release"), load_file(tmp_path / "twin/model.safetensors")
    assert weights.quantization.weights and weights.names == sorted(expected)
    for name, tensor in expected.items():
        torch.testing.assert_close(weights.read(name), tensor, rtol=0, atol=0)
        assert weights.headers[name].shape == tensor.shape


def test_stacked_experts_in_fp8_have_scales_of_their_own(tmp_path):
    codes, scales = torch.randn(2, 6, 4).to(torch.float8_e4m3fn), torch.tensor([[[1.0], [2.0]], [[4.0], [8.0]]])
    tensors = {"experts.down_proj": codes, "experts.down_proj_scale_inv": scales}
    folder = write(tmp_path, tensors, quantization_config={"quant_method": "fp8", "weight_block_size": [4, 4]})
    by_row = torch.tensor([[1, 1, 1, 1, 2, 2], [4, 4, 4, 4, 8, 8]])[..., None]
    assert torch.equal(WeightFolder(folder, torch.bfloat16).read("experts.down_proj"), codes.bfloat16() * by_row)


def int8(group):
    return {"quant_method": "compressed-tensors", "config_groups": {"0": {"weights": {"num_bits": 8} | group}}}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "quantised with gptq"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantised with awq"),
        ({"quantization_config": {"load_in_4bit": True}}, "quantised with bitsandbytes"),
        ({"quantization_config": {"quant_method": "next_years"}}, "quantised with next_years"),
        ({"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}, "ModelOpt's NVFP4"),
        ({"text_config": {"quantization_config": int8({"type": "int"})}}, "compressed-tensors' int8"),
        ({"quantization_config": int8({"type": "float"}) | {"transform_config": {"a": 1}}}, "rotations"),
        ({"quantization": {"bits": 4, "group_size": 64}}, "a method that its config does not name"),
    ],
)
def test_any_other_quantisation_is_refused_by_its_config(tmp_path, config, cause):
    with pytest.raises(MegaplugError, match=f"{cause}.*{REMEDY}"):
        WeightFolder(write(tmp_path, {UP: torch.zeros(4, 4)}, **config))


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({UP: torch.zeros(4, 4, dtype=torch.int8)}, "is stored as I8"),
        ({UP.replace("weight", "qweight"): torch.zeros(4, 4, dtype=torch.int32)}, "is stored as I32"),
        ({UP: torch.zeros(4, 4, dtype=torch.float8_e4m3fn)}, "has no scale"),
        ({UP: torch.zeros(8, 8, dtype=torch.float8_e4m3fn), f"{UP}_scale": torch.ones(2, 2)}, "declared block"),
        ({UP: torch.zeros(4, 4), f"{UP}_scale_inv": torch.ones(1, 1)}, "export that run again"),
    ],
)
def test_so_is_one_that_no_config_declares(tmp_path, tensors, cause):
    with pytest.raises(MegaplugError, match=f"{cause}.*{REMEDY}"):
        WeightFolder(write(tmp_path, tensors))


def test_plain_weights_under_a_config_that_still_says_fp8_are_read_as_they_are(tmp_path):
    folder = write(tmp_path, {UP: torch.ones(4, 4)}, quantization_config={"quant_method": "fp8"})
    assert torch.equal(WeightFolder(folder).read(UP), torch.ones(4, 4))


def cut_off(file):
    file.write_bytes(file.read_bytes()[:-9])


def lose_with_index(file):
    file.unlink()
    file.with_name(INDEX).unlink()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (Path.unlink, "is missing"),
        (lose_with_index, "is missing"),
        (cut_off, "is cut off"),
        (lambda file: file.write_text("version https://git-lfs.github.com/spec/v1\n"), "is cut off or damaged"),
        (lambda file: save_file({"other": torch.ones(1)}, file), "lacks"),
    ],
)
def test_a_damaged_shard_is_named(tmp_path, damage, message):
    damage(file := shard(write(tmp_path, {UP: torch.ones(4, 4), "model.norm.weight": torch.ones(4)})))
    with pytest.raises(MegaplugError, match=f"{file.name} {message}"):
        WeightFolder(tmp_path)


def test_check_and_train_refuse_before_anything_trains(megaplug, toy, short, tmp_path):
    base = toy("qwen3")
    cut_off(file := shard(base))
    checked = megaplug("check", *short(base))
    assert checked.status == 1 and f"{file} is cut off" in checked.stdout
    QUANTIZED["edit_json"](base / "config.json", quantization_config={"quant_method": "gptq"})
    data = SUPPORT.parents[1] / "plugins/qwen35/src/megaplug_qwen35/sample/sums.jsonl"
    assert REMEDY in megaplug("train", base, data, "--out", tmp_path / "run").error()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "kind", "lora"),
    [
        ("glm45", "block", True),  # Its multi-token prediction layer is quantised too, and only carried.
        ("llama", "compressed-channel", False),
        ("nemotron_h", "modelopt", True),
        ("gpt_oss", "mxfp4", True),
    ],
)
def test_it_trains_and_exports_as_its_plain_twin_does(megaplug, toy, short, tmp_path, family, kind, lora):
    release, twin = tmp_path / "release", tmp_path / "twin"
    megaplug.call(SUPPORT / "quantized_toys.py", "quantize", source=toy(family), folder=release, twin=twin, kind=kind)
    runs = [megaplug.train(*short(base, lora=lora)) for base in (release, twin)]
    assert runs[0].column("loss") == runs[1].column("loss") and runs[0].manifest["proof"]["status"] == "match"
    exports = [Path(megaplug("export", run.path, "--out", run.path / "hf", "--json").json()["out"]) for run in runs]
    ours, plain = (load_file(folder / "model.safetensors") for folder in exports)
    torch.testing.assert_close(ours, plain, rtol=0, atol=0)
    assert len({(folder / "config.json").read_text() for folder in exports}) == 1
    assert not (exports[0] / "hf_quant_config.json").exists()


def test_loading_reads_each_stack_of_experts_once_and_holds_one_layers(megaplug, toy, short, tmp_path):
    """Each of the two layers has two stacks."""
    spy = ("speedups=watch", "--plugin", SUPPORT / "stacks_spy.py")
    megaplug.train(*short(toy("gpt_oss"), lora=True), *spy, env={"STACKS": str(tmp_path / "counts")})
    assert (tmp_path / "counts").read_text().split() == ["0", "1", "0", "1"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda weight: None, "has no model.layers.1.mlp.down_proj.weight"),
        (lambda weight: weight[:, :-8].clone(), "has model.layers.1.mlp.down_proj.weight in another shape"),
        (lambda weight: weight * torch.nan, "layer 1, where both give NaN"),
    ],
    ids=["missing", "another shape", "NaN"],
)
def test_a_run_names_a_tensor_that_is_wrong(megaplug, toy, short, tmp_path, change, cause):
    base, name = toy("qwen3"), "model.layers.1.mlp.down_proj.weight"
    tensors = {key: tensor.clone() for key, tensor in load_file(base / "model.safetensors").items()}
    if (changed := change(tensors.pop(name))) is not None:
        tensors[name] = changed
    save_file(tensors, base / "model.safetensors", {"format": "pt"})
    error = megaplug("run", *short(base), "--out", tmp_path / "run").error()
    assert cause in error and "traceback" not in error


def test_small_tensors_share_a_bounded_mapping_and_each_read_gives_the_stored_values(tmp_path, monkeypatch):
    opened, open_file = [], weight_folder._open_file
    monkeypatch.setattr(weight_folder, "_open_file", lambda file: opened.append(file) or open_file(file))
    monkeypatch.setattr(weight_folder, "_SHARED_ELEMENTS", 32)
    weights = WeightFolder(write(tmp_path, {"large": torch.ones(5)} | {str(n): torch.ones(4) for n in range(9)}))
    opens = []
    for name in ["0", "large", *"1234567", "8", "8"]:
        assert weights.read(name).add_(1).eq(2).all()
        opens.append(len(opened))
    assert opens == [1, *[2] * 8, 3, 4]
