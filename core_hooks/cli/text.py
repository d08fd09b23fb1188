"""The verbs' results as text for people."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from core_hooks.registry.discovery import BRIDGE

type Row = dict[str, Any]


def table(rows: Sequence[Sequence[str]], indent: str = "") -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def listing(rows: Sequence[Row], indent: str = "") -> str:
    return table([_cells(row) for row in rows], indent)


def overview(rows: Sequence[Row]) -> str:
    """All categories, with Bridge's hundreds of recipes as a count."""
    sections = []
    for category, group in groupby(rows, lambda row: row["category"]):
        members = list(group)
        shown = [row for row in members if category != "recipes" or row["plugin"] != BRIDGE]
        lines = [f"{category}:", listing(shown, "  ")]
        if hidden := len(members) - len(shown):
            lines.append(f"  and {hidden} of Bridge's own: see `megaplug list recipes`")
        sections.append("\n".join(filter(None, lines)))
    return "\n\n".join(sections)


def _cells(row: Row) -> list[str]:
    match row["category"]:
        case "plugins":
            state = f"ERROR: {row['error']}" if row["error"] else "disabled" if row["disabled"] else ""
            return [row["name"], f"{row['distribution']} {row['version']}" if row["distribution"] else "file", state]
        case "recipes":
            aliases = f"(also {', '.join(row['aliases'])})" if row["aliases"] else ""
            notes = " ".join(filter(None, ["[benchmark]" * (row["tier"] == "benchmark"), row["summary"], aliases]))
            return [row["name"], row["plugin"], row["hardware"], notes]
        case "attention":
            return [f"attention.{row['kind']}={row['name']}", row["plugin"], row["summary"]]
    return [row["name"], row["plugin"], row["summary"]]


def as_yaml(value: Row) -> str:
    import yaml

    return yaml.safe_dump({key: item for key, item in value.items() if key != "notices"}, sort_keys=False).rstrip()


def diagnosis(report: Row) -> str:
    packages = [
        [
            package["name"],
            package["version"] or "-",
            f"tested: {package['tested']}"
            if package["tested"] and package["version"] not in (None, package["tested"])
            else "",
        ]
        for package in report["packages"]
    ]
    verdict = "\n".join(f"problem: {problem}" for problem in report["problems"]) or "No problems found."
    return "\n\n".join(
        [
            f"megaplug {report['megaplug']}, Python {report['python']}, {report['hardware']}",
            f"packages:\n{table(packages, '  ')}",
            f"plugins:\n{listing(report['plugins'], '  ')}",
            verdict,
        ]
    )
