"""Collect what the rest of a run's config demands of its data."""

from dataclasses import dataclass, field
from typing import Self

from core_hooks import Config, MegaplugError
from megaplug_parquet_blend.chat.template_file import read_template
from megaplug_parquet_blend.chat.tokenizer import locate
from megaplug_parquet_blend.migrations import RunOrigin, read_run_origin
from megaplug_parquet_blend.training.settings import Settings


@dataclass(frozen=True)
class RunConstraints:
    tokenizer: str | None = None
    vocab_size: int | None = None
    evaluation_size: int | None = None
    """This counts the samples of one evaluation. None means all that there are."""
    evaluations: int = 0
    template: str | None = None
    """This is the text of the chat template that Bridge's tokenizer config sets."""
    origin: RunOrigin = field(default_factory=RunOrigin)

    @classmethod
    def of(cls, config: Config, *, download: bool = True) -> Self:
        template_path = config.tokenizer.chat_template_path
        return cls(
            tokenizer=_hugging_face_tokenizer(config, download=download),
            vocab_size=None if config.tokenizer.use_tokenizer_vocab_size else config.model.vocab_size,
            evaluation_size=(config.validation.eval_iters or 0) * evaluation_batch_size(config),
            # The bound is generous, since the loader must not run dry whatever intervals earlier runs had.
            evaluations=2 * ((config.train.train_iters or 0) + 1),
            template=read_template(template_path) if template_path else config.tokenizer.chat_template,
            origin=read_run_origin(config),
        )


def _hugging_face_tokenizer(config: Config, *, download: bool) -> str | None:
    """Return the name of the run's Hugging Face tokenizer, or its folder if it is pinned or must not be downloaded."""
    tokenizer = config.tokenizer
    if tokenizer.tokenizer_type not in ("HuggingFaceTokenizer", "SFTTokenizer") or not tokenizer.tokenizer_model:
        return None
    name = str(tokenizer.tokenizer_model)
    revision = (tokenizer.hf_tokenizer_kwargs or {}).get("revision")
    return str(locate(name, revision, download=download)) if revision or not download else name


def evaluation_batch_size(config: Config) -> int:
    return config.validation.eval_global_batch_size or config.train.global_batch_size or 0


def template_override(settings: Settings, run: RunConstraints) -> str | None:
    """Return the chat template's text, if it is not the tokenizer's own."""
    if settings.chat_template and run.template:
        raise MegaplugError("Competing chat templates: the dataset and the tokenizer each set one. Keep one.")
    return read_template(settings.chat_template) if settings.chat_template else run.template
