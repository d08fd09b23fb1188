"""The host's verbs. Each imports its work when it runs, so that help and listing stay instant."""

import json
import shlex
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from core_hooks.api.errors import MegaplugError
from core_hooks.api.records import Command
from core_hooks.cli import bridge_flags, text
from core_hooks.registry.catalog import Catalog
from core_hooks.registry.discovery import discover
from core_hooks.registry.listing import CATEGORIES, describe_entries


def _json_flag(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON value")


def _print(arguments: Namespace, value: Any, as_text: Callable[[Any], str]) -> None:
    print(json.dumps(value, indent=2) if arguments.json else as_text(value))


def _configure_options(parser: ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="such as train.train_iters=20")
    parser.add_argument("--config", metavar="FILE", help="overrides as YAML; the command line wins over it")
    parser.add_argument("--nproc", type=int, metavar="N", help="ranks (default: the recipe's, as far as they fit)")
    _json_flag(parser)


def _options(arguments: Namespace) -> Any:
    names = {"config": "config", "nproc": "nproc", "disable": "disable", "plugins": "plugin"}
    return {option: getattr(arguments, name) for option, name in names.items()}


def _configure_recipe(parser: ArgumentParser) -> None:
    parser.add_argument("recipe", nargs="?", metavar="RECIPE", help="from `megaplug list recipes`, or PLUGIN:NAME")
    _configure_options(parser)
    bridge_flags.add_flags(parser)


def _recipe(arguments: Namespace) -> tuple[str, list[str]]:
    """The recipe and its overrides. With --recipe, the first word is an override too."""
    words = [*filter(None, [arguments.recipe]), *arguments.overrides]
    if not arguments.recipe_flag and (not words or "=" in words[0]):
        raise MegaplugError("Name a recipe first. `megaplug list recipes` shows them.")
    return arguments.recipe_flag or words.pop(0), [*bridge_flags.as_overrides(arguments), *words]


def _report(arguments: Namespace, result: dict[str, Any], as_text: Callable[[Any], str]) -> int:
    for notice in result.get("notices", ()):
        print(notice, file=sys.stderr)
    _print(arguments, result, as_text)
    return 1 if result.get("problems") else 0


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


def _show(arguments: Namespace) -> int:
    from core_hooks.verbs import show

    return _report(arguments, show(*_recipe(arguments), **_options(arguments)), text.as_yaml)


def _configure_diff(parser: ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="a recipe")
    parser.add_argument("b", metavar="B", help="another; overrides apply to both")
    _configure_options(parser)


def _diff(arguments: Namespace) -> int:
    from core_hooks.verbs import diff

    return _report(
        arguments, diff(arguments.a, arguments.b, arguments.overrides, **_options(arguments)), text.differences
    )


def _configure_check(parser: ArgumentParser) -> None:
    _configure_recipe(parser)
    parser.add_argument("--on", metavar="GPU:COUNT", help="such as h100:8 (default: this machine)")


def _check(arguments: Namespace) -> int:
    from core_hooks.verbs import check

    return _report(arguments, check(*_recipe(arguments), on=arguments.on, **_options(arguments)), text.verdict)


def _rehearse(arguments: Namespace) -> int:
    from core_hooks.verbs import rehearse

    return _report(arguments, rehearse(*_recipe(arguments), **_options(arguments)), text.rehearsal)


def _configure_run(parser: ArgumentParser) -> None:
    _configure_recipe(parser)
    parser.add_argument("--out", metavar="DIR", help="the run folder (default: runs/RECIPE)")
    parser.add_argument("--keep", type=int, metavar="N", help="keep the latest N checkpoints, and the best")
    parser.add_argument("--allow-changes", action="store_true", help="resume although convergence settings changed")
    parser.add_argument("--tensorboard", action="store_true", help="also log to DIR/tensorboard")
    parser.add_argument("--wandb", metavar="PROJECT", help="also log to that Weights & Biases project")
    parser.add_argument("--ignore-memory", action="store_true", help="start even if the estimate says it cannot fit")
    parser.add_argument("--dry-run", action="store_true", help="as `megaplug show`: print the config, train nothing")


def _training(arguments: Namespace) -> tuple[str, list[str], str]:
    """The recipe, its overrides with those that flags stand for, and the run folder."""
    recipe, overrides = _recipe(arguments)
    out = arguments.out or f"runs/{recipe.rpartition(':')[2]}"
    folder = Path(out).expanduser().absolute()
    texts: dict[str, Any] = {}
    if arguments.tensorboard:
        texts["tensorboard_dir"] = folder / "tensorboard"
    if arguments.wandb:
        texts |= {"wandb_project": arguments.wandb, "wandb_exp_name": folder.name, "wandb_save_dir": folder}
    flags = [f"logger.{key}={bridge_flags.quoted(str(value))}" for key, value in texts.items()]
    if arguments.keep is not None:
        if arguments.keep < 1:
            raise MegaplugError(f"--keep must be at least 1, not {arguments.keep}.")
        flags.append(f"checkpoint.most_recent_k={arguments.keep}")
    return recipe, [*flags, *overrides], out


def _run(arguments: Namespace) -> int:
    from core_hooks.verbs import run

    if arguments.dry_run:
        return _show(arguments)
    recipe, overrides, out = _training(arguments)
    flags = {"ignore_memory": arguments.ignore_memory, "allow_changes": arguments.allow_changes}
    run(recipe, overrides, out=out, **flags, **_options(arguments))
    if arguments.json:
        print(json.dumps({"out": out}))
    return 0


def _configure_doctor(parser: ArgumentParser) -> None:
    parser.add_argument("--quick", action="store_true", help="do not try importing Bridge")
    _json_flag(parser)


def _doctor(arguments: Namespace) -> int:
    from core_hooks.verbs import doctor

    report = doctor(quick=arguments.quick, disable=arguments.disable, plugins=arguments.plugin)
    return _report(arguments, report, text.diagnosis)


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
        ("show", "Print a recipe's final config, as on its own hardware", _configure_recipe, _show),
        ("diff", "Compare two recipes, convergence and execution apart", _configure_diff, _diff),
        ("check", "Say whether a recipe will run here, or on other hardware", _configure_check, _check),
        ("rehearse", "Train a toy on CPU ranks in the recipe's real layout", _configure_recipe, _rehearse),
        ("run", "Train; the same command again resumes", _configure_run, _run),
        ("doctor", "Say what is installed and what is wrong", _configure_doctor, _doctor),
        ("setup", "Install the tested Megatron stack", _configure_setup, _setup),
    ]
}
