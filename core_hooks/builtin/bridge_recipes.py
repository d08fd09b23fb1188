"""Bridge's own recipes, found by reading its source, since importing it takes 15 seconds."""

import importlib.util
import pkgutil
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, Literal

from core_hooks import Recipe, hookimpl

_DEFINED = re.compile(r"\ndef ([a-z]\w*_config)\(")
_RENAMED = re.compile(r"_config as ([a-z]\w*_config)\b")
_HARDWARE = re.compile(r"_(\d+)gpu_(a100|h100|h200|g?b200|g?b300)_")
_COUNT = re.compile(r"_(\d+)gpu_")

LIBRARY_SUFFIX = ".library"
"""Reaches a library recipe whose name a benchmark has taken; most have no alias of their own."""


@hookimpl
def megaplug_recipes() -> Iterator[Recipe]:
    root = _bridge_folder()
    if root is None:
        return
    benchmarks = _scan(root / "perf_recipes")
    for name, module in benchmarks.items():
        yield _recipe(name, module, "benchmark", ())
    for name, module in _scan(root / "recipes").items():
        yield _recipe(name, module, "library", (name + LIBRARY_SUFFIX,) if name in benchmarks else ())


def _bridge_folder() -> Path | None:
    spec = importlib.util.find_spec("megatron")
    folders = [Path(location, "bridge") for location in (spec and spec.submodule_search_locations) or ()]
    return next((folder for folder in folders if folder.is_dir()), None)


def _scan(folder: Path) -> dict[str, str]:
    """Map each recipe's name to a module that has it, preferring the one that defines it."""
    defined: dict[str, str] = {}
    renamed: dict[str, str] = {}
    for family in sorted(folder.glob("[a-z]*/")):
        if family.name == "utils":
            continue
        for file in sorted(family.rglob("*.py")):
            source = file.read_text(encoding="utf-8")
            parts = file.with_suffix("").parts[len(folder.parts) - 1 :]
            module = ".".join(["megatron.bridge", *parts]).removesuffix(".__init__")
            defined |= dict.fromkeys(_DEFINED.findall(source), module)
            renamed |= dict.fromkeys(_RENAMED.findall(source), module)
    return renamed | defined


def _recipe(name: str, module: str, tier: Literal["library", "benchmark"], aliases: tuple[str, ...]) -> Recipe:
    card, count = _HARDWARE.search(name), _COUNT.search(name)
    return Recipe(
        name=name,
        aliases=aliases,
        tier=tier,
        task="peft" if re.search("peft|lora", name) else "sft" if re.search("sft|finetune|dpo", name) else "pretrain",
        hardware=f"{card[2] if card else 'h100'}:{count[1] if count else 8}",
        build=partial(_build, f"{module}:{name}"),
    )


def _build(target: str, defaults: Any) -> Any:
    return pkgutil.resolve_name(target)()
