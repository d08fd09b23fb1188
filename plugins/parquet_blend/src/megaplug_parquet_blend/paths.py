"""Turn a file, a folder or a glob into files."""

import glob
from collections.abc import Callable
from pathlib import Path

from core_hooks import MegaplugError, suggest


def expand(spec: str | Path, wanted: Callable[[Path], bool], kind: str) -> list[Path]:
    """The file itself, or the sorted `wanted` files of a glob or of a folder's top level."""
    if not str(spec).strip():
        raise MegaplugError(f"A source's path is empty. Name a file, a folder or a glob of {kind}.")
    path = Path(spec).expanduser()
    if path.is_dir():
        found = [file for file in path.iterdir() if not file.name.startswith(".")]
    elif path.exists():
        return [path]
    elif glob.has_magic(str(path)):
        found = [Path(name) for name in glob.glob(str(path), recursive=True)]  # noqa: PTH207 (may be absolute)
    else:
        near = [file.name for file in path.parent.iterdir()] if path.parent.is_dir() else []
        raise MegaplugError(f"{spec} does not exist.{suggest(path.name, near) or ' Check the path.'}")
    files = sorted((file for file in found if wanted(file) and not file.is_dir()), key=str)
    if not files:
        raise MegaplugError(f"{spec} holds no {kind}. Check the path; subfolders are not searched.")
    for file in files:
        if not file.exists():
            raise MegaplugError(f"{file} is a link to nothing. Restore its target, or remove it.")
    return files
