"""Create and lock a run's folder, and read and write its manifest."""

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
from core_hooks.runs.checkpoints import saved_step, write_atomically

FORMAT_VERSION = 1
"""This version covers manifest.json, metrics.jsonl, callbacks.json and the marker files among the checkpoints."""

_LOCK = ".megaplug.lock"
_KEYS_WITH_SECRETS = (
    "overrides",
    "convergence_changes",
    "platform_changes",
    "began_with",
    "resumes",
    "notices",
    "config",
    "settings",
)
"""These keys of the manifest can hold a secret. Under the others, a key such as passwords.csv only names a file."""

_YAML_OVERRIDE = re.compile(r"^([\w.-]+): .*( \(in .*\))$", re.DOTALL)
"""This matches an override that came from a YAML file, as "key: value (in file)"."""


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
        """Return the manifest with any secrets hidden, or None if no run has started here."""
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
        return _hide_manifest_secrets(manifest)

    def require_manifest(self) -> dict[str, Any]:
        if (manifest := self.read_manifest()) is None:
            if self.metrics_file.exists() and (self.path / _LOCK).exists():
                raise MegaplugError(f"{self.manifest_file} is missing, and it says what the run was. Restore it.")
            raise MegaplugError(f"{self.path} holds no run that has started. Give the --out of `megaplug run`.")
        return manifest

    def write_manifest(self, manifest: dict[str, Any]) -> None:
        text = json.dumps({"format_version": FORMAT_VERSION, **_hide_manifest_secrets(manifest)}, indent=2)
        write_atomically(self.manifest_file, f"{text}\n".encode())


def resumable_manifest(out: str | Path | None) -> dict[str, Any] | None:
    """Return the manifest of the run in `out`, if that run has saved a step. A run that has not starts over."""
    manifest = RunFolder(Path(out)).read_manifest() if out else None
    if not out or not manifest:
        return None
    has_saved = saved_step(str(Path(out, "checkpoints"))) or saved_step(manifest["config"]["checkpoint"]["save"])
    return manifest if has_saved else None


def is_finished(manifest: dict[str, Any], step: int) -> bool:
    """Say whether the run has reached its end, or a callback has stopped it. `step` is how far it has got."""
    return step >= (manifest["config"]["train"]["train_iters"] or 0) or "stopped" in manifest


def _hide_manifest_secrets(manifest: dict[str, Any]) -> dict[str, Any]:
    hidden = {key: without_secrets(value) if key in _KEYS_WITH_SECRETS else value for key, value in manifest.items()}
    if "overrides" in hidden:
        hidden["overrides"] = [_YAML_OVERRIDE.sub(_hide_secret_value, each) for each in hidden["overrides"]]
    return hidden


def _hide_secret_value(override: re.Match[str]) -> str:
    key, origin = override.groups()
    return f"{key}: {HIDDEN!r}{origin}" if is_secret(key) else override[0]


@contextlib.contextmanager
def locked(folder: Path, option: str) -> Iterator[None]:
    """Hold the folder's lock. `option` is what the user must change if another run holds it."""
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(file_lock(folder / _LOCK))
        except BlockingIOError:
            raise MegaplugError(f"Another run is using {folder}. Wait for it, or choose another {option}.") from None
        yield


def names_by_slot(components: Mapping[str, Mapping[str, Any]]) -> dict[str, str]:
    """Return the name of the component in each slot, from a manifest's `components`."""
    return {slot: each["name"] for slot, each in components.items()}
