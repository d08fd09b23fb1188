"""Put a kind of fused layer into a model chunk."""

import pkgutil
from collections.abc import Collection
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from core_hooks import Chunk
from megaplug_fast import upstream
from megaplug_fast.context import MicroBatch, micro_batch
from megaplug_fast.layers.base import Call, FusedLayer
from megaplug_fast.layers.modules import Projections
from megaplug_fast.ops.projection import Output
from megaplug_fast.speedups.layer import is_recomputed


def install(target: str, modules: Collection[str], chunk: Chunk) -> None:
    """`target` names the class. A layer is recomputed where selective recompute names one of `modules`."""
    upstream.check()
    kind = pkgutil.resolve_name(target)
    for layer in upstream.hybrid_layers(chunk, kind.part, kind.class_name):
        layer.forward = _Forward(kind, layer, chunk, is_recomputed(layer.config, modules))


def kernels(target: str, chunk: Chunk) -> list[str]:
    kind = pkgutil.resolve_name(target)
    forwards = (layer.forward for layer in upstream.hybrid_layers(chunk, kind.part, kind.class_name))
    return sorted({name for forward in forwards if forward.ran for name in forward.kernels})


class _Forward:
    """Stands in for the `forward` of Core's layer."""

    def __init__(self, kind: type[FusedLayer], layer: Any, chunk: Chunk, recomputed: bool) -> None:
        self._kind, self._layer, self._chunk, self._recomputed, self.ran = kind, layer, chunk, recomputed, False
        config, self._context_group = layer.config, chunk.pg_collection.cp
        self._shards = config.tensor_model_parallel_size if config.sequence_parallel else 1
        alone = recomputed or config.recompute_method == "block" or config.recompute_num_layers == 1
        self._projections = Projections(config, chunk)
        self._ends_recomputation = alone and layer in chunk.decoder.layers

    @cached_property
    def fused(self) -> FusedLayer:
        return self._kind(self._layer, self._chunk, self._projections)

    @property
    def kernels(self) -> list[str]:
        return [*self.fused.kernels, *self._projections.kernels]

    @cached_property
    def _trained(self) -> list[Tensor]:
        return [each for each in self._layer.parameters() if each.requires_grad]

    def __call__(self, hidden_states: Tensor, **inputs: Any) -> Any:
        self.ran = True
        upstream.wait_for(self._trained)
        shape = (len(hidden_states) * self._shards, hidden_states.size(1))
        batch = micro_batch(inputs.get("packed_seq_params"), shape, self._context_group, hidden_states.device)

        def run(stream: Tensor) -> Tensor:
            call = Call(batch, self._use(batch, stream), *map(inputs.get, Call._fields[2:]))
            return self.fused(stream.flatten(0, 1), call).view_as(stream)

        output = (
            upstream.recomputed(run, hidden_states) if self._recomputed and self._layer.training else run(hidden_states)
        )
        batch.give_up(output)
        return output if self._kind.part == "mixer" else (output, None)  # as Core's two classes of layer return it

    def _use(self, batch: MicroBatch, stream: Tensor) -> Output:
        if upstream.is_checkpointing(self._layer.config):
            return Output.UNREAD if self._ends_recomputation and torch.is_grad_enabled() else Output.NEW
        return Output.IN_PLACE if batch.may_overwrite(stream) else Output.NEW
