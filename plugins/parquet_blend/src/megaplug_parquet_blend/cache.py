"""The cache: folders that are built once, by one of many processes, and checked by content whenever they are opened."""

import json
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import xxhash

from core_hooks import MegaplugError, file_lock

VERSION = 1
_ENTRY = "entry.json"
_SETTLED_NS = 2 * 10**9  # A file this young could change again within one tick of its file system's clock.
_ABANDONED_S = 24 * 3600
_NEED_CHECKSUM = ("indexes",)
"""Earlier releases wrote entries without a checksum. These are built again if they can be; a pack has its own."""

type Entry = tuple[Path, dict[str, Any]]


def digest(value: Any) -> str:
    """A short, stable name for a JSON value."""
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())


def digest_file(path: Path) -> str:
    state = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            state.update(block)
    return state.hexdigest()


@dataclass(frozen=True)
class Cache:
    root: Path

    @classmethod
    def at(cls, folder: str | Path | None = None) -> Self:
        home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "megaplug"
        return cls(Path(folder or home).expanduser().absolute() / "parquet_blend")

    def find(self, kind: str, key: Any) -> Entry | None:
        """The entry for `key`, if it is there and whole."""
        folder = self.root / kind / digest(key)
        return None if (facts := _read(folder)) is None else (folder, facts)

    def entry(self, kind: str, key: Any, build: Callable[[Path], dict[str, Any]]) -> Entry:
        """The folder for `key`, and the facts that `build` returned when it filled that folder."""
        if found := self.find(kind, key):
            return found
        folder = self.root / kind / digest(key)
        # The lock only saves work. On some cluster file systems it holds within a node, so others may build too.
        partial = folder.with_suffix(f".{uuid.uuid4().hex}.partial")
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with file_lock(folder.with_suffix(".lock"), wait=True):
                if found := self.find(kind, key):
                    return found
                _remove_abandoned(folder)
                partial.mkdir()
                try:
                    return folder, _publish(partial, build(partial), folder)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
        except OSError as error:
            raise MegaplugError(
                f"Cannot fill the cache in {self.root}: {error}. "
                "Point dataset.cache_dir or XDG_CACHE_HOME at a writable folder with room."
            ) from error

    def content(self, files: Sequence[Path]) -> str:
        """A digest of the files' bytes. They are read again only when the file system says that one changed."""

        def read(_: Path) -> dict[str, Any]:
            return {"digest": digest([digest_file(file) for file in files])}

        for file in files:
            if not os.access(file, os.R_OK):
                raise MegaplugError(f"Cannot read {file}. Check its permissions.")
        stats = [file.stat() for file in files]
        if any(time.time_ns() - stat.st_ctime_ns < _SETTLED_NS for stat in stats):
            return read(self.root)["digest"]
        stamps = [
            (str(file.absolute()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
            for file, stat in zip(files, stats, strict=True)
        ]
        return self.entry("digests", stamps, read)[1]["digest"]


def _read(folder: Path) -> dict[str, Any] | None:
    """An entry's facts, or None if it is absent or damaged and so has to be built."""
    try:
        entry = json.loads((folder / _ENTRY).read_text())
        if entry["version"] > VERSION:
            raise MegaplugError(
                f"{folder} has cache version {entry['version']}, and this release reads up to {VERSION}. "
                "Upgrade megaplug-parquet-blend, or delete that folder."
            )
        whole = all((folder / name).stat().st_size == size for name, size in entry["sizes"].items())
        if "checksum" in entry or (folder.parent.name in _NEED_CHECKSUM and os.access(folder, os.W_OK)):
            whole = whole and entry["checksum"] == _checksum(folder, entry["sizes"], entry["facts"])
        return entry["facts"] if whole and entry["version"] == VERSION else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _checksum(folder: Path, names: Iterable[str], facts: dict[str, Any]) -> str:
    return digest([facts, {name: digest_file(folder / name) for name in names}])


def _publish(partial: Path, facts: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Make `partial` the entry, unless another node was first. Return the entry's facts."""
    facts = json.loads(json.dumps(facts))
    sizes = {file.name: file.stat().st_size for file in partial.iterdir()}
    entry = {"version": VERSION, "sizes": sizes, "checksum": _checksum(partial, sizes, facts), "facts": facts}
    (partial / _ENTRY).write_text(json.dumps(entry))
    try:
        partial.rename(folder)
    except OSError:
        if (theirs := _read(folder)) is not None:
            return theirs
        # A run may be reading the folder, so only the files that differ are replaced.
        for name in [*sizes, _ENTRY]:
            if not (folder / name).is_file() or digest_file(folder / name) != digest_file(partial / name):
                (partial / name).replace(folder / name)
    return facts


def _remove_abandoned(folder: Path) -> None:
    """Delete what a killed process left of this entry."""
    for partial in folder.parent.glob(f"{folder.name}*.partial"):
        with suppress(OSError):
            if time.time() - max(file.stat().st_mtime for file in [partial, *partial.iterdir()]) > _ABANDONED_S:
                shutil.rmtree(partial)
