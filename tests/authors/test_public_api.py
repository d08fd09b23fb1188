"""The public API can only grow. After adding to it, run this file to write public_api.txt anew, and document it."""

import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import pytest

import core_hooks
from core_hooks.api import hooks
from core_hooks.registry.discovery import HOOKS

PINNED = Path(__file__).with_name("public_api.txt")
PAGE = (Path(__file__).parents[2] / "docs/hooks.md").read_text()
MODULES = ["core_hooks", "core_hooks.verbs", "core_hooks.testing", "core_hooks.testing.fixtures", "core_hooks.script"]
MODULES.append("core_hooks.inference")

HOOK_VERSIONS = {
    1: (8, 70),
    2: (8, 71),
    3: (8, 74),
    4: (11, 87),
    5: (12, 111),
    6: (12, 115),
    7: (12, 120),
    8: (12, 125),
    9: (14, 141),
}
"""For each hook version, the number of hooks, and of fields in all the records. Add a line; never change one."""


def signature(function):
    def bare(parameter):
        default = Default("...") if callable(parameter.default) and parameter.default is not parameter.empty else None
        return parameter.replace(annotation=parameter.empty, default=default or parameter.default)

    return str(inspect.Signature([bare(each) for each in inspect.signature(function).parameters.values()]))


class Default(str):
    __repr__ = str.__str__


def describe(name, value):
    if inspect.isfunction(value):
        yield name + signature(value)
    elif not inspect.isclass(value):
        yield name
    elif issubclass(value, Exception):
        yield f"{name}: {value.__base__.__name__}"
    elif issubclass(value, dict):
        yield f"{name}: {', '.join(value.__annotations__)}"
    else:
        yield name + signature(value)
        for member, item in vars(value).items():
            is_field = member in getattr(value, "__dataclass_fields__", ())
            if not (member.startswith("_") or is_field) and isinstance(item, property | classmethod | type(describe)):
                yield from describe(f"{name}.{member}", getattr(item, "__func__", item))


def api():
    lines = [f"hook {name}{signature(getattr(hooks, name))} -> {record.__name__}" for name, record in HOOKS.items()]
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            lines += describe(f"{module.__name__}.{name}", getattr(module, name))
    return lines


def section(title):
    return re.search(rf"^#+ {title}\n(.*?)(?=^#|\Z)", PAGE, re.S | re.M)[1]


def first_cells(text):
    return re.findall(r"`(\w+)[^`]*`(\*?)", " ".join(re.findall(r"^\| (.*?) \|", text, re.M)))


def test_the_api_is_the_pinned_one():
    assert api() == PINNED.read_text().splitlines()


def test_a_new_hook_or_field_takes_a_new_hook_version():
    assert set(HOOKS) == {name for name in vars(hooks) if name.startswith("megaplug_")}
    fields = sum(len(dataclasses.fields(record)) for record in (*HOOKS.values(), core_hooks.PreparedData))
    assert HOOK_VERSIONS[core_hooks.HOOK_VERSION] == (len(HOOKS), fields)
    assert f"hook version {core_hooks.HOOK_VERSION}." in PAGE


@pytest.mark.parametrize("module", MODULES)
def test_the_reference_states_the_public_names(module):
    stated = re.search(rf"^\| `{re.escape(module)}` \| (.*) \|$", PAGE, re.M)[1]
    assert re.findall(r"`(\w+)`", stated) == sorted(importlib.import_module(module).__all__)


def test_the_reference_has_every_hook_and_check():
    assert dict(re.findall(r"^\| `(megaplug_\w+)` \| \[`(\w+)`", PAGE, re.M)) == {
        name: record.__name__ for name, record in HOOKS.items()
    }
    methods = {name for name in vars(importlib.import_module(MODULES[2]).Conformance) if not name.startswith("_")}
    assert {name for name, _ in first_cells(section("The conformance kit"))} == methods


@pytest.mark.parametrize("record", [*HOOKS.values(), core_hooks.PreparedData, core_hooks.FoundData])
def test_the_reference_has_every_field_and_marks_the_required(record):
    text = section(record.__name__) + section("Backends") * hasattr(record, "install")
    fields = [field for field in dataclasses.fields(record) if field.name not in ("name", "summary")]
    required = {
        field.name: "*" if field.default is field.default_factory is dataclasses.MISSING else "" for field in fields
    }
    assert dict(first_cells(text)) == required


if __name__ == "__main__":
    PINNED.write_text("\n".join(api()) + "\n")
