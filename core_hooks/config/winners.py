"""Name the setting that made Bridge overwrite an override.

Bridge and Core derive fields in hundreds of places. A table of them would rot, so the resolving is
run again under a line tracer, and the names are read from the statement that did it.
"""

import ast
import linecache
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from core_hooks.config.tree import plain, read, snapshot

# These sections copy their fields, by name, into the others.
_COPYING_SECTIONS = ("mixed_precision", "comm_overlap")


def find_winner(config: Any, key: str, resolve: Callable[[Any], None]) -> str:
    """Call `resolve(config)`, and name what changed the field `key`."""
    keys = list(snapshot(config))
    place = _line_that_changes(config, key, resolve)
    if place is None:
        return "Bridge"
    file, line, function = place
    name = key.rpartition(".")[2]
    if (section := Path(file).stem) in _COPYING_SECTIONS:
        return f"{section}.{name}" if f"{section}.{name}" in keys and not key.startswith(section) else section
    inputs = set(_names_read(file, line))
    winners = [other for other in keys if other != key and other.rpartition(".")[2] in inputs]
    # Prefer the override's own section where several have a field of that name.
    own = {other.rpartition(".")[2] for other in winners if other.split(".")[0] == key.split(".")[0]}
    winners = [
        other for other in winners if other.split(".")[0] == key.split(".")[0] or other.split(".")[-1] not in own
    ]
    if not winners:
        return f"Bridge, in {function},"
    return ", with ".join(f"{other}={plain(read(config, other))}" for other in winners[:4]) + ("," * (len(winners) > 1))


def _line_that_changes(config: Any, key: str, resolve: Callable[[Any], None]) -> tuple[str, int, str] | None:
    wanted = plain(read(config, key))
    previous: tuple[str, int, str] | None = None
    found: list[tuple[str, int, str] | None] = []

    def trace(frame: FrameType, event: str, argument: Any) -> Any:
        nonlocal previous
        code = frame.f_code
        if found or "megatron" not in code.co_filename or code.co_name in ("<module>", "__setattr__", "__getattr__"):
            return None
        if plain(read(config, key)) != wanted:
            found.append(previous)
        # After a return, the statement in progress is the caller's.
        current = frame.f_back if event == "return" and frame.f_back else frame
        previous = current.f_code.co_filename, current.f_lineno, current.f_code.co_qualname
        return trace

    outer = sys.gettrace()
    sys.settrace(trace)
    try:
        resolve(config)
    finally:
        sys.settrace(outer)
    return found[0] if found else None


def _names_read(file: str, line: int) -> Iterator[str]:
    """Attribute names in the assignment at `line` and in the conditions around it, through local variables."""
    around: list[ast.stmt] = [
        node
        for node in ast.walk(ast.parse("".join(linecache.getlines(file))))
        if isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or 0)
    ]
    function = next((node for node in reversed(around) if isinstance(node, ast.FunctionDef)), None)
    variables = {
        target.id: node.value
        for node in (ast.walk(function) if function else ())
        if isinstance(node, ast.Assign) and node.lineno < line
        for target in node.targets
        if isinstance(target, ast.Name)
    }
    pending = [node.test for node in around if isinstance(node, ast.If)]
    pending += [node.value for node in around if isinstance(node, ast.Assign)]
    while pending:
        for node in ast.walk(pending.pop()):
            if isinstance(node, ast.Attribute):
                yield node.attr
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                yield node.value
            elif isinstance(node, ast.Name) and node.id in variables:
                pending.append(variables.pop(node.id))
