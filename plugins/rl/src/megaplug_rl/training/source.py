"""Configure and prepare the dataset source `prompts`."""

import math
from collections import Counter

import numpy as np

from core_hooks import Config, MegaplugError, PreparedData
from megaplug_rl.prompts import require_positions
from megaplug_rl.training.data import PromptData, content_digest, first_prompts, model_folder, open_data
from megaplug_rl.training.packing import Sample, round_up
from megaplug_rl.training.settings import ANSWER_SETTING, settings_of
from megaplug_rl.wording import counted

_PREVIEWED_PROMPTS = 2000


def configure(config: Config) -> None:
    dataset = settings_of(config)
    dataset.check()
    model = config.model
    # A worker would read rows before the weights that must generate them exist.
    dataset.num_workers = 0
    dataset.persistent_workers = False
    dataset.dataloader_type = "single"
    dataset.enable_offline_packing = True
    model.sequence_packing_scheduler = None
    config.train.micro_batch_size = 1
    if config.validation.eval_micro_batch_size:
        config.validation.eval_micro_batch_size = 1
    config.train.rampup_batch_size = config.train.step_batch_size_schedule = None

    # Context parallelism splits a sample into 2 x CP chunks. Sequence parallelism splits a CP rank's shard over TP.
    cp_size = model.context_parallel_size
    sp_size = model.tensor_model_parallel_size if model.sequence_parallel else 1
    specs = dataset.offline_packing_specs
    specs.pad_seq_to_mult = math.lcm(2 * cp_size if cp_size > 1 else 1, sp_size * cp_size, specs.pad_seq_to_mult or 1)
    specs.packed_sequence_size = dataset.seq_length
    if dataset.seq_length % dataset.multiple:
        raise MegaplugError(
            f"The sequence length {dataset.seq_length} must be a multiple of {dataset.multiple} for this parallel "
            f"layout. Use {round_up(dataset.seq_length, dataset.multiple)}."
        )
    # These all allocate their buffers for rows of one length.
    overlaps_tp = model.tp_comm_overlap or getattr(config.comm_overlap, "tp_comm_overlap", False)
    if model.pipeline_model_parallel_size > 1 or model.cuda_graph_impl != "none" or overlaps_tp:
        dataset.pad_to_max_length = True


def prepare(config: Config) -> PreparedData:
    dataset = settings_of(config)
    data = open_data(config)
    require_positions(model_folder(config), [data.longest], dataset.max_answer_tokens, setting=ANSWER_SETTING)
    longest_sample = len(data.longest.ids) + dataset.max_answer_tokens - 1
    slot = round_up(longest_sample, dataset.multiple)
    _require_room(config, data, slot)
    validation_notes = _size_validation(config, data, dataset.seq_length // slot)

    # Before the first step, the host compares the model with transformers on these rows, which have no real answers.
    stand_ins = [Sample(data.at(position).ids, [0]) for position in range(dataset.answers_per_step)]
    dataset.training_rows = dataset.pack(stand_ins, config.train.global_batch_size, dp_size=1)
    dataset.validation_rows = dataset.training_rows if data.validation else None

    epochs = (config.train.train_iters or 0) * dataset.prompts_per_step / len(data.train)
    summary = (
        f"{counted(len(data.train), 'prompt')}, for {epochs:.3g} epochs. A step trains on "
        f"{counted(dataset.prompts_per_step, 'prompt')} x {counted(dataset.answers_per_prompt, 'answer')} "
        f"of up to {dataset.max_answer_tokens} tokens."
    )
    return PreparedData(
        fingerprint={"prompts": content_digest(data.train), "prompts a step": dataset.prompts_per_step},
        labels={"prompts": str(dataset.raw_train_data_path)},
        report=[summary, *data.notes, *validation_notes],
        chat_template=data.codec.template,
        end_token_ids=data.codec.end_token_ids,
        longest_sample=longest_sample,
        token_ids=lambda: (np.array([*prompt.ids, *data.codec.end_token_ids]) for prompt in data.train),
    )


def preview_lengths(config: Config) -> Counter[int]:
    """Take every answer to have the full length, which is the slowest case."""
    dataset = settings_of(config)
    prompts = first_prompts(config, _PREVIEWED_PROMPTS)
    lengths = Counter(len(prompt.ids) + dataset.max_answer_tokens - 1 for prompt in prompts)
    if max(lengths) > config.model.seq_length:
        raise MegaplugError(
            f"A prompt with its answer takes up to {max(lengths):,} tokens, and a row has {config.model.seq_length:,}. "
            f"Raise the sequence length, or lower {ANSWER_SETTING} or dataset.max_prompt_tokens."
        )
    return lengths


def _require_room(config: Config, data: PromptData, slot: int) -> None:
    """Refuse rows that could not hold a step in which every sample takes the whole `slot`."""
    dataset = settings_of(config)
    rows = config.train.global_batch_size
    per_row = math.ceil(dataset.answers_per_step / rows)
    if per_row * slot <= dataset.seq_length:
        return
    remedy = f"Set model.seq_length={per_row * slot}"
    if slot <= dataset.seq_length:
        needed_rows = math.ceil(dataset.answers_per_step / (dataset.seq_length // slot))
        remedy += f" or train.global_batch_size={round_up(needed_rows, config.data_parallel_size)}"
    raise MegaplugError(
        f"A step's {dataset.answers_per_step} answers may not fit {rows} rows of {dataset.seq_length} tokens, since "
        f"one takes up to {slot} with the longest prompt ({data.longest.record.where}). {remedy}, "
        "or lower dataset.prompts_per_step, dataset.max_answer_tokens or dataset.max_prompt_tokens."
    )


def validation_row_count(config: Config) -> int:
    validation = config.validation
    return (validation.eval_iters or 0) * (validation.eval_global_batch_size or config.train.global_batch_size)


def _size_validation(config: Config, data: PromptData, per_row: int) -> list[str]:
    """Fill in `eval_iters`, keep the validation prompts that its rows hold, and return the lines for the user."""
    validation = config.validation
    available = len(data.validation)
    if validation.eval_iters is None:
        batch_size = validation.eval_global_batch_size or config.train.global_batch_size
        validation.eval_iters = math.ceil(available / (per_row * batch_size))
    del data.validation[per_row * validation_row_count(config) :]
    if len(data.validation) < available:
        return [
            f"validation.eval_iters={validation.eval_iters} has room for {len(data.validation):,} of the "
            f"{available:,} validation prompts. Set it to null for all."
        ]
    return [f"Every validation samples one answer a prompt, for {counted(available, 'prompt')}."] if available else []
