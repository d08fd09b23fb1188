"""Count the parameters of a whole model, or those that one rank holds."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from core_hooks.api.layout import Parallel
from core_hooks.api.records import ModelProvider
from core_hooks.api.types import Config
from core_hooks.shape.linears import (
    LATENT_PROJECTIONS,
    Block,
    Linear,
    block_linears,
    decoder_layers,
    is_adapted,
    mtp_layers,
    per_layer_model_projection,
)
from core_hooks.shape.model import ATTENTION, MOE, Shape, read_shape
from core_hooks.shape.norms import block_norms

if TYPE_CHECKING:
    from megatron.bridge.peft.lora import LoRA

SINGLE_RANK = Parallel(world=1, tp=1, pp=1, vp=None, cp=1, ep=1, given_etp=1, sequence_parallel=False)


@dataclass(frozen=True)
class ParameterGroup:
    """A number of parameters that are stored and trained in the same way."""

    count: int
    is_trainable: bool
    is_expert: bool = False
    """The gradients of expert parameters are reduced over the expert data-parallel group."""

    element_size: float | None = None
    """This is the bytes per parameter, if they are stored in another format than the model's dtype."""

    is_offloaded: bool = False
    """The group is one tensor in pinned CPU memory."""


@dataclass(frozen=True)
class ParameterCounter:
    shape: Shape
    peft: "LoRA | None"
    parallel: Parallel
    vocab_size: int
    bytes_per_weight: float | None = None
    """This applies to the matrices of the blocks' linear layers, if they are not stored in the model's dtype."""

    bytes_per_latent_weight: float | None = None
    """This applies in its place to a latent MoE's two projections, which no weight format stores."""

    is_embedding_offloaded: bool = False

    def count_stage(self, blocks: Iterable[Block], *, is_first: bool, is_last: bool) -> list[ParameterGroup]:
        """Count what one rank holds of a pipeline stage with these decoder blocks."""
        shape = self.shape
        model = shape.model
        groups = [
            replace(group, count=group.count * copies)
            for block, copies in Counter(blocks).items()
            for group in self._count_block(block)
        ]
        embedding = self.vocab_size * model.hidden_size // self.parallel.tp
        if is_first or (is_last and shape.mtp_depth):
            groups.append(replace(self._base_group(embedding), is_offloaded=self.is_embedding_offloaded))
            if model.position_embedding_type == "learned_absolute":
                groups.append(self._base_group(model.seq_length * model.hidden_size))
        if is_first and shape.per_layer_width:
            groups += self._count_per_layer_embeddings()
        if is_last:
            # A tied output layer on a later stage than the embedding has its own copy of the weight.
            shares_embedding = model.share_embeddings_and_output_weights and is_first
            output_layer = 0 if shares_embedding else embedding
            groups.append(self._base_group(self._norm_size(model.hidden_size) + output_layer))
            distinct_depths = min(shape.mtp_depth, 1) if model.mtp_use_repeated_layer else shape.mtp_depth
            for depth in range(distinct_depths):
                groups += self._count_mtp_depth(depth)
        return groups

    def _count_per_layer_embeddings(self) -> Iterator[ParameterGroup]:
        model: Any = self.shape.model
        projection = per_layer_model_projection(self.shape)
        embedding = model.per_layer_embed_vocab_size * projection.out_features // self.parallel.tp
        yield self._base_group(embedding + self._norm_size(self.shape.per_layer_width))
        yield from self._count_linear(projection)

    def _count_mtp_depth(self, depth: int) -> Iterator[ParameterGroup]:
        hidden_size = self.shape.model.hidden_size
        # Each depth has a norm for the embedding, one for the hidden states and a final one.
        yield self._base_group(3 * self._norm_size(hidden_size))
        eh_proj = Linear(f"mtp.layers.{depth}.eh_proj", 2 * hidden_size, hidden_size, is_column_parallel=True)
        yield from self._count_linear(eh_proj)
        for layer in mtp_layers(self.shape, depth):
            for block in layer:
                yield from self._count_block(block)

    def _count_block(self, block: Block) -> Iterator[ParameterGroup]:
        shape = self.shape
        model = shape.model
        # Outside its linear layers, a block has parameters that TP shards and others that each rank holds in full.
        sharded = 0
        replicated = sum(self._norm_size(norm.width) for norm in block_norms(shape, block) if norm.has_weight)
        if mixer := shape.mixers.get(block.symbol):
            sharded, replicated_in_mixer = mixer.parameters(model)
            replicated += replicated_in_mixer
        elif block.symbol == ATTENTION and model.softmax_type == "learnable":
            sharded = model.num_attention_heads
        elif block.symbol == MOE:
            router_bias = 1 if model.add_bias_linear else 0
            replicated += model.num_moe_experts * (model.hidden_size + router_bias)
            if shape.shared_expert_width and model.moe_shared_expert_gate:
                replicated += model.hidden_size
            if shape.is_gemma4:
                # Its router has a scale for each expert.
                replicated += model.num_moe_experts
        yield self._base_group(replicated + sharded // self.parallel.tp)
        for linear in block_linears(shape, block):
            is_latent = linear.name in LATENT_PROJECTIONS
            yield from self._count_linear(linear, self.bytes_per_latent_weight if is_latent else self.bytes_per_weight)

    def _count_linear(self, linear: Linear, bytes_per_weight: float | None = None) -> Iterator[ParameterGroup]:
        is_expert = bool(linear.num_experts)
        is_trainable = self.peft is None
        shards = linear.shards(self.parallel)
        local_copies = linear.num_experts // self.parallel.ep or 1
        weight = linear.in_features * linear.out_features // shards
        yield ParameterGroup(local_copies * weight, is_trainable, is_expert, bytes_per_weight)
        if linear.has_bias:
            bias = linear.out_features // shards if linear.is_column_parallel else linear.out_features
            yield ParameterGroup(local_copies * bias, is_trainable, is_expert)
        if self.peft and is_adapted(self.peft, linear):
            adapter = self._adapter_size(self.peft, linear, local_copies) // shards
            yield ParameterGroup(adapter, is_trainable=True, is_expert=is_expert)

    def _adapter_size(self, peft: "LoRA", linear: Linear, local_copies: int) -> int:
        """Count `lora_a` and `lora_b` for all of this rank's copies of the layer, before TP shards them."""
        model = self.shape.model
        rank = peft.dim
        if linear.num_experts and peft.normalize_moe_lora:
            rank //= model.moe_router_topk
        # A hybrid model always uses grouped GEMMs for its experts.
        is_grouped = self.shape.pattern or model.moe_grouped_gemm
        if linear.num_experts and is_grouped and peft.experts_shared_outer_loras:
            # The experts share the factor on the side of the hidden states, and each has its own on the other side.
            inner_width = linear.out_features if linear.is_column_parallel else linear.in_features
            return rank * (self.shape.expert_input_width + local_copies * inner_width)
        adapters = 1 if is_grouped and peft.share_expert_adapters else local_copies
        return rank * (linear.in_features + linear.out_features) * adapters

    def _base_group(self, count: int) -> ParameterGroup:
        """Group parameters of the base model, which are frozen under LoRA."""
        return ParameterGroup(count, is_trainable=self.peft is None)

    def _norm_size(self, width: int) -> int:
        has_bias = self.shape.model.normalization == "LayerNorm"
        return 2 * width if has_bias else width


def count_parameters(config: Config, provider: ModelProvider | None) -> int | None:
    """Count the whole model without adapters, or return None for an unknown model. The config may be unresolved."""
    shape = read_shape(config.model, provider)
    if shape is None:
        return None
    blocks = [block for layer in decoder_layers(shape.layers) for block in layer]
    counter = ParameterCounter(shape, None, SINGLE_RANK, config.model.vocab_size or 0)
    return sum(group.count for group in counter.count_stage(blocks, is_first=True, is_last=True))
