"""train.json: what `megaplug train` chose for a run, so that the same command resumes it."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Self

from core_hooks.api.errors import MegaplugError
from core_hooks.runs.checkpoints import saved_step, write_whole
from core_hooks.runs.folder import RunFolder

FORMAT_VERSION = 1
_NAME = "train.json"


@dataclass(frozen=True)
class Choice:
    overrides: Sequence[str]
    reason: str


@dataclass(frozen=True, kw_only=True)
class Record:
    job: str
    """A digest of the command and of its files' sizes and times."""

    hardware: str
    sizes: Sequence[Choice]
    layout: Choice
    exported: list[int] = field(default_factory=list)
    """The `progress` of the run when DIR/model was written."""

    @classmethod
    def read(cls, folder: RunFolder) -> Self | None:
        if not (file := folder.path / _NAME).exists():
            return None
        try:
            stored = json.loads(file.read_bytes())
            if (version := stored.pop("format_version")) > FORMAT_VERSION:
                raise MegaplugError(
                    f"{file} has format {version}, and this megaplug reads up to {FORMAT_VERSION}. Upgrade megaplug."
                )
            choices = {"sizes": [Choice(**each) for each in stored["sizes"]], "layout": Choice(**stored["layout"])}
            return cls(**stored | choices)
        except (ValueError, TypeError, KeyError, AttributeError):
            raise MegaplugError(
                f"{file} is damaged. Restore it, or resume with `megaplug run` and the overrides in manifest.json."
            ) from None

    def write(self, folder: RunFolder) -> None:
        text = json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=2)
        write_whole(folder.path / _NAME, f"{text}\n".encode())


def progress(folder: RunFolder) -> list[int]:
    """The latest saved step and the number of resumes, which together tell one set of weights from another."""
    if not (manifest := folder.read_manifest()):
        return []
    save = manifest["config"]["checkpoint"]["save"]
    step = saved_step(str(folder.path / "checkpoints")) or saved_step(save)
    return [step, len(manifest.get("resumes", ()))] if step else []


def has_current_export(folder: RunFolder) -> bool:
    record = Record.read(folder)
    is_there = (folder.path / "model/config.json").exists()
    return bool(record and is_there and record.exported and record.exported == progress(folder))
