"""The host's verbs. Each imports its work when it runs, so that help and listing stay instant."""

import json
import shlex
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from typing import Any

from core_hooks.api.records import Command
from core_hooks.cli import text
from core_hooks.registry.catalog import Catalog
from core_hooks.registry.discovery import discover
from core_hooks.registry.listing import CATEGORIES, describe_entries


def _json_flag(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON value")


def _print(arguments: Namespace, value: Any, as_text: Callable[[Any], str]) -> None:
    print(json.dumps(value, indent=2) if arguments.json else as_text(value))


def _recipe_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("recipe", metavar="RECIPE", help="a name from `megaplug list recipes`, or PLUGIN:NAME")
    parser.add_argument(
        "overrides",
        nargs="*",
        default=[],
        metavar="key=value",
        help="such as train.train_iters=20 or attention.gdn=fla",
    )
    parser.add_argument("--config", metavar="FILE", help="overrides as YAML; the command line wins over it")
    parser.add_argument("--nproc", type=int, metavar="N", help="ranks (default: the recipe's, as far as they fit)")


def _recipe_options(arguments: Namespace) -> dict[str, Any]:
    names = {"config": "config", "nproc": "nproc", "disable": "disable", "plugins": "plugin"}
    return {option: getattr(arguments, name) for option, name in names.items()}


def _configure_list(parser: ArgumentParser) -> None:
    parser.add_argument("category", nargs="?", help=f"{', '.join(CATEGORIES)} or plugins (default: all)")
    _json_flag(parser)


def _list(arguments: Namespace) -> None:
    catalog = Catalog(discover(arguments.disable, arguments.plugin))
    rows = describe_entries(catalog, arguments.category)
    _print(arguments, rows, text.listing if arguments.category else text.overview)
    if arguments.category not in (None, "plugins"):
        for plugin in catalog.plugins:
            if plugin.error:
                print(f"Plugin {plugin.label} did not load: {plugin.error}", file=sys.stderr)


def _configure_show(parser: ArgumentParser) -> None:
    _recipe_arguments(parser)
    _json_flag(parser)


def _show(arguments: Namespace) -> None:
    from core_hooks.verbs import show

    shown = show(arguments.recipe, arguments.overrides, **_recipe_options(arguments))
    for notice in shown["notices"]:
        print(notice, file=sys.stderr)
    _print(arguments, shown, text.as_yaml)


def _configure_run(parser: ArgumentParser) -> None:
    _recipe_arguments(parser)
    parser.add_argument("--out", required=True, metavar="DIR", help="the run folder")


def _run(arguments: Namespace) -> None:
    from core_hooks.verbs import run

    run(arguments.recipe, arguments.overrides, out=arguments.out, **_recipe_options(arguments))


def _configure_doctor(parser: ArgumentParser) -> None:
    parser.add_argument("--quick", action="store_true", help="do not try importing Bridge")
    _json_flag(parser)


def _doctor(arguments: Namespace) -> int:
    from core_hooks.verbs import doctor

    report = doctor(quick=arguments.quick, disable=arguments.disable, plugins=arguments.plugin)
    _print(arguments, report, text.diagnosis)
    return 1 if report["problems"] else 0


def _configure_setup(parser: ArgumentParser) -> None:
    device = parser.add_mutually_exclusive_group()
    device.add_argument("--gpu", action="store_true", default=None, help="add Transformer Engine even with no GPU here")
    device.add_argument("--cpu", action="store_false", default=None, dest="gpu", help="leave Transformer Engine out")
    parser.add_argument("--force", action="store_true", help="replace a stack that is already installed")
    parser.add_argument("--dry-run", action="store_true", help="print the commands and run none")


def _setup(arguments: Namespace) -> None:
    from core_hooks.verbs import setup

    commands = setup(gpu=arguments.gpu, force=arguments.force, dry_run=arguments.dry_run)
    for command in commands if arguments.dry_run else ():
        print(shlex.join(command))


COMMANDS = {
    name: Command(name=name, summary=summary, configure=configure, run=run)
    for name, summary, configure, run in [
        ("list", "List recipes, components and plugins", _configure_list, _list),
        ("show", "Print a recipe's final config, as on its own hardware", _configure_show, _show),
        ("run", "Train; the same command again resumes", _configure_run, _run),
        ("doctor", "Say what is installed and what is wrong", _configure_doctor, _doctor),
        ("setup", "Install the tested Megatron stack", _configure_setup, _setup),
    ]
}
