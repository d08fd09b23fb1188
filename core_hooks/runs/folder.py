"""A run's folder: who may write to it, and its manifest."""

import contextlib
import errno
import fcntl
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from core_hooks.api.errors import MegaplugError

FORMAT_VERSION = 1
"""Covers manifest.json and metrics.jsonl."""

_LOCK = ".megaplug.lock"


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
            (self.path / _LOCK).touch()
        except OSError as error:
            raise MegaplugError(
                f"Cannot use {self.path} for the run: {error.strerror}. Choose another --out."
            ) from None

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        with (self.path / _LOCK).open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise MegaplugError(
                    f"Another run is using {self.path}. Wait for it, or choose another --out."
                ) from None
            except OSError as error:
                if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):  # Lustre may have no locks
                    raise
            yield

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
        return manifest

    def write_manifest(self, manifest: dict[str, Any]) -> None:
        scratch = self.manifest_file.with_suffix(".json.tmp")
        scratch.write_text(json.dumps({"format_version": FORMAT_VERSION, **manifest}, indent=2) + "\n")
        scratch.replace(self.manifest_file)


def saved_step(checkpoints: str | None) -> int:
    """The step of the latest complete checkpoint in that folder, or 0. Bridge writes the marker last."""
    marker = Path(checkpoints or "", "latest_checkpointed_iteration.txt")
    text = marker.read_text().strip() if checkpoints and marker.is_file() else ""
    return int(text) if text.isdecimal() else 0
