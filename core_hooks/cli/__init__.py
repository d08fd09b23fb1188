"""Parse the `megaplug` command line, and run the verb that it names."""

import argparse
import os
import re
import sys
from collections.abc import Sequence

from core_hooks.api.errors import MegaplugError, suggest
from core_hooks.api.records import Command
from core_hooks.api.secrets import hide_secrets
from core_hooks.cli.commands import COMMANDS
from core_hooks.cli.options import attach_negative_weights, mark_lora_without_rank
from core_hooks.cli.train import SBATCH_TRAIN
from core_hooks.registry.catalog import Catalog
from core_hooks.registry.discovery import discover
from core_hooks.version import __version__


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return _dispatch(list(sys.argv[1:] if argv is None else argv))
    except MegaplugError as error:
        # A library or a plugin may have quoted a secret in the message, so each of its words is checked.
        words = re.split(r"(\s+)", str(error))
        print("error:", "".join(hide_secrets(words)), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nStopped.", file=sys.stderr)
        return 130
    except BrokenPipeError:
        # The reader has gone, as in `megaplug list | head`. Python's flush at exit must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0


def _dispatch(argv: list[str]) -> int:
    # These two flags are parsed first, wherever they stand: they decide which plugins load, and so which verbs exist.
    common = argparse.ArgumentParser(prog="megaplug", add_help=False, allow_abbrev=False)
    common.add_argument("--disable", action="append", default=[], metavar="PLUGIN", help="do not import this plugin")
    common.add_argument(
        "--plugin", action="append", default=[], metavar="FILE", help="also load this Python file as a plugin"
    )
    plugin_options, argv = common.parse_known_args(attach_negative_weights(argv))
    if argv == ["--version"]:
        print(f"megaplug {__version__}")
        return 0
    if argv[:2] == ["sbatch", "train"]:
        argv[:2] = [SBATCH_TRAIN.name]
    verb = argv[0] if argv else "--help"

    # Plugins are loaded here only if the verb is not one of the host's.
    host_commands = COMMANDS | {SBATCH_TRAIN.name: SBATCH_TRAIN}
    command = host_commands.get(verb)
    if command is None:
        catalog = Catalog(discover(plugin_options.disable, plugin_options.plugin))
        commands = dict(COMMANDS)
        for entry in catalog.entries(Command):
            if entry.record.name not in COMMANDS:
                commands[entry.record.name] = entry.record
        if "_ARGCOMPLETE" in os.environ:
            from core_hooks.cli.completion import complete

            complete(commands, catalog, common)
        if verb in ("-h", "--help", "help"):
            print(_overview(commands))
            return 0
        command = _find_plugin_command(verb, commands, catalog)

    parser = argparse.ArgumentParser(
        f"megaplug {verb}", description=command.summary, parents=[common], allow_abbrev=False
    )
    # A verb's flags may depend on which plugins load.
    parser.set_defaults(**vars(plugin_options))
    command.configure(parser)
    if verb in host_commands:
        # Overrides may stand on both sides of a flag. argparse allows that only in a parser without subcommands,
        # which a plugin's verb may have.
        arguments, unknown = parser.parse_known_intermixed_args(mark_lora_without_rank(argv[1:]), plugin_options)
    else:
        arguments, unknown = parser.parse_known_args(argv[1:], plugin_options)
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(hide_secrets(unknown))}")
    return command.run(arguments) or 0


def _find_plugin_command(verb: str, commands: dict[str, Command], catalog: Catalog) -> Command:
    if verb not in commands:
        if hint := suggest(verb, commands):
            raise MegaplugError(f"No command is named {verb!r}.{hint}")
        # A plugin that failed or is disabled may be the one with this verb. The catalog's own error then names it.
        if not any(plugin.error or plugin.disabled for plugin in catalog.plugins):
            raise MegaplugError(f"No command is named {verb!r}. See `megaplug --help`.")
    return catalog.find(Command, verb, "command").record


def _overview(commands: dict[str, Command]) -> str:
    verbs = "\n".join(f"  {name:<12}{command.summary}" for name, command in commands.items())
    return (
        "usage: megaplug COMMAND ... [--disable PLUGIN] [--plugin FILE]\n\n"
        f"Train with Megatron-Bridge, through plugins.\n\ncommands:\n{verbs}\n\n"
        "Run `megaplug COMMAND --help` for the arguments of a command."
    )
