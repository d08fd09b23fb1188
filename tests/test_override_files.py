"""Reading `--config FILE`."""

from pathlib import Path

import pytest

from core_hooks import MegaplugError
from core_hooks.request.overrides import read_overrides
from core_hooks.request.request import Request

INPUTS = Path(__file__).parent / "config_files"
TEXT = "# café\ntrain:\n  train_iters: 20\noptimizer.lr: 1e-4\nlogger: {wandb_exp_name: naïve}\n"
VALUES = {"train.train_iters": 20, "optimizer.lr": 1e-4, "logger.wandb_exp_name": "naïve"}


@pytest.fixture
def read(tmp_path):
    def values(content):
        file = tmp_path / "run.yaml"
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return {each.key: each.parsed() for each in read_overrides([], [file])[0]}

    return values


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_nested_and_dotted_keys_as_editors_save_them(read, encoding, newline):
    assert read(TEXT.replace("\n", newline).encode(encoding)) == VALUES


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("2026-01-01", "2026-01-01"),
        ("010", 10),
        ("1:30", "1:30"),
        ("1_000", 1000),
        ("1.5e3", 1500.0),
        ("1.2.3e4", "1.2.3e4"),
        ("no", False),
        ("null", None),
        ("[[a, b], [3, 1]]", [["a", "b"], [3, 1]]),
        ("$HOME/$(date)", "$HOME/$(date)"),
        ("\\${HOME}", "${HOME}"),
        ("=", "="),
    ],
)
def test_a_value_is_what_it_looks_like(read, text, value):
    assert read(f"key: {text}") == {"key": value}


def test_an_empty_file_overrides_nothing_and_says_so(read, tmp_path):
    assert read("# nothing yet\n") == {}
    assert read_overrides([], [tmp_path / "run.yaml"])[1] == [f"{tmp_path}/run.yaml sets nothing."]


def test_anchors_and_merges(read):
    assert read("a: &base {x: 1, y: 2}\nb: {<<: *base, y: 3}") == {"a.x": 1, "a.y": 2, "b.x": 1, "b.y": 3}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a: 1\nb: 2\na: 3", "line 3: a is set twice"),
        ("objective: a\nobjective: {b: 1}", "write its fields as objective.FIELD"),
        ("a: {b: 1}\na.b: 2", "a.b is set twice"),
        ("a:\n\tb: 1", "line 2 is not valid YAML"),
        ("- a=1", "must map fields to values"),
        ("train.train_iters=20", "must map fields to values"),
        ("a: 1\n---\nb: 2", "is not valid YAML"),
        ("a: !!python/name:os.getcwd ''", "is not valid YAML"),
        ("a: &loop {b: *loop}", "contains itself"),
        (TEXT.encode("cp1252"), "Save it as UTF-8"),
        ((INPUTS / "bad_tag.yaml").read_bytes(), "line 1 is not valid YAML: the value is no !!int"),
        ("a: 1\nb: !!bool maybe", "line 2 is not valid YAML: the value is no !!bool"),
        ("a: !!float ''", "the value is no !!float"),
        ("a: !!int [1]", "line 1 is not valid YAML"),
        ("a: !!binary aGk=", "line 1 is not valid YAML"),
        ('a: 1\nb: "\\U99999999"', "line 2 is not valid YAML"),
        ("? [a, b]\n: 1", "line 1 is not valid YAML"),
        ("a: ${HOME}/data", r"has a \$\{...\}, which nothing would fill in"),
        ("a: [[x, '${oc.env:B}'], [1, 2]]", "which nothing would fill in"),
    ],
)
def test_a_bad_file_names_the_cause(read, content, message):
    with pytest.raises(MegaplugError, match=message):
        read(content)


MERGES = "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(60))
TOO_LARGE = {
    "aliases of lists": ((INPUTS / "aliases.yaml").read_bytes(), "line 1: with its aliases written out.* 2 MB"),
    "merges": (MERGES, "limit of"),
    "aliases of a long text": (f"a: &a {'x' * 10_000}\nb: [{'*a, ' * 200}]", "line 2: with its aliases.* 2 MB"),
    "bytes": ("#" * 2_000_001, "over the limit of 2 MB"),
    "brackets": (f"a: {'[' * 33}{']' * 33}", "line 1: this is nested beyond the limit of 32 levels"),
    "indents": ("".join(f"{' ' * n}a:\n" for n in range(600)), "nested beyond the limit of 32 levels"),
    "settings": ("".join(f"a{n}: 1\n" for n in range(2001)), "over the limit of 2,000 settings"),
}


@pytest.mark.parametrize("case", TOO_LARGE)
def test_a_file_beyond_a_limit_is_refused_with_that_limit(read, case):
    content, message = TOO_LARGE[case]
    with pytest.raises(MegaplugError, match=message):
        read(content)


def test_aliases_within_the_limit_are_written_out(read):
    assert read(f"a: &a {'x' * 10_000}\nb: [{'*a, ' * 190}]")["b"] == ["x" * 10_000] * 190


def test_keys_are_text(read):
    assert read("env_vars: {ON: a, 007: b, 7: c}") == {"env_vars.ON": "a", "env_vars.007": "b", "env_vars.7": "c"}


def test_a_missing_file(tmp_path):
    with pytest.raises(MegaplugError, match=r"Cannot read .*absent\.yaml: No such file"):
        read_overrides([], [tmp_path / "absent.yaml"])


def test_a_file_that_names_its_recipe_holds_a_whole_job(megaplug, tmp_path):
    tiny, job, bare = "qwen35_tiny_sft_thd_config", tmp_path / "my job.YML", tmp_path / "bare.yaml"
    job.write_text(f"recipe: {tiny}\npeft: lora\npeft.dim: 4\n")
    shown = megaplug.show(job, "peft.alpha=8")
    assert (shown["recipe"], shown["config"]["peft"]["dim"], shown["config"]["peft"]["alpha"]) == (tiny, 4, 8)
    assert Request.create("", [], config=job).recipe_name == tiny
    other = Request.create("hf_sft_config", [], config=job)
    assert other.recipe_name == "hf_sft_config" and "hf_sft_config replaces recipe" in other.notices[0]
    assert "runs/my job" in megaplug("sbatch", job).stdout and str(job) in megaplug("sbatch", "--config", job).stdout
    bare.write_text("peft: lora\n")
    assert "Add a line `recipe: NAME`" in megaplug("show", bare).error()
    assert "Name a recipe first" in megaplug("show", "peft=lora").error()
