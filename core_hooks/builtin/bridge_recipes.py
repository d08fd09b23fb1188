"""Bridge's own recipes, found by reading its source, since importing it takes 15 seconds."""

import importlib.util
import os
import pkgutil
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, Literal

from core_hooks.api.hooks import hookimpl
from core_hooks.api.records import Recipe

_DEFINED = re.compile(rb"\n(?:def )?([a-z]\w*_config)(?:\(| = )")
_RENAMED = re.compile(rb"_config as ([a-z]\w*_config)\b")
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
    for module, file in _modules(str(folder), f"megatron.bridge.{folder.name}"):
        with open(file, "rb") as stream:  # noqa: PTH123 - pathlib is slow over hundreds of files
            source = stream.read()
        defined |= {name.decode(): module for name in _DEFINED.findall(source)}
        renamed |= {name.decode(): module for name in _RENAMED.findall(source)}
    return renamed | defined


def _modules(folder: str, package: str, *, top: bool = True) -> Iterator[tuple[str, str]]:
    """Each model family's modules and their files. The top level holds only helpers."""
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.is_dir() and entry.name != "__pycache__" and not (top and entry.name == "utils"):
            yield from _modules(entry.path, f"{package}.{entry.name}", top=False)
        elif not top and entry.name.endswith(".py"):
            yield f"{package}.{entry.name[:-3]}".removesuffix(".__init__"), entry.path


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
