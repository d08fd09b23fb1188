"""Load an adapter on a gated delta net's `in_proj` that was saved at another tensor-parallel size.

A rank holds its share of each section of that projection: queries, keys, values and gates. Core saves the weight
section by section, but Bridge saves the adapter rank after rank, so the order of its rows depends on TP. The checkpoint
stays as Bridge writes it, and each rank is told where its own rows are.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any
from unittest import mock

_BY_OUTPUT_ROW = ("linear_out.weight", "weight_magnitude")  # the second is DoRA's


def stored_rows(sections: Sequence[int], rank: int, tp: int, saved_tp: int) -> Iterator[range]:
    """Where the checkpoint has this rank's rows, in the rank's order. `sections` are the sizes on one of `tp` ranks."""
    parts, start = math.lcm(tp, saved_tp), 0
    for section in sections:
        size = section * tp // parts
        for part in range(rank * parts // tp, (rank + 1) * parts // tp):
            saver, place = divmod(part, parts // saved_tp)
            first = (saver * sum(sections) + start) * tp // saved_tp + place * size
            yield range(first, first + size)
        start += section


def saved_tp_of(config: Mapping[str, Any]) -> int:
    """From a checkpoint's run_config.yaml."""
    from megatron.bridge.training.checkpointing import _get_run_config_tp_pp

    return _get_run_config_tp_pp(config["model"])[0]


def adapters_saved_at(saved_tp: int) -> contextlib.AbstractContextManager[Any]:
    """While entered, a model's sharded state is fit for loading such a checkpoint, and not for saving."""
    from megatron.core.ssm.gated_delta_net.common import _GDNBase

    stock = _GDNBase.sharded_state_dict

    def sharded_state_dict(layer: Any, prefix: str = "", *rest: Any, **options: Any) -> Any:
        state, group = stock(layer, prefix, *rest, **options), layer.pg_collection.tp
        if group.size() != saved_tp:
            rows = list(stored_rows(layer.in_proj_split_sections, group.rank(), group.size(), saved_tp))
            for key in state.keys() & {f"{prefix}in_proj.adapter.{name}" for name in _BY_OUTPUT_ROW}:
                state[key] = _in_pieces(state[key], rows)
        return state

    return mock.patch.object(_GDNBase, "sharded_state_dict", sharded_state_dict)


def resuming_adapters_at_any_tp() -> contextlib.AbstractContextManager[Any]:
    """Bridge reads a checkpoint's sizes just before it asks the model and the optimizer what to load."""
    from megatron.bridge.training import checkpointing

    load, read_sizes = checkpointing.load_checkpoint, checkpointing._get_run_config_tp_pp

    def load_checkpoint(*given: Any, **options: Any) -> Any:
        def noting_sizes(model: Any) -> Any:
            sizes = read_sizes(model)
            noted.close()
            noted.enter_context(adapters_saved_at(sizes[0]))
            return sizes

        with contextlib.ExitStack() as noted, mock.patch.object(checkpointing, "_get_run_config_tp_pp", noting_sizes):
            return load(*given, **options)

    return mock.patch.object(checkpointing, "load_checkpoint", load_checkpoint)


def _in_pieces(shard: Any, rows: Sequence[range]) -> Any:
    """Core builds the optimizer's states of a weight with the same factory."""
    import torch
    from megatron.core.dist_checkpointing.mapping import ShardedTensorFactory

    axis = shard.prepend_axis_num

    def build(key: str, tensor: torch.Tensor, replica_id: Any, flattened_range: slice | None) -> list[Any]:
        return [
            replace(
                shard,
                key=key,
                data=piece,
                dtype=piece.dtype,
                local_shape=tuple(piece.shape),
                global_offset=(*shard.global_offset[:axis], stored.start, *shard.global_offset[axis + 1 :]),
                axis_fragmentations=None,
                replica_id=replica_id,
            )
            for stored, piece in zip(rows, tensor.detach().split(list(map(len, rows))), strict=True)
        ]

    return ShardedTensorFactory(shard.key, shard.data, build, torch.cat, shard.replica_id)
