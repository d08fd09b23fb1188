"""The files of an exported folder beside its weights."""

import json
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer

from core_hooks.api.errors import MegaplugError, one_line
from core_hooks.verbs.export.carried import carry_model_files
from core_hooks.verbs.export.job import located


def write_config(config: Any, edits: dict[str, Any], dtype: str, source: str | None, folder: Path) -> None:
    """A source's own config is kept as it is written, with whatever else it describes."""
    if source:
        stored = json.loads(Path(source, "config.json").read_bytes())
        carry_model_files(source, folder)
    else:
        stored = json.loads(config.to_json_string())
    text = stored.get("text_config", stored)
    text |= edits
    stored["dtype"] = dtype
    for section in (stored, text):
        section |= {key: dtype for key in ("dtype", "torch_dtype") if section.get(key)}
    (folder / "config.json").write_text(json.dumps(stored, indent=2) + "\n")
    try:
        AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # its validators raise classes of their own
        if edits:
            raise MegaplugError(
                f"transformers refuses the config with the run's {', '.join(edits)} ({one_line(error)[:300]}). "
                "Write one that describes the trained model, and give its folder as --base."
            ) from error


def load_tokenizer(manifest: dict[str, Any], source: str | None) -> Any:
    """The run's, with the chat template that its data was rendered by. None if it had no Hugging Face tokenizer."""
    settings = manifest["config"]["tokenizer"]
    if settings["tokenizer_type"] not in ("HuggingFaceTokenizer", "SFTTokenizer"):
        return None
    name = settings["tokenizer_model"]
    if name == manifest["config"]["checkpoint"]["pretrained_checkpoint"] and source:
        name = source
    try:
        tokenizer = AutoTokenizer.from_pretrained(located(manifest, name), trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise MegaplugError(f"Cannot load the run's tokenizer {name} ({one_line(error)[:200]}). Restore it.") from error
    template = manifest["data"].get("chat_template") or settings["chat_template"]
    if not template and (file := located(manifest, settings["chat_template_path"])):
        template = Path(file).read_text()
    known = tokenizer.chat_template
    if template and isinstance(known, dict):
        tokenizer.chat_template = known | {"default": template}
    elif template:
        tokenizer.chat_template = template
    return tokenizer
