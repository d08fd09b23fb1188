"""This plugin's fields of `config.dataset`, in a class that can be used without importing Bridge."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from core_hooks import Config, MegaplugError
from megaplug_rl.rewards.grader import DEFAULT_TIMEOUT

ANSWER_SETTING = "dataset.max_answer_tokens"


@dataclass(kw_only=True)
class PromptSettings:
    raw_train_data_path: str | list[str] | None = None
    raw_val_data_path: str | list[str] | None = None
    validation_proportion: float | None = None

    prompts_per_step: int = 8
    answers_per_prompt: int | None = None
    """The objective sets its own default."""

    max_answer_tokens: int = 512
    max_prompt_tokens: int | None = None
    """Longer prompts are left out."""

    reward_timeout: float = DEFAULT_TIMEOUT
    seed: int = 1234

    columns: dict[str, str] | None = None
    ignore_fields: list[str] | None = None
    encoding: str | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    seq_length: int = 4096
    pad_to_max_length: bool = False
    """Without this, a row is only as long as the fullest that any rank runs at the same time."""

    @property
    def answers_per_step(self) -> int:
        return self.prompts_per_step * (self.answers_per_prompt or 1)

    def check(self) -> None:
        for name in (
            "prompts_per_step",
            "answers_per_prompt",
            "max_answer_tokens",
            "max_prompt_tokens",
            "reward_timeout",
        ):
            value = getattr(self, name)
            if value is not None and not 0 < value < math.inf:
                raise MegaplugError(f"dataset.{name} must be positive, not {value}.")
        if self.seed < 0:
            raise MegaplugError(f"dataset.seed must be 0 or more, not {self.seed}.")
        share = self.validation_proportion or 0
        if not 0 <= share < 1:
            raise MegaplugError(f"dataset.validation_proportion must be from 0 to below 1, not {share}.")
        if share and self.raw_val_data_path:
            raise MegaplugError("dataset.validation_proportion and dataset.raw_val_data_path are both set. Keep one.")


def settings_of(config: Config) -> Any:
    """Return `config.dataset`, which is a `PromptsConfig`."""
    if not isinstance(config.dataset, PromptSettings):
        raise MegaplugError("This objective trains on the model's answers to dataset=prompts. Drop dataset=NAME.")
    return config.dataset


@contextlib.contextmanager
def setting_hints(section: str = "dataset") -> Iterator[None]:
    """The reader's errors name flags of `megaplug eval`. Add the settings that take their place in a run."""
    try:
        yield
    except MegaplugError as error:
        settings = {
            "--column": "columns.PART=NAME",
            "--ignore-field": "ignore_fields=[NAME]",
            "--encoding": "encoding=NAME",
        }
        hints = [f" In a run, {flag} is {section}.{each}." for flag, each in settings.items() if flag in str(error)]
        raise MegaplugError("".join([str(error), *hints])) from error
