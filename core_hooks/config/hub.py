"""Turn `hf_model=FOLDER_OR_NAME` into a local folder."""

import contextlib
from functools import cache
from pathlib import Path

from core_hooks.api.errors import MegaplugError, one_line

_WANTED = ["*.json", "*.safetensors", "*.jinja", "*.txt", "*.model"]


def is_model_folder(path: str | None) -> bool:
    return path is not None and Path(path, "config.json").is_file()


def has_tokenizer(folder: str) -> bool:
    return Path(folder, "tokenizer_config.json").is_file()


def cached(name: str) -> str:
    """As `fetch`, but with no download and no checks: a name that is not on this machine stays a name."""
    from huggingface_hub import try_to_load_from_cache

    if (path := Path(name).expanduser()).exists():
        return str(path.absolute())
    with contextlib.suppress(ValueError):  # not a name that the hub could have
        if isinstance(file := try_to_load_from_cache(name, "config.json"), str):
            return str(Path(file).parent)
    return name


@cache
def fetch(name: str) -> str:
    """The folder itself, or the hub's snapshot of that name, downloaded if need be."""
    path = Path(name).expanduser()
    if path.exists() or path.is_absolute() or name.startswith("."):
        folder = str(path.absolute())
    else:
        from huggingface_hub import snapshot_download

        try:
            folder = snapshot_download(name, allow_patterns=_WANTED, ignore_patterns=["*/*"])
        except Exception as error:  # the hub's client raises its HTTP library's errors too
            raise MegaplugError(
                f"hf_model={name} is no folder, and the Hugging Face hub did not supply it "
                f"({one_line(error)[:200]}). Check the name, or give a local folder."
            ) from error
    if not is_model_folder(folder):
        raise MegaplugError(f"hf_model={name} has no config.json. Give a folder that transformers saved.")
    if not any(Path(folder).glob("*.safetensors")):
        raise MegaplugError(f"hf_model={name} has no .safetensors weights. Save the model with save_pretrained.")
    return folder
