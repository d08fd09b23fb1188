"""What an export takes over from the model that the run started from: its licence, and its code."""

import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from huggingface_hub import metadata_load
from yaml import YAMLError

_LICENCE = re.compile(r"licen[cs]e|copying|notice|use_policy", re.IGNORECASE)
_BESIDE_WEIGHTS = ("generation_config.json", "*processor_config.json", "*.py")


def carry_model_files(source: str, folder: Path) -> None:
    for file in (file for pattern in _BESIDE_WEIGHTS for file in Path(source).glob(pattern) if file.is_file()):
        shutil.copyfile(file, folder / file.name)


def carry_licence_files(source: str, folder: Path) -> list[Path]:
    files = [file for file in Path(source).iterdir() if file.is_file() and _LICENCE.match(file.name)]
    return [shutil.copyfile(file, folder / file.name) for file in files]


def named_licence(source: str) -> dict[str, Any]:
    """Some models have no licence file, and only name theirs in the model card."""
    try:
        card = metadata_load(Path(source, "README.md")) or {}
    except (FileNotFoundError, ValueError, YAMLError):
        card = {}
    return {key: value for key, value in card.items() if str(key).startswith("license")}


def drop_missing_code(folder: Path) -> Iterator[str]:
    """With `trust_remote_code`, an `auto_map` whose file is absent fails where transformers' own class would load."""
    missing: set[str] = set()
    for file in sorted(folder.glob("*config.json")):
        try:
            config = json.loads(file.read_bytes())
            classes = dict(config["auto_map"])
        except (ValueError, TypeError, KeyError):
            continue
        absent = {name: modules for name, target in classes.items() if (modules := _absent(target, folder))}
        if absent:
            missing.update(*absent.values())
            config["auto_map"] = {name: target for name, target in classes.items() if name not in absent}
            if not config["auto_map"]:
                del config["auto_map"]
            file.write_text(json.dumps(config, indent=2) + "\n")
    if missing:
        yield f"It loads with transformers' own classes: the base model came without {', '.join(sorted(missing))}."


def _absent(target: str | list[str | None], folder: Path) -> set[str]:
    """A tokenizer names two classes, and REPOSITORY--module.Class names one on the hub."""
    classes = [each for each in (target if isinstance(target, list) else [target]) if each and "--" not in each]
    return {file for each in classes if not (folder / (file := f"{each.rpartition('.')[0]}.py")).exists()}
