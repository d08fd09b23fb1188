"""Check the dataset's fields, and derive those that follow from the rest of the config. Reads no file."""

import math

from core_hooks import Config, MegaplugError


def configure(cfg: Config) -> None:
    data, model = cfg.dataset, cfg.model
    data.check()
    if data.dataloader_type != "single":
        raise MegaplugError(
            f"dataset.dataloader_type={data.dataloader_type} would not keep the blend's order. Leave it at single: "
            "each source is shuffled already."
        )
    if cfg.train.num_epochs is not None:
        raise MegaplugError(
            "Bridge resolves train.num_epochs only for its own datasets. Set train.train_iters; "
            "the start of a run shows each source's epochs."
        )
    multiple = _alignment(cfg)
    if data.row_format == "packed":
        sizes = {
            "train.micro_batch_size": cfg.train.micro_batch_size,
            "validation.eval_micro_batch_size": cfg.validation.eval_micro_batch_size,
        }
        for name, size in sizes.items():
            if size not in (None, 1):
                raise MegaplugError(
                    f"{name} is {size}, but a packed micro-batch is one row. Set it to 1 and raise the sequence "
                    "length, or train on padded rows with dataset.enable_offline_packing=false."
                )
    if data.enable_offline_packing:
        specs = data.offline_packing_specs = data.offline_packing_specs or data.default_specs()
        if (asked := specs.pad_seq_to_mult) is not None and asked < 1:
            raise MegaplugError(f"dataset.offline_packing_specs.pad_seq_to_mult must be positive, not {asked}.")
        specs.packed_sequence_size = data.seq_length
        specs.pad_seq_to_mult = multiple = math.lcm(multiple, asked or 1)
    else:
        for name in ("packed_train_data_path", "packed_val_data_path"):
            if data.spec(name) is not None:
                raise MegaplugError(f"Without offline packing Bridge allows no specs. Set dataset.{name} instead.")
        data.offline_packing_specs = None
    if data.seq_length % multiple:
        raise MegaplugError(
            f"The sequence length {data.seq_length} must be a multiple of {multiple} for this parallel layout. "
            f"Use {-(-data.seq_length // multiple) * multiple}."
        )
    if data.row_format == "padded" and multiple > 1:
        data.pad_to_max_length = True
    if model.context_parallel_size > 1 or data.enable_global_batch_packing:
        # A rank's part of a row may hold no learned token, so the loss must be averaged over all of them.
        model.calculate_per_token_loss = True
        cfg.ddp.average_in_collective = False


def _alignment(cfg: Config) -> int:
    """Context parallelism cuts each sequence in 2 x CP parts, and sequence parallelism each rank's share in TP."""
    model = cfg.model
    shards = model.tensor_model_parallel_size if model.sequence_parallel else 1
    sizes = {model.context_parallel_size, cfg.dist.eval_context_parallel_size or model.context_parallel_size}
    return math.lcm(*(math.lcm(2 * size if size > 1 else 1, shards * size) for size in sizes))
