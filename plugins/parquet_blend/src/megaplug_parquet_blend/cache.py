"""The cache: folders that are built once, by one of many processes, and appear whole or not at all."""

import json
import os
import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import xxhash
from filelock import FileLock

from core_hooks import MegaplugError

VERSION = 1
_ENTRY = "entry.json"
_SETTLED_NS = 2 * 10**9  # A file this young could change again within one tick of its file system's clock.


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

    def entry(self, kind: str, key: Any, build: Callable[[Path], dict[str, Any]]) -> tuple[Path, dict[str, Any]]:
        """The folder for `key`, and the facts that `build` returned when it filled that folder."""
        folder = self.root / kind / digest(key)
        if (facts := _read(folder)) is not None:
            return folder, facts
        partial = folder.with_suffix(".partial")
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(folder.with_suffix(".lock")):
                if (facts := _read(folder)) is not None:
                    return folder, facts
                for leftover in (partial, folder):
                    shutil.rmtree(leftover, ignore_errors=True)
                partial.mkdir()
                try:
                    facts = build(partial)
                    sizes = {file.name: file.stat().st_size for file in partial.iterdir()}
                    text = json.dumps({"version": VERSION, "sizes": sizes, "facts": facts})
                    (partial / _ENTRY).write_text(text)
                    partial.rename(folder)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
        except OSError as error:
            raise MegaplugError(
                f"Cannot fill the cache in {self.root}: {error}. "
                "Point dataset.cache_dir or XDG_CACHE_HOME at a writable folder with room."
            ) from error
        return folder, json.loads(text)["facts"]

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
        return entry["facts"] if whole and entry["version"] == VERSION else None
    except (OSError, ValueError, KeyError, TypeError):
        return None
