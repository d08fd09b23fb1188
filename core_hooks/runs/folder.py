"""A run's folder: who may write to it, and its manifest."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from core_hooks.api.errors import MegaplugError
from core_hooks.api.lock import file_lock
from core_hooks.api.secrets import HIDDEN, is_secret, without_secrets
from core_hooks.runs.checkpoints import write_whole

FORMAT_VERSION = 1
"""Covers manifest.json, metrics.jsonl, callbacks.json and the marker files among the checkpoints."""

_LOCK = ".megaplug.lock"
_SETTINGS = (
    "overrides",
    "convergence_changes",
    "platform_changes",
    "began_with",
    "resumes",
    "notices",
    "config",
    "settings",
)
"""The manifest's keys that can hold a secret. Under the others, a name such as passwords.csv is a file's."""
_FROM_FILE = re.compile(r"^([\w.-]+): .*( \(in .*\))$", re.DOTALL)
"""An override from a YAML file."""


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def manifest_file(self) -> Path:
        return self.path / "manifest.json"

    @property
    def metrics_file(self) -> Path:
        return self.path / "metrics.jsonl"

    def log_file(self, node: int = 0) -> Path:
        return self.path / ("bridge.log" if node == 0 else f"bridge.node{node}.log")

    def create(self) -> None:
        """Make the folder, or take over one that a run made. The lock file marks it as ours."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            names = {entry.name for entry in self.path.iterdir()}
            if names and _LOCK not in names and self.read_manifest() is None:
                raise MegaplugError(f"{self.path} holds other files and is no run folder. Choose a new or empty --out.")
            self.read_manifest()
            (self.path / _LOCK).touch()
        except OSError as error:
            raise MegaplugError(
                f"Cannot use {self.path} for the run: {error.strerror}. Choose another --out."
            ) from None

    def locked(self) -> contextlib.AbstractContextManager[None]:
        return locked(self.path, "--out")

    def read_manifest(self) -> dict[str, Any] | None:
        """The manifest, or None if no run has started here."""
        if not self.manifest_file.exists():
            return None
        try:
            manifest = json.loads(self.manifest_file.read_bytes())
            version = manifest["format_version"] if "megaplug" in manifest else None
        except (ValueError, TypeError, KeyError):
            version = None
        if not isinstance(version, int):
            raise MegaplugError(f"{self.manifest_file} is not a megaplug manifest. Choose a new or empty --out.")
        if version > FORMAT_VERSION:
            raise MegaplugError(
                f"{self.path} has format {version}, and this megaplug reads up to {FORMAT_VERSION}. Upgrade megaplug."
            )
        return _shareable(manifest)  # early releases stored secrets

    def require_manifest(self) -> dict[str, Any]:
        if (manifest := self.read_manifest()) is None:
            if self.metrics_file.exists() and (self.path / _LOCK).exists():
                raise MegaplugError(f"{self.manifest_file} is missing, and it says what the run was. Restore it.")
            raise MegaplugError(f"{self.path} holds no run that has started. Give the --out of `megaplug run`.")
        return manifest

    def write_manifest(self, manifest: dict[str, Any]) -> None:
        text = json.dumps({"format_version": FORMAT_VERSION, **_shareable(manifest)}, indent=2)
        write_whole(self.manifest_file, f"{text}\n".encode())


def _shareable(manifest: dict[str, Any]) -> dict[str, Any]:
    shareable = {key: without_secrets(value) if key in _SETTINGS else value for key, value in manifest.items()}
    if "overrides" in shareable:
        shareable["overrides"] = [_FROM_FILE.sub(_without_value, word) for word in shareable["overrides"]]
    return shareable


def _without_value(override: re.Match[str]) -> str:
    return f"{override[1]}: {HIDDEN!r}{override[2]}" if is_secret(override[1]) else override[0]


@contextlib.contextmanager
def locked(folder: Path, option: str) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(file_lock(folder / _LOCK))
        except BlockingIOError:
            raise MegaplugError(f"Another run is using {folder}. Wait for it, or choose another {option}.") from None
        yield


def names_by_slot(components: Mapping[str, Mapping[str, Any]]) -> dict[str, str]:
    """From described choices, as a manifest holds them."""
    return {slot: each["name"] for slot, each in components.items()}
