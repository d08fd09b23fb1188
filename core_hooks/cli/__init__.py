"""The `megaplug` command."""

import argparse
import os
import re
import sys
from collections.abc import Sequence

from core_hooks.api.errors import MegaplugError, suggest
from core_hooks.api.records import Command
from core_hooks.api.secrets import hide_secrets
from core_hooks.cli.commands import COMMANDS
from core_hooks.cli.options import with_bare_lora
from core_hooks.cli.train import SBATCH_TRAIN
from core_hooks.registry.catalog import Catalog
from core_hooks.registry.discovery import discover
from core_hooks.version import __version__


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return _dispatch(list(sys.argv[1:] if argv is None else argv))
    except MegaplugError as error:
        # Word by word, for whatever a library or a plugin has quoted.
        print("error:", "".join(hide_secrets(re.split(r"(\s+)", str(error)))), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nStopped.", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as in `megaplug list | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0


def _dispatch(words: list[str]) -> int:
    # These two decide which plugins load, and so which verbs exist. They may stand anywhere.
    common = argparse.ArgumentParser(prog="megaplug", add_help=False, allow_abbrev=False)
    common.add_argument("--disable", action="append", default=[], metavar="PLUGIN", help="never import this plugin")
    common.add_argument("--plugin", action="append", default=[], metavar="FILE", help="also load this Python file")
    options, words = common.parse_known_args(words)
    if words == ["--version"]:
        print(f"megaplug {__version__}")
        return 0
    if words[:2] == ["sbatch", "train"]:
        words[:2] = [SBATCH_TRAIN.name]
    verb = words[0] if words else "--help"
    own = COMMANDS | {SBATCH_TRAIN.name: SBATCH_TRAIN}
    command = own.get(verb)
    if command is None:
        catalog = Catalog(discover(options.disable, options.plugin))
        commands = COMMANDS | {entry.record.name: entry.record for entry in catalog.entries(Command)} | COMMANDS
        if "_ARGCOMPLETE" in os.environ:
            from core_hooks.cli.completion import complete

            complete(commands, catalog, common)
        if verb in ("-h", "--help", "help"):
            print(_overview(commands))
            return 0
        if verb not in commands and (hint := suggest(verb, commands)):
            raise MegaplugError(f"No command is named {verb!r}.{hint}")
        if verb not in commands and not any(plugin.error or plugin.disabled for plugin in catalog.plugins):
            raise MegaplugError(f"No command is named {verb!r}. See `megaplug --help`.")
        command = catalog.find(Command, verb, "command").record
    parser = argparse.ArgumentParser(
        f"megaplug {verb}", description=command.summary, parents=[common], allow_abbrev=False
    )
    command.configure(parser)
    # Overrides may stand on both sides of a flag, which argparse allows only without subcommands.
    parse = parser.parse_known_intermixed_args if verb in own else parser.parse_known_args
    arguments, unknown = parse(with_bare_lora(words[1:]) if verb in own else words[1:], options)
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(hide_secrets(unknown))}")
    return command.run(arguments) or 0


def _overview(commands: dict[str, Command]) -> str:
    verbs = "\n".join(f"  {name:<12}{command.summary}" for name, command in commands.items())
    return (
        "usage: megaplug COMMAND ... [--disable PLUGIN] [--plugin FILE]\n\n"
        f"Train with Megatron-Bridge, through plugins.\n\ncommands:\n{verbs}\n\n"
        "`megaplug COMMAND --help` explains one."
    )
