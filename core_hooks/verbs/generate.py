"""`megaplug generate` shows what a model answers. It uses transformers alone, and no Megatron."""

import contextlib
import math
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from core_hooks.api.errors import MegaplugError, one_line
from core_hooks.api.records import DatasetSource
from core_hooks.registry.catalog import Catalog
from core_hooks.registry.discovery import discover
from core_hooks.request import hub
from core_hooks.runs.folder import RunFolder
from core_hooks.runs.peft_folder import CONFIG_FILE, is_peft_folder, read_peft_config
from core_hooks.runs.pin import adapter_pin_check, pin_of_folder
from core_hooks.stack.requirements import require_stack
from core_hooks.upstream.code_caches import use_own_code_caches
from core_hooks.verbs.export.export import export
from core_hooks.verbs.export.record import ExportRecord, find_damage, model_to_use
from core_hooks.verbs.train.record import is_exported

type Messages = Sequence[Mapping[str, Any]]

_GREEDY_BELOW = 1e-5
"""Below this temperature decoding is greedy: sampling would be too, and dividing by a tiny number overflows."""


def generate(
    folder: str | Path,
    prompts: str | Sequence[str] = (),
    *,
    prompt_files: Sequence[str | Path] = (),
    system: str | None = None,
    raw: bool | None = None,
    max_tokens: int = 512,
    temperature: float = 0.0,
    disable: Sequence[str] = (),
    plugins: Sequence[str | Path] = (),
) -> list[dict[str, Any]]:
    """Return, for each prompt, its `answer`, the answer's number of `tokens`, and whether it `stopped` by itself.

    `folder` is a run folder, an exported folder or a hub name. A `raw` prompt is continued with no chat template,
    which is the default for a model that has none, and for a pretraining run. The prompts of `prompt_files` come last.
    """
    if max_tokens < 1 or not 0 <= temperature < math.inf:
        raise MegaplugError("--max-tokens must be at least 1, and --temperature a number from 0 on.")
    if isinstance(prompts, str):
        prompts = [prompts]
    if "" in prompts:
        raise MegaplugError("A prompt is empty. Give some text after --prompt.")
    _require_utf8("--system", system or "")
    for prompt in prompts:
        _require_utf8("--prompt", prompt)
    conversations: list[Messages] = [[{"role": "user", "content": prompt}] for prompt in prompts]
    if prompt_files:
        conversations += _read_prompts(prompt_files, disable, plugins)
    if not conversations:
        raise MegaplugError("There is nothing to answer. Give --prompt TEXT or --prompts FILE.")
    if system and any(messages[0]["role"] == "system" for messages in conversations):
        raise MegaplugError("A prompt in the file has a system message of its own. Drop --system.")
    require_stack()
    use_own_code_caches()
    run = RunFolder(Path(folder).expanduser())
    manifest = run.read_manifest()
    with loadable_folder(str(folder), run if manifest else None, disable, plugins) as weights:
        tokenizer, model = _load(weights, str(folder))
        if raw is None:
            is_pretrained = bool(manifest and manifest["task"] == "pretrain")
            raw = not tokenizer.chat_template or (is_pretrained and not system)
        if (raw and system) or (not raw and not tokenizer.chat_template):
            raise MegaplugError("Without a chat template there is no system message. Put its text into the prompt.")
        settings: dict[str, Any] = {"max_new_tokens": max_tokens, "do_sample": False}
        if temperature >= _GREEDY_BELOW:
            settings |= {"do_sample": True, "temperature": float(temperature)}
        answers = []
        for messages in conversations:
            inputs = _encode(tokenizer, messages, system, raw=raw)
            answers.append({"prompt": messages[-1]["content"]} | _answer(model, tokenizer, inputs, **settings))
        return answers


def _read_prompts(files: Sequence[str | Path], disable: Sequence[str], plugins: Sequence[str | Path]) -> list[Messages]:
    """The host reads no data format itself, so it asks the first dataset source that can."""
    catalog = Catalog(discover(disable, [str(file) for file in plugins]))
    for entry in catalog.entries(DatasetSource):
        if entry.record.read_prompts:
            return list(entry.record.read_prompts([str(file) for file in files]))
    raise MegaplugError("No installed plugin reads files of prompts. Install one that does, or use --prompt TEXT.")


def _require_utf8(flag: str, text: str) -> None:
    """Python decodes other bytes in a CLI argument to surrogates, which a tokenizer cannot take."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise MegaplugError(
            f"The text after {flag} is not UTF-8, at character {error.start + 1}. Convert it, as with iconv."
        ) from None


@contextlib.contextmanager
def loadable_folder(
    name: str, run: RunFolder | None, disable: Sequence[str], plugins: Sequence[str | Path]
) -> Iterator[str]:
    """Yield a folder that transformers or PEFT can load. A run without a current export gets a temporary one."""
    if run and is_exported(run) and not find_damage(run.path / "model"):
        if record := ExportRecord.read(run.path / "model"):
            print(f"Using the export of step {record.step} in {run.path / 'model'}.", file=sys.stderr)
        yield str(model_to_use(run.path / "model"))
    elif run:
        with tempfile.TemporaryDirectory(prefix="megaplug-") as scratch:
            print(f"Exporting the latest checkpoint of {name} to a temporary folder.", file=sys.stderr)
            export(run.path, out=Path(scratch, "model"), disable=disable, plugins=plugins)
            yield str(model_to_use(Path(scratch, "model")))
    elif is_peft_folder(path := model_to_use(Path(name).expanduser())):
        yield str(path)
    else:
        try:
            weights = hub.fetch(name)
        except MegaplugError as error:
            raise MegaplugError(str(error).replace("hf_model=", "")) from None
        yield weights


def _load(weights: str, name: str) -> tuple[Any, Any]:
    """Return the tokenizer and the model in the folder `weights`. Errors call it by the user's `name` for it."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig
    from transformers.utils.logging import disable_progress_bar

    if not sys.stderr.isatty():
        disable_progress_bar()
    if not hub.has_tokenizer(weights):
        raise MegaplugError(f"{name} has no tokenizer. Copy the tokenizer's files into an exported folder.")
    on_gpu = torch.cuda.is_available()
    dtype = "auto" if on_gpu else torch.float32
    device_map = "auto" if on_gpu else None
    loader = AutoModelForCausalLM
    remedy = "Export it again."
    if is_peft_folder(weights):
        from peft import AutoPeftModelForCausalLM

        require_pinned_base(Path(weights))
        loader = AutoPeftModelForCausalLM
        remedy = f"Check that the base named in {weights}/{CONFIG_FILE} is there."
    try:
        model: Any = loader.from_pretrained(weights, dtype=dtype, device_map=device_map, trust_remote_code=False)
        if is_peft_folder(weights) and Path(weights, "generation_config.json").exists():
            # PEFT keeps the base model's generation config, which may lack the end token of the training data.
            model.generation_config = GenerationConfig.from_pretrained(weights)
        return AutoTokenizer.from_pretrained(weights, trust_remote_code=False), model.eval()
    except Exception as error:  # The loaders raise exception classes of their own.
        raise MegaplugError(f"transformers cannot load {name} ({one_line(error)[:300]}). {remedy}") from error


def require_pinned_base(adapter: Path) -> None:
    """PEFT would put the adapter on whatever now lies at its base's path. A base on the hub has its revision."""
    check = adapter_pin_check(adapter, f"Restore them, or name an identical copy in {adapter / CONFIG_FILE}.")
    if check is None:
        return
    base = str(read_peft_config(adapter).get("base_model_name_or_path"))
    if not hub.is_model_folder(base):
        return
    checksums = pin_of_folder(base).tensors
    check.tensor_names(base, set(checksums))
    for name, checksum in checksums.items():
        check.tensor(base, name, checksum)


def _encode(tokenizer: Any, messages: Messages, system: str | None, *, raw: bool) -> Any:
    import jinja2

    if raw and len(messages) > 1:
        raise MegaplugError("A prompt in the file has several messages, which need a chat template. Give plain text.")
    if raw:
        return tokenizer(messages[0]["content"], return_tensors="pt", return_token_type_ids=False)
    if system:
        messages = [{"role": "system", "content": system}, *messages]
    try:
        return tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
    except jinja2.TemplateError as error:
        raise MegaplugError(f"The chat template refuses these messages ({one_line(error)}). Try --raw.") from None


def _answer(model: Any, tokenizer: Any, inputs: Any, **settings: Any) -> dict[str, Any]:
    configured = model.generation_config.eos_token_id
    if isinstance(configured, int):
        configured = [configured]
    candidates = [*(configured or ()), tokenizer.eos_token_id]
    end_tokens = [token for token in candidates if token is not None]
    if end_tokens:
        settings |= {"eos_token_id": end_tokens, "pad_token_id": end_tokens[0]}
    prompt_length = inputs["input_ids"].shape[1]
    output = model.generate(**inputs.to(model.device), **settings)  # [1, prompt + answer]
    tokens = output[0, prompt_length:].tolist()
    stopped = tokens[-1] in end_tokens
    return {"answer": tokenizer.decode(tokens[:-1] if stopped else tokens), "tokens": len(tokens), "stopped": stopped}
