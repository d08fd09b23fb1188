"""Choose the sizes that the user of `megaplug train --reward` or `--teacher` left open."""

import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

from core_hooks import Config, MegaplugError
from core_hooks.inference import model_positions
from megaplug_rl.training.data import PromptData, model_folder, open_data
from megaplug_rl.training.packing import round_up
from megaplug_rl.training.settings import settings_of
from megaplug_rl.wording import counted

_TARGET_STEPS = 200
_MIN_ANSWERS_PER_STEP = 32
_MAX_PROMPTS_PER_STEP = 64
_USUAL_SEQ_LENGTH = 4096
_ALIGNMENT = 64
"""The layout is chosen later, so each sample has room to be padded to a multiple of this."""

_VALIDATION_SHARE = 0.05
_MAX_VALIDATION_PROMPTS = 256
_VALIDATIONS_PER_RUN = 5
_INTERVALS = (10, 100)


class Choice(NamedTuple):
    overrides: list[str]
    reason: str


def choose_sizes(
    config: Config, given: Collection[str], ranks: int, *, full_rate: float, lora_rate: float
) -> Iterator[Choice]:
    """Yield every choice. The host drops those of their overrides that the user has set."""
    dataset = settings_of(config)
    dataset.check()
    data = open_data(config)
    prompts = len(data.train)
    validates = bool(data.validation)
    if _may_hold_out(config, given, data):
        share = min(_VALIDATION_SHARE, _MAX_VALIDATION_PROMPTS / prompts)
        yield Choice([f"dataset.validation_proportion={share:.6f}".rstrip("0")], "held out for validation")
        prompts -= round(share * prompts)
        validates = True

    group_size = dataset.answers_per_prompt
    per_step = (
        dataset.prompts_per_step if "dataset.prompts_per_step" in given else _prompts_per_step(prompts, group_size)
    )
    steps = config.train.train_iters or max(1, int((config.train.num_epochs or 1) * prompts / per_step))
    yield Choice(
        [f"dataset.prompts_per_step={per_step}", f"dataset.answers_per_prompt={group_size}"],
        f"{counted(per_step * group_size, 'answer')} a step, so about {counted(steps, 'step')}; "
        f"the data has {counted(prompts, 'prompt')}",
    )
    yield from _choose_lengths(config, given, data, per_step * group_size, ranks)

    if "optimizer.lr" not in given:
        rate = lora_rate if config.peft else full_rate
        overrides = [
            f"optimizer.lr={rate:g}",
            *([f"optimizer.min_lr={rate / 10:g}"] if config.optimizer.min_lr else []),
        ]
        yield Choice(overrides, f"the usual rate of this objective, for {'LoRA' if config.peft else 'all weights'}")
    interval = min(max(steps // _VALIDATIONS_PER_RUN, _INTERVALS[0]), _INTERVALS[1])
    if validates:
        every = config.validation.eval_interval if "validation.eval_interval" in given else interval
        between = f", every {counted(every, 'step')}," if every else ""
        yield Choice(
            ["validation.start_eval_at_iter=0", f"validation.eval_interval={every}"],
            f"validates before the first step{between} and after the last",
        )
    yield Choice(
        [f"checkpoint.save_interval={interval}", "checkpoint.most_recent_k=2"],
        "keeps the latest checkpoints, and the best",
    )


def _may_hold_out(config: Config, given: Collection[str], data: PromptData) -> bool:
    if "dataset.validation_proportion" in given or "dataset.raw_val_data_path" in given:
        return False
    is_turned_off = "validation.eval_iters" in given and config.validation.eval_iters == 0
    distinct = len({tuple(prompt.ids) for prompt in data.train})
    return distinct * _VALIDATION_SHARE >= 1 and not is_turned_off


def _prompts_per_step(prompts: int, group_size: int) -> int:
    ideal = 2 ** round(math.log2(prompts / _TARGET_STEPS))
    return int(min(max(ideal, math.ceil(_MIN_ANSWERS_PER_STEP / group_size)), _MAX_PROMPTS_PER_STEP, prompts))


def _choose_lengths(
    config: Config, given: Collection[str], data: PromptData, answers: int, ranks: int
) -> Iterator[Choice]:
    dataset = settings_of(config)
    positions = model_positions(model_folder(config)) or math.inf
    longest = len(data.longest.ids)
    seq_length = config.model.seq_length if {"model.seq_length", "dataset.seq_length"} & set(given) else None
    room = min(positions, seq_length or math.inf)
    if longest >= room:
        raise MegaplugError(
            f"{data.longest.record.where}: the prompt has {longest:,} tokens, which leaves no room for an answer in "
            f"{room:,}. Leave out the long prompts with dataset.max_prompt_tokens=N."
        )
    answer_tokens = dataset.max_answer_tokens
    if "dataset.max_answer_tokens" not in given:
        answer_tokens = min(answer_tokens, room - longest)
    yield Choice(
        [f"dataset.max_answer_tokens={answer_tokens}"],
        f"a longer answer is cut off; the longest prompt has {longest:,} tokens",
    )

    slot = round_up(longest + answer_tokens, _ALIGNMENT)
    if seq_length is None:
        per_row = max(1, min(_USUAL_SEQ_LENGTH // slot, math.ceil(answers / ranks)))
        if "train.global_batch_size" in given:
            per_row = math.ceil(answers / max(config.train.global_batch_size, 1))
        seq_length = per_row * slot
        yield Choice(
            [f"model.seq_length={seq_length}"], f"a row has room for {counted(per_row, 'answer')}, with the prompts"
        )
    rows = round_up(math.ceil(answers / max(seq_length // slot, 1)), ranks)
    yield Choice([f"train.global_batch_size={rows}"], "this many rows hold a step's answers")
