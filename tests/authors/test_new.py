"""What `megaplug new` writes, and what it refuses. test_tutorial.py installs the result and trains it."""

import ast
import json
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from core_hooks import MegaplugError
from core_hooks.cli import main
from core_hooks.registry.discovery import HOOKS, discover
from core_hooks.verbs import new


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "plugin"),
    [("acme", "acme"), ("My-Lab2", "my_lab2"), ("megaplug-acme", "acme"), ("class", "class"), ("x" * 40, "x" * 40)],
)
def test_it_declares_a_record_for_every_hook(name, plugin):
    assert new(name)["plugin"] == plugin
    project = tomllib.loads(Path(name, "pyproject.toml").read_text())["project"]
    assert project["name"] == f"megaplug-{plugin.replace('_', '-')}"
    assert project["entry-points"] == {"megaplug": {plugin: f"megaplug_{plugin}.plugin"}}
    for file in Path(name).rglob("*.py"):
        ast.parse(file.read_text())
    loaded = discover(files=[f"{name}/src/megaplug_{plugin}/plugin.py"])[-1]
    assert loaded.error is None
    assert {type(record) for record in loaded.records} == set(HOOKS.values())


def test_it_passes_this_projects_lint():
    new("acme")
    ruff = [sys.executable, "-m", "ruff", "--config", Path(__file__).parents[2] / "pyproject.toml"]
    for words in (["check", "acme"], ["format", "--check", "acme"]):
        done = subprocess.run([*ruff, *words, "--no-cache"], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(
    "name",
    [
        "",
        "2fast",
        "a b",
        "a.b",
        "../up",
        "a/b",
        'a"b',
        "$(id)",
        "${plugin}",
        "a\n",
        "café",
        "\u212a",
        "a--b",
        "a_",
        "x" * 41,
    ],
)
def test_a_name_that_would_not_stay_text_is_refused(tmp_path, name):
    with pytest.raises(MegaplugError, match="cannot name a plugin"):
        new(name)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["builtin", "bridge", "cpu", "megaplug-parquet-blend"])
def test_a_name_whose_install_would_replace_a_plugin_is_refused(name):
    with pytest.raises(MegaplugError, match="already installed"):
        new(name)


def test_the_folder_stays_text_in_the_next_steps(tmp_path, capsys):
    folder = "it's $HOME; `id`/a b"
    assert main(["new", "acme", "--out", folder]) == 0
    assert shlex.split(capsys.readouterr().out.splitlines()[1]) == ["cd", str(tmp_path / folder)]
    assert Path(folder, "README.md").exists()


def test_json_lists_what_was_written_into_an_empty_folder(tmp_path, capsys):
    assert main(["new", "acme", "--out", ".", "--json"]) == 0
    written = {str(file.relative_to(tmp_path)) for file in tmp_path.rglob("*") if file.is_file()}
    assert set(json.loads(capsys.readouterr().out)["files"]) == written


@pytest.mark.parametrize("file", ["acme", "acme/notes.txt"])
def test_nothing_is_overwritten(tmp_path, file):
    Path(file).parent.mkdir(exist_ok=True)
    Path(file).write_text("mine")
    with pytest.raises(MegaplugError, match="exists and is no empty folder"):
        new("acme")
    assert [each.read_text() for each in tmp_path.rglob("*") if each.is_file()] == ["mine"]


def test_a_full_disk_leaves_no_half_of_a_package(tmp_path, monkeypatch):
    write = Path.write_text

    def failing(file, *text, **options):
        write(file, *text, **options)
        if file.name == "model.py":
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_text", failing)
    with pytest.raises(MegaplugError, match="No space left on device"):
        new("acme", out="deep/er")
    assert not any(tmp_path.iterdir())
