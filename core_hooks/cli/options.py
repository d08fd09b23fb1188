"""The flags that several verbs share, and how results are printed."""

import json
import sys
from argparse import SUPPRESS, ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

from core_hooks.cli import bridge_flags

_BARE_LORA = "--lora-of-default-rank"


def add_lora_flag(parser: ArgumentParser) -> None:
    """Its words must pass `with_bare_lora` first."""
    parser.add_argument("--lora", nargs="?", type=int, default=False, metavar="RANK", help="train LoRA adapters")
    parser.add_argument(_BARE_LORA, dest="lora", action="store_true", help=SUPPRESS)


def with_bare_lora(words: Sequence[str]) -> list[str]:
    """Only a number after --lora is its rank. argparse would take a file's name too."""
    return [
        _BARE_LORA if word == "--lora" and not after.isdecimal() else word for word, after in pairwise([*words, ""])
    ]


def json_flag(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON value")


def print_result(arguments: Namespace, value: Any, as_text: Callable[[Any], str]) -> None:
    print(json.dumps(value, indent=2) if arguments.json else as_text(value))


def configure_options(parser: ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="such as train.train_iters=20")
    parser.add_argument("--config", metavar="FILE", help="overrides as YAML; the command line wins over it")
    parser.add_argument("--nproc", type=int, metavar="N", help="ranks (default: the recipe's, as far as they fit)")
    json_flag(parser)


def options(arguments: Namespace) -> Any:
    names = {"config": "config", "nproc": "nproc", "disable": "disable", "plugins": "plugin"}
    return {option: getattr(arguments, name) for option, name in names.items()}


def configure_recipe(parser: ArgumentParser) -> None:
    parser.add_argument("recipe", nargs="?", metavar="RECIPE", help="a name, or a YAML file with a `recipe` key")
    configure_options(parser)
    bridge_flags.add_flags(parser)


def recipe_and_overrides(arguments: Namespace) -> tuple[str, list[str]]:
    """The recipe, which --config may name instead, and its overrides. With --recipe, the first word is one too."""
    words = [*filter(None, [arguments.recipe]), *arguments.overrides]
    recipe = arguments.recipe_flag or (words.pop(0) if words and "=" not in words[0] else "")
    return recipe, [*bridge_flags.as_overrides(arguments), *words]


def report_result(arguments: Namespace, result: dict[str, Any], as_text: Callable[[Any], str]) -> int:
    for notice in result.get("notices", ()):
        print(notice, file=sys.stderr)
    print_result(arguments, result, as_text)
    return 1 if result.get("problems") else 0
