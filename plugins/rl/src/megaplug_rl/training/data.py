"""Read a run's prompts, hold some out, and decide which of them each step takes."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from core_hooks import Config, MegaplugError
from megaplug_parquet_blend import Prompt, read_prompts, read_template
from megaplug_rl.prompts import Codec, EncodedPrompt
from megaplug_rl.training.settings import PromptSettings, setting_hints, settings_of


@dataclass
class PromptData:
    codec: Codec
    train: list[EncodedPrompt]
    validation: list[EncodedPrompt]
    notes: list[str]
    seed: int
    _orders: dict[int, np.ndarray] = field(default_factory=dict)

    @property
    def longest(self) -> EncodedPrompt:
        return max([*self.train, *self.validation], key=lambda prompt: len(prompt.ids))

    @property
    def records(self) -> list[Prompt]:
        return [prompt.record for prompt in (*self.train, *self.validation)]

    def at(self, position: int) -> EncodedPrompt:
        """Return the prompt at this position of the run. Each epoch has every prompt once, in an order of its own."""
        epoch, index = divmod(position, len(self.train))
        if epoch not in self._orders:
            self._orders = {epoch: np.random.default_rng([self.seed, epoch]).permutation(len(self.train))}
        return self.train[self._orders[epoch][index]]


def model_folder(config: Config) -> str:
    """Return the Hugging Face folder that the run starts from. An engine takes the architecture from it."""
    folder = config.checkpoint.pretrained_checkpoint
    if not (folder and Path(folder, "config.json").is_file()):
        raise MegaplugError(
            "Generating answers needs a run that starts from a Hugging Face model. "
            "Add hf_model=NAME_OR_FOLDER; `megaplug export` makes such a folder from a run."
        )
    return str(folder)


def run_codec(config: Config) -> Codec:
    """Render prompts as the run's own data is rendered, in SFT too."""
    folder = model_folder(config)
    tokenizer = str(config.tokenizer.tokenizer_model or "")
    variables = getattr(config.dataset, "chat_template_kwargs", None)
    template_file = getattr(config.dataset, "chat_template", None) or config.tokenizer.chat_template_path
    template = read_template(template_file) if template_file else config.tokenizer.chat_template
    return Codec(tokenizer if Path(tokenizer, "tokenizer_config.json").is_file() else folder, variables, template)


def open_data(config: Config) -> PromptData:
    """Return the run's prompts. They are read once for each config."""
    settings = settings_of(config)
    if settings.opened is None:
        settings.opened = _read_data(settings, run_codec(config))
    return settings.opened


def first_prompts(config: Config, count: int) -> list[EncodedPrompt]:
    """Return the first `count` training prompts, less any that are too long, without reading the rest."""
    settings = settings_of(config)
    assert settings.raw_train_data_path
    return _read_split(settings.raw_train_data_path, settings, run_codec(config), [], count)


def _read_data(settings: PromptSettings, codec: Codec) -> PromptData:
    if not settings.raw_train_data_path:
        raise MegaplugError("No prompts are named. Add dataset.raw_train_data_path=FILE.")
    notes: list[str] = []
    train = _read_split(settings.raw_train_data_path, settings, codec, notes)
    validation = []
    if settings.raw_val_data_path:
        validation = _read_split(settings.raw_val_data_path, settings, codec, notes)
        seen = {_digest(prompt) for prompt in train}
        if copies := sum(_digest(prompt) in seen for prompt in validation):
            notes.append(f"{copies:,} of the {len(validation):,} validation prompts are training prompts too.")
    elif settings.validation_proportion:
        train, validation = _hold_out(train, settings.validation_proportion)
    return PromptData(codec, train, validation, notes, settings.seed)


def _read_split(
    paths: str | list[str], settings: PromptSettings, codec: Codec, notes: list[str], count: int | None = None
) -> list[EncodedPrompt]:
    paths = [paths] if isinstance(paths, str) else paths
    with setting_hints():
        records, reader_notes = read_prompts(
            paths,
            columns=settings.columns,
            ignore_fields=settings.ignore_fields or (),
            encoding=settings.encoding,
            limit=count,
        )
    notes += [note for note in reader_notes if note not in notes]
    prompts = codec.encode(records)
    limit = settings.max_prompt_tokens
    kept = [prompt for prompt in prompts if not limit or len(prompt.ids) <= limit]
    if not kept:
        raise MegaplugError(f"Every prompt in {', '.join(paths)} is over dataset.max_prompt_tokens={limit}. Raise it.")
    if len(kept) < len(prompts):
        notes.append(
            f"{len(prompts) - len(kept):,} of {len(prompts):,} prompts have over {limit} tokens, and are left out."
        )
    return kept


def _hold_out(prompts: list[EncodedPrompt], share: float) -> tuple[list[EncodedPrompt], list[EncodedPrompt]]:
    """The choice depends on a prompt's content, so its copies all land on the same side."""
    digests = [_digest(prompt) for prompt in prompts]
    distinct = sorted(set(digests))
    held_out = set(distinct[: max(1, round(share * len(distinct)))])
    if len(held_out) == len(distinct):
        raise MegaplugError(f"dataset.validation_proportion={share} leaves no prompt to train on. Lower it.")
    train = [prompt for prompt, digest in zip(prompts, digests, strict=True) if digest not in held_out]
    validation = [prompt for prompt, digest in zip(prompts, digests, strict=True) if digest in held_out]
    return train, validation


def content_digest(prompts: Sequence[EncodedPrompt]) -> str:
    """Return a hash of the prompts' tokens and fields, in their order."""
    total = hashlib.blake2b(digest_size=16)
    for prompt in prompts:
        total.update(_digest(prompt) + ascii(prompt.record.fields).encode())
    return total.hexdigest()


def _digest(prompt: EncodedPrompt) -> bytes:
    return hashlib.blake2b(np.array(prompt.ids, "<i8").tobytes(), digest_size=16).digest()
