"""The host's verbs. Each imports its work when it runs, so that help and listing stay instant."""

import shlex
import sys
from argparse import ArgumentParser, Namespace

from core_hooks.api.records import Command
from core_hooks.cli import runs, text, train
from core_hooks.cli.options import (
    add_lora_flag,
    configure_options,
    configure_recipe,
    json_flag,
    options,
    print_result,
    recipe_and_overrides,
    report_result,
)
from core_hooks.registry.catalog import Catalog
from core_hooks.registry.discovery import discover
from core_hooks.registry.listing import CATEGORIES, describe_entries


def _configure_list(parser: ArgumentParser) -> None:
    parser.add_argument("category", nargs="?", help=f"{', '.join(CATEGORIES)} or plugins (default: all)")
    json_flag(parser)


def _list(arguments: Namespace) -> None:
    catalog = Catalog(discover(arguments.disable, arguments.plugin))
    rows = describe_entries(catalog, arguments.category)
    print_result(arguments, rows, text.listing if arguments.category else text.overview)
    if arguments.category not in (None, "plugins"):
        for plugin in catalog.plugins:
            if plugin.error:
                print(f"Plugin {plugin.label} did not load: {plugin.error}", file=sys.stderr)


def _show(arguments: Namespace) -> int:
    from core_hooks.verbs import show

    return report_result(arguments, show(*recipe_and_overrides(arguments), **options(arguments)), text.as_yaml)


def _configure_diff(parser: ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="a recipe")
    parser.add_argument("b", metavar="B", help="another; overrides apply to both")
    configure_options(parser)


def _diff(arguments: Namespace) -> int:
    from core_hooks.verbs import diff

    return report_result(
        arguments, diff(arguments.a, arguments.b, arguments.overrides, **options(arguments)), text.differences
    )


def _configure_check(parser: ArgumentParser) -> None:
    configure_recipe(parser)
    parser.add_argument("--on", metavar="GPU:COUNT", help="such as h100:8 (default: this machine)")


def _check(arguments: Namespace) -> int:
    from core_hooks.verbs import check

    return report_result(
        arguments, check(*recipe_and_overrides(arguments), on=arguments.on, **options(arguments)), text.verdict
    )


def _configure_plan(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub name, a folder, a model's name or a recipe")
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="what is set is not searched")
    parser.add_argument("--on", metavar="GPU:COUNT", help="such as h100:8 (default: this machine)")
    parser.add_argument("--seq-length", type=int, metavar="N", help="the tokens of a row (default: the recipe's)")
    add_lora_flag(parser)
    json_flag(parser)


def _plan(arguments: Namespace) -> None:
    from core_hooks.verbs import plan

    given = {name: getattr(arguments, name) for name in ("on", "seq_length", "lora", "disable")}
    result = plan(arguments.model, arguments.overrides, plugins=arguments.plugin, **given)
    print_result(arguments, result["plans"], lambda _: text.plans(result))
    for notice in result["notices"]:
        print(notice, file=sys.stderr)


def _rehearse(arguments: Namespace) -> int:
    from core_hooks.verbs import rehearse

    return report_result(arguments, rehearse(*recipe_and_overrides(arguments), **options(arguments)), text.rehearsal)


def _compile(arguments: Namespace) -> int:
    from core_hooks import verbs

    return report_result(
        arguments, verbs.compile(*recipe_and_overrides(arguments), **options(arguments)), text.compiled
    )


def _configure_doctor(parser: ArgumentParser) -> None:
    parser.add_argument("--quick", action="store_true", help="do not try importing Bridge")
    json_flag(parser)


def _doctor(arguments: Namespace) -> int:
    from core_hooks.verbs import doctor

    report = doctor(quick=arguments.quick, disable=arguments.disable, plugins=arguments.plugin)
    return report_result(arguments, report, text.diagnosis)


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


def _configure_new(parser: ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="such as my_plugin")
    parser.add_argument("--out", metavar="DIR", help="a new or empty folder (default: NAME)")
    json_flag(parser)


def _new(arguments: Namespace) -> None:
    from core_hooks.scaffold.new import new, next_steps

    print_result(arguments, new(arguments.name, out=arguments.out), next_steps)


def _configure_completion(parser: ArgumentParser) -> None:
    parser.add_argument("shell", choices=("bash", "zsh", "fish"))
    parser.epilog = 'Put this in the shell\'s start-up file: eval "$(megaplug completion bash)"'


def _completion(arguments: Namespace) -> None:
    from core_hooks.verbs import completion

    print(completion(arguments.shell))


COMMANDS = {
    name: Command(name=name, summary=summary, configure=configure, run=run)
    for name, summary, configure, run in [
        ("train", "From a model and your data to a tuned model, in one command", train.configure_train, train.train),
        ("generate", "Show what a run or an exported model answers", train.configure_generate, train.generate),
        ("list", "List recipes, components and plugins", _configure_list, _list),
        ("show", "Print a recipe's final config, as on its own hardware", configure_recipe, _show),
        ("diff", "Compare two recipes, convergence and execution apart", _configure_diff, _diff),
        ("plan", "Find the fastest layouts in which a model fits your GPUs", _configure_plan, _plan),
        ("check", "Say whether a recipe will run here, or on other hardware", _configure_check, _check),
        ("rehearse", "Train a toy on CPU ranks in the recipe's real layout", configure_recipe, _rehearse),
        ("compile", "Fill this machine's caches with a recipe's kernels", configure_recipe, _compile),
        ("run", "Train a recipe; the same command again resumes", runs.configure_run, runs.run),
        ("sbatch", "Print a Slurm script for a run on several nodes", runs.configure_sbatch, runs.sbatch),
        ("report", "Plot loss, throughput and the blend, as HTML or PNG", runs.configure_report, runs.report),
        ("export", "Write a run's weights as a Hugging Face folder", runs.configure_export, runs.export),
        ("doctor", "Say what is installed and what is wrong", _configure_doctor, _doctor),
        ("setup", "Install the tested Megatron stack", _configure_setup, _setup),
        ("new", "Write a plugin package with an example of each hook", _configure_new, _new),
        ("completion", "Print the shell code for tab completion", _configure_completion, _completion),
    ]
}
