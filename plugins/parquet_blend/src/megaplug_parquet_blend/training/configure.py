"""Check the dataset's fields, and derive those that follow from the rest of the config. No file is read here."""

import math

from core_hooks import Config, MegaplugError
from megaplug_parquet_blend.store.format import round_up
from megaplug_parquet_blend.training.access import blend_config


def configure(config: Config) -> None:
    dataset = blend_config(config)
    model = config.model
    dataset.check()
    if dataset.dataloader_type != "single":
        raise MegaplugError(
            f"dataset.dataloader_type={dataset.dataloader_type} would not keep the blend's order. Leave it at single: "
            "each source is shuffled already."
        )
    if config.train.num_epochs is not None:
        raise MegaplugError(
            "Bridge resolves train.num_epochs only for its own datasets. Set train.train_iters; "
            "the start of a run shows each source's epochs."
        )
    multiple = _alignment(config)
    if dataset.row_format == "packed":
        batch_sizes = {
            "train.micro_batch_size": config.train.micro_batch_size,
            "validation.eval_micro_batch_size": config.validation.eval_micro_batch_size,
        }
        for name, size in batch_sizes.items():
            if size not in (None, 1):
                raise MegaplugError(
                    f"{name} is {size}, but a packed micro-batch is one row. Set it to 1 and raise the sequence "
                    "length, or train on padded rows with dataset.enable_offline_packing=false."
                )
    if dataset.enable_offline_packing:
        specs = dataset.offline_packing_specs or dataset.default_specs()
        dataset.offline_packing_specs = specs
        requested = specs.pad_seq_to_mult
        if requested is not None and requested < 1:
            raise MegaplugError(f"dataset.offline_packing_specs.pad_seq_to_mult must be positive, not {requested}.")
        specs.packed_sequence_size = dataset.seq_length
        multiple = math.lcm(multiple, requested or 1)
        specs.pad_seq_to_mult = multiple
    else:
        for name in ("packed_train_data_path", "packed_val_data_path"):
            if dataset.spec(name) is not None:
                raise MegaplugError(f"Without offline packing Bridge allows no specs. Set dataset.{name} instead.")
        dataset.offline_packing_specs = None
    if dataset.seq_length % multiple:
        raise MegaplugError(
            f"The sequence length {dataset.seq_length} must be a multiple of {multiple} for this parallel layout. "
            f"Use {round_up(dataset.seq_length, multiple)}."
        )
    if dataset.row_format == "padded" and multiple > 1:
        dataset.pad_to_max_length = True
    if dataset.enable_global_batch_packing and dataset.prefetch_factor is None:
        # A step reads all its samples at once, one to a batch. By default each worker has only two of them ready.
        dataset.prefetch_factor = 32
    if model.context_parallel_size > 1 or dataset.enable_global_batch_packing:
        # A rank's shard of a row may hold no supervised token, so the loss is averaged over all ranks' tokens.
        model.calculate_per_token_loss = True
        config.ddp.average_in_collective = False


def _alignment(config: Config) -> int:
    """Return the multiple that a sequence's length must be, in training and in evaluation.

    Context parallelism splits a sequence into 2 x CP chunks. Sequence parallelism splits a CP rank's shard over TP.
    """
    model = config.model
    sp_size = model.tensor_model_parallel_size if model.sequence_parallel else 1
    eval_cp_size = config.dist.eval_context_parallel_size or model.context_parallel_size
    multiple = 1
    for cp_size in (model.context_parallel_size, eval_cp_size):
        chunks = 2 * cp_size if cp_size > 1 else 1
        multiple = math.lcm(multiple, chunks, sp_size * cp_size)
    return multiple
