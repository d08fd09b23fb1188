"""Declare the flags that several verbs share, and print the verbs' results."""

import json
import re
import sys
from argparse import SUPPRESS, ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from core_hooks.cli import bridge_flags

if TYPE_CHECKING:
    from core_hooks.verbs.options import Options

_LORA_WITHOUT_RANK = "--lora-of-default-rank"


def add_lora_flag(parser: ArgumentParser) -> None:
    """Add `--lora [RANK]`. The CLI arguments must go through `mark_lora_without_rank` before they are parsed."""
    parser.add_argument(
        "--lora",
        nargs="?",
        type=int,
        default=False,
        metavar="RANK",
        help="train LoRA adapters, optionally of this rank",
    )
    parser.add_argument(_LORA_WITHOUT_RANK, dest="lora", action="store_true", help=SUPPRESS)


def mark_lora_without_rank(argv: Sequence[str]) -> list[str]:
    """Swap a --lora that no number follows for a hidden flag, or argparse would take the next argument as its rank."""
    return [
        _LORA_WITHOUT_RANK if argument == "--lora" and not following.isdecimal() else argument
        for argument, following in pairwise([*argv, ""])
    ]


def attach_negative_weights(argv: Sequence[str]) -> list[str]:
    """Join a value such as -0.5*math to its flag, or argparse would take it for another flag."""
    words: list[str] = []
    for word in argv:
        if re.match(r"-[\d.][^*]*\*", word) and words and re.fullmatch(r"--[\w-]+", words[-1]):
            words[-1] += f"={word}"
        else:
            words.append(word)
    return words


def add_json_flag(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def add_recipe_options(parser: ArgumentParser) -> None:
    """Add the overrides and the flags of every verb that builds a recipe."""
    parser.add_argument(
        "overrides", nargs="*", default=[], metavar="key=value", help="config overrides, such as train.train_iters=20"
    )
    parser.add_argument("--config", metavar="FILE", help="a YAML file of overrides; the command line takes precedence")
    parser.add_argument(
        "--nproc", type=int, metavar="N", help="the number of ranks (default: the recipe's, as far as they fit)"
    )
    add_json_flag(parser)


def recipe_options(arguments: Namespace) -> "Options":
    """Return the keyword arguments that every verb with a recipe takes."""
    return {
        "config": arguments.config,
        "nproc": arguments.nproc,
        "disable": arguments.disable,
        "plugins": arguments.plugin,
    }


def configure_recipe(parser: ArgumentParser) -> None:
    parser.add_argument(
        "recipe", nargs="?", metavar="RECIPE", help="the name of a recipe, or a YAML file with a `recipe` key"
    )
    add_recipe_options(parser)
    bridge_flags.add_flags(parser)


def recipe_and_overrides(arguments: Namespace) -> tuple[str, list[str]]:
    """Return the recipe and its overrides. The recipe is "" if it is left to the --config file to name it."""
    # argparse takes the first positional argument as RECIPE, even if it is an override.
    positionals = [arguments.recipe] if arguments.recipe else []
    positionals += arguments.overrides
    if arguments.recipe_flag:
        recipe = arguments.recipe_flag
    elif positionals and "=" not in positionals[0]:
        recipe = positionals.pop(0)
    else:
        recipe = ""
    return recipe, [*bridge_flags.as_overrides(arguments), *positionals]


def print_result(arguments: Namespace, value: Any, as_text: Callable[[Any], str]) -> None:
    print(json.dumps(value, indent=2) if arguments.json else as_text(value))


def report_result(arguments: Namespace, result: dict[str, Any], as_text: Callable[[Any], str]) -> int:
    """Print the result after its notices, and return the exit status, which is 1 if it has problems."""
    for notice in result.get("notices", ()):
        print(notice, file=sys.stderr)
    print_result(arguments, result, as_text)
    return 1 if result.get("problems") else 0
