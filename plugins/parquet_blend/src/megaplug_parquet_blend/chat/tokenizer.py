"""Find a Hugging Face tokenizer, and keep in the cache what packing and checking need of it."""

import json
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from importlib.metadata import version
from pathlib import Path
from typing import Any

import tokenizers

from core_hooks import MegaplugError
from megaplug_parquet_blend.cache import Cache, digest_file
from megaplug_parquet_blend.chat import export

_VOCABULARIES = ["tokenizer.json", "vocab.*", "*.model", "tekken.json"]
_FILES = [
    *_VOCABULARIES,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "config.json",
    "chat_template.*",
    "additional_chat_templates/*",
]


@dataclass(frozen=True)
class Tokenizer:
    name: str
    folder: Path
    digest: str
    """The digest covers the vocabulary: under two tokenizers with one digest, every id means the same."""
    vocab_size: int
    eos_id: int | None
    special_tokens: dict[str, Any]
    templates: dict[str, str]

    def backend(self, adds_tokens: bool = False) -> tokenizers.Tokenizer:
        backend = tokenizers.Tokenizer.from_file(str(self.folder / "tokenizer.json"))
        if not adds_tokens:
            backend.post_processor = None  # It would only add tokens that the template writes, and trim offsets.
        return backend


def load_tokenizer(name: str | Path, cache: Cache) -> Tokenizer:
    """`name` is a folder or a name on the Hugging Face Hub."""
    source = locate(str(name))
    files = sorted({file for pattern in _FILES for file in source.glob(pattern) if file.is_file()})
    if not any(fnmatch(file.name, pattern) for file in files for pattern in _VOCABULARIES):
        raise MegaplugError(f"{name} holds no tokenizer. Name a folder with a tokenizer.json, or a model on the Hub.")
    key = [version("transformers"), version("tokenizers"), {file.name: digest_file(file) for file in files}]

    def build(folder: Path) -> dict[str, Any]:
        command = [sys.executable, "-P", export.__file__, str(source), str(folder)]
        process = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
        if process.returncode:
            cause = process.stderr.strip().rpartition("\n")[2]
            raise MegaplugError(
                f"transformers cannot load the tokenizer {name} ({cause}). "
                "It needs a tokenizer.json and no custom code."
            )
        return json.loads((folder / "facts.json").read_text())

    folder, metadata = cache.entry("tokenizers", key, build)
    local = Path(name).expanduser()
    return Tokenizer(str(local.absolute() if local.exists() else name), folder, **metadata)


def locate(name: str, revision: str | None = None, *, download: bool = True) -> Path:
    """Return a tokenizer's local folder. For a name on the Hub, download its tokenizer files first."""
    path = Path(name).expanduser()
    if path.exists():
        return path if path.is_dir() else path.parent
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise MegaplugError(f"The tokenizer folder {name} does not exist. Check the path.")
    if not download:
        return _cached_snapshot(name, revision)
    from huggingface_hub import snapshot_download
    from tqdm import tqdm

    class Quiet(tqdm):
        def __init__(self, *args: Any, name: str = "", **options: Any) -> None:
            options["disable"] = True
            super().__init__(*args, **options)

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=_FILES, tqdm_class=Quiet))
    except Exception as error:  # The Hub's client raises the errors of whichever HTTP library it uses.
        cause = str(error).strip().partition("\n")[0]
        raise MegaplugError(
            f"The tokenizer {name} is not a folder, and could not be fetched from the Hugging Face Hub ({cause}). "
            "Check the name, or give a local folder."
        ) from error


def _cached_snapshot(name: str, revision: str | None) -> Path:
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):  # The client raises this for a malformed repository name.
        file = try_to_load_from_cache(name, "tokenizer_config.json", revision=revision)
        if isinstance(file, str):
            return Path(file).parent
    raise MegaplugError(
        f"The tokenizer {name} is not on this machine. Name a folder in tokenizer.tokenizer_model, "
        "or let `megaplug check` download it."
    )
