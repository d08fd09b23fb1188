"""Estimate what each kind of block saves for its backward pass, following the kernels that run on a GPU.

Every size is in bytes on one rank, per token of that rank's micro-batch.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from core_hooks.api.footprint import FP32, Footprint, checked_footprint, recomputed_modules
from core_hooks.api.layout import Parallel
from core_hooks.shape.heads import attends_sample_by_sample, attention_heads
from core_hooks.shape.linears import Block, Linear, block_linears, is_adapted
from core_hooks.shape.model import ATTENTION, MLP, MOE, PER_LAYER_INPUT, Shape
from core_hooks.shape.norms import Norm, NormPlace, block_norms

if TYPE_CHECKING:
    from megatron.bridge.peft.lora import LoRA

_PART_NAMES = {ATTENTION: "attention", MLP: "mlp", MOE: "moe", PER_LAYER_INPUT: "per_layer_input"}

type ReviseFootprint = Callable[[Footprint], Footprint]
"""Turns the footprint of Megatron's own layer into the footprint under the run's components."""


class _Saved(NamedTuple):
    """One term of a footprint. Components refer to it by its name."""

    name: str
    size: float
    freed_by: tuple[str, ...] = ()
    """Any of these entries in `model.recompute_modules` frees the term until the backward pass."""


@dataclass(frozen=True)
class ActivationBytes:
    kept: float
    """This much stays allocated from the forward pass until the backward pass."""

    working: float
    """This much more is allocated during the backward pass itself."""

    recomputes_gemms: bool = False
    """This is true if selective recompute runs the block's GEMMs again."""

    offloaded: float = 0
    """This much waits in the CPU's memory, and is not in `kept`."""


@dataclass(frozen=True)
class Activations:
    """Sizes the blocks of one model, in one parallel layout and for one size of micro-batch."""

    shape: Shape
    peft: "LoRA | None"
    parallel: Parallel
    revise: ReviseFootprint
    tokens: float
    """A micro-batch has this many tokens on one context-parallel rank."""

    context_length: int
    """A query can attend to this many tokens."""

    is_packed: bool

    _cache: dict[Block, ActivationBytes] = field(default_factory=dict, init=False)

    @property
    def element_size(self) -> int:
        return self.shape.model.params_dtype.itemsize

    @property
    def hidden_bytes(self) -> float:
        """The size of one copy of the hidden states, which sequence parallelism shards."""
        return self.shape.model.hidden_size * self.element_size / self.parallel.sp

    @property
    def _sharded_element_size(self) -> float:
        """The size of one feature in a dimension that TP shards."""
        return self.element_size / self.parallel.tp

    @property
    def _routed_rows(self) -> float:
        """The number of rows per token that reach this rank's experts, if the routing is balanced."""
        return self.shape.model.moe_router_topk * self.parallel.etp / self.parallel.sp

    def part_name(self, block: Block) -> str:
        """Return the name under which components see this block in a `Footprint` or a `Work`."""
        if block.symbol == ATTENTION and self.shape.has_latent_attention:
            return "latent_attention"
        mixer = self.shape.mixers.get(block.symbol)
        return mixer.part if mixer else _PART_NAMES[block.symbol]

    def norm_elements(self, norm: Norm) -> float:
        """Count the elements that this rank normalizes per token."""
        if norm.place != "head":
            return norm.rows * norm.width / self.parallel.sp
        # With fewer heads than TP ranks, several ranks hold the same head.
        return max(norm.rows / self.parallel.tp, min(norm.rows, 1)) * norm.width

    def norm_bytes(self, norm: Norm) -> float:
        """Size what a norm saves. A fused one saves its input."""
        if not norm.is_eager:
            return self.norm_elements(norm) * self.element_size
        # Gemma 4's norm converts its input to FP32 twice, and that of the values, which has no weight, once.
        tensors = 2 if norm.has_weight and self.element_size < FP32 else 1
        if norm.has_weight and self.peft is None:
            # The weight's gradient needs the normalized values.
            tensors += 1
        return self.norm_elements(norm) * tensors * FP32

    def block_bytes(self, block: Block) -> ActivationBytes:
        if block not in self._cache:
            self._cache[block] = self._size_block(block)
        return self._cache[block]

    def _size_block(self, block: Block) -> ActivationBytes:
        model = self.shape.model
        part = self.part_name(block)
        saved = list(self._saved_by_block(block))
        modules = recomputed_modules(model)
        if self.shape.is_dense_gemma4:
            # Its layer calls the MLP directly.
            modules.discard("mlp")
        recomputed = frozenset(term.name for term in saved if modules.intersection(term.freed_by))
        kept = {term.name: term.size for term in saved}
        footprint = Footprint(part, self.tokens, kept, self._backward_terms(block), recomputed)
        if mixer := self.shape.mixers.get(block.symbol):
            footprint = checked_footprint(mixer.memory(model, self.parallel, footprint), f"the mixer {part}")
        footprint = self.revise(footprint)

        freed = sum(size for name, size in footprint.kept.items() if name in footprint.recomputed)
        return ActivationBytes(
            kept=sum(footprint.kept.values()) - freed,
            working=freed + sum(footprint.working.values()),
            recomputes_gemms="projection" in footprint.recomputed,
        )

    def _saved_by_block(self, block: Block) -> Iterator[_Saved]:
        linears = block_linears(self.shape, block)
        yield from self._saved_by_norms(block)
        if block.symbol in self.shape.mixers:
            yield from self._saved_by_mixer_projections(*linears)
        elif block.symbol == ATTENTION and self.shape.has_latent_attention:
            yield from self._saved_by_latent_attention(block, *linears)
        elif block.symbol == ATTENTION:
            yield from self._saved_by_attention(block, *linears)
        elif block.symbol == PER_LAYER_INPUT:
            yield from self._saved_by_per_layer_input(*linears)
        elif block.symbol == MLP:
            yield from self._saved_by_mlp(*linears)
        else:
            yield from self._saved_by_moe(*linears)
        if self.shape.model.hidden_dropout:
            # The mask takes one byte per element.
            yield _Saved("dropout", self.hidden_bytes / self.element_size)
        if self.peft is not None and self.peft.dropout:
            masks = sum(self._input_elements(linear) for linear in linears if is_adapted(self.peft, linear))
            yield _Saved("lora_dropout", masks, {MLP: ("mlp",), MOE: ("moe",)}.get(block.symbol, ()))

    def _input_elements(self, linear: Linear) -> float:
        """Count the elements per token that this rank's GEMM reads."""
        if linear.num_experts:
            return self._routed_rows * linear.in_features / (1 if linear.is_column_parallel else self.parallel.etp)
        if linear.is_replicated:
            return linear.in_features / self.parallel.sp
        return linear.in_features / (1 if linear.is_column_parallel else self.parallel.tp)

    def _saved_by_norms(self, block: Block) -> Iterator[_Saved]:
        norms = block_norms(self.shape, block)

        def inputs(place: NormPlace) -> float:
            return sum(self.norm_elements(norm) for norm in norms if norm.place == place) * self.element_size

        terms = [_Saved("norm_input", self.hidden_bytes if inputs("input") else 0)]
        if block.symbol == ATTENTION and self.shape.has_latent_attention:
            terms.append(_Saved("latent_norms", inputs("latent")))
        elif block.symbol == ATTENTION:
            terms.append(_Saved("head_norms", inputs("head")))
        if self.shape.has_post_norms:
            terms.append(_Saved("post_norm", inputs("output"), ("mlp",) if block.symbol == MLP else ()))
        yield from terms
        if any(norm.is_eager for norm in norms):
            yield _Saved("eager_norms", sum(map(self.norm_bytes, norms)) - sum(term.size for term in terms))

    def _saved_input(self, linear: Linear, *, is_saved_elsewhere: bool = False) -> float:
        """Size the input that a linear layer saves for its weight gradient. A frozen one saves it only for LoRA."""
        parallel = self.parallel
        lora_activation = 0
        if self.peft is not None:
            if not is_adapted(self.peft, linear):
                return 0
            lora_activation = self.peft.dim * self.element_size
        elif self.shape.model.fp8:
            return self._saved_fp8_input(linear)

        if linear.num_experts:
            width = linear.in_features if linear.is_column_parallel else linear.in_features / parallel.etp
            return self._routed_rows * (width * self.element_size + lora_activation)
        whole_input = linear.in_features * self.element_size
        keeps_gathered_input = self.peft is not None and not self.peft.sequence_parallel_input_regather
        if linear.is_column_parallel and parallel.sp > 1 and keeps_gathered_input:
            # The adapter gathers the whole sequence, and saves that.
            return whole_input + lora_activation
        if linear.is_replicated:
            return (lora_activation + (0 if is_saved_elsewhere else whole_input)) / parallel.sp
        if is_saved_elsewhere:
            return lora_activation
        if linear.is_column_parallel:
            return lora_activation + whole_input / parallel.sp
        return lora_activation + linear.in_features * self._sharded_element_size

    def _saved_fp8_input(self, linear: Linear) -> float:
        """Size the transposed FP8 copy of the input, which has one byte per element."""
        parallel = self.parallel
        if linear.num_experts:
            share = self._routed_rows if linear.is_column_parallel else self._routed_rows / parallel.etp
        else:
            share = 1 / (parallel.sp if linear.is_column_parallel or linear.is_replicated else parallel.tp)
        return share * linear.in_features

    def _saved_by_attention(self, block: Block, linear_qkv: Linear, linear_proj: Linear) -> Iterator[_Saved]:
        heads = attention_heads(self.shape, block.variant)
        is_gated = self.shape.model.attention_output_gate
        is_by_sample = attends_sample_by_sample(self.shape, heads)
        query = heads.query_heads * heads.key_dim * self._sharded_element_size
        key = heads.local_kv_groups(self.parallel.tp) * heads.key_dim * self.element_size
        if is_by_sample:
            # Each query head gets its own copy of its keys and values.
            key = query
        elif block.variant.shares_kv:
            key = 0
        yield _Saved("first_input", self._saved_input(linear_qkv))
        # The input of `linear_proj` is the attention kernel's output, unless that is gated or joined from samples.
        yield _Saved("second_input", self._saved_input(linear_proj, is_saved_elsewhere=not (is_gated or is_by_sample)))
        # The attention kernel saves Q, K, V and its output.
        yield _Saved("heads", 2 * query + 2 * key)
        # The gate is a view of the QKV projection's output, and keeps all of that alive.
        yield _Saved("projection", 2 * query + 2 * key if is_gated else 0)
        yield self._saved_scores()

    def _saved_by_latent_attention(self, block: Block, *linears: Linear) -> Iterator[_Saved]:
        *projections, linear_proj = linears
        up_projections = [each for each in projections if each.name.endswith("up_proj")]
        for_query, for_kv = (each for each in projections if each not in up_projections)
        # The first projections of the queries and of the keys read the same tensor.
        first_input = self._saved_input(for_query)
        first_input += self._saved_input(for_kv, is_saved_elsewhere=bool(first_input))
        yield _Saved("first_input", first_input, ("layernorm",))
        yield _Saved("latents", sum(map(self._saved_input, up_projections)), ("mla_up_proj",))

        # In a packed row, Core pads the values to the keys' width, and copies the output without the padding.
        heads = attention_heads(self.shape, block.variant)
        is_padded = self.is_packed and heads.value_dim != heads.key_dim
        query = heads.query_heads * heads.key_dim * self._sharded_element_size
        value = query if is_padded else heads.query_heads * heads.value_dim * self._sharded_element_size
        yield _Saved("heads", 2 * query if is_padded else 2 * query + value, ("mla_up_proj",))
        yield _Saved("padded_values", value if is_padded else 0, ("core_attn",))
        yield _Saved("output", value)
        yield _Saved("second_input", self._saved_input(linear_proj, is_saved_elsewhere=not is_padded))
        yield self._saved_scores()

    def _saved_scores(self) -> _Saved:
        """A fused kernel saves one log-sum-exp per head, and unfused attention saves all the probabilities."""
        model = self.shape.model
        is_unfused = model.attention_backend.name in ("unfused", "local")
        per_head = self.context_length * self.element_size if is_unfused else FP32
        return _Saved("scores", model.num_attention_heads / self.parallel.tp * per_head, ("core_attn",))

    def _saved_by_per_layer_input(self, gate: Linear, projection: Linear) -> Iterator[_Saved]:
        width_bytes = gate.out_features * self.element_size / self.parallel.sp
        yield _Saved("first_input", self._saved_input(gate))
        yield _Saved("projection", width_bytes)
        # The gradient of a trained embedding needs the GELU's output.
        yield _Saved("activation", width_bytes if self.peft is None else 0)
        yield _Saved("second_input", self._saved_input(projection))

    def _saved_by_mixer_projections(self, in_proj: Linear, out_proj: Linear) -> Iterator[_Saved]:
        yield _Saved("first_input", self._saved_input(in_proj))
        yield _Saved("projection", in_proj.out_features * self._sharded_element_size)
        yield _Saved("second_input", self._saved_input(out_proj))

    def _saved_by_mlp(self, fc1: Linear, fc2: Linear) -> Iterator[_Saved]:
        yield _Saved("first_input", self._saved_input(fc1), ("mlp",))
        yield _Saved("projection", fc1.out_features * self._sharded_element_size, ("mlp",))
        yield _Saved("activation", self._activation_elements(fc1, fc2) * self._sharded_element_size, ("mlp",))
        yield _Saved("second_input", self._saved_input(fc2), ("mlp",))

    def _saved_by_moe(self, fc1: Linear, fc2: Linear, *others: Linear) -> Iterator[_Saved]:
        routed_element_size = self._routed_rows * self.element_size / self.parallel.etp
        # The router and the shared expert both save the norm's output.
        yield _Saved("first_input", self.hidden_bytes, ("layernorm",))
        # The router saves its logits, scores and probabilities.
        yield _Saved("router", 3 * self.shape.model.num_moe_experts * FP32 / self.parallel.sp, ("moe",))
        yield _Saved("expert_input", self._saved_input(fc1), ("moe",))
        yield _Saved("projection", fc1.out_features * routed_element_size, ("moe",))
        yield _Saved("activation", self._activation_elements(fc1, fc2) * routed_element_size, ("moe", "moe_act"))
        yield _Saved("second_input", self._saved_input(fc2), ("moe", "moe_act"))
        if self.shape.shared_expert_width:
            yield from self._saved_by_shared_expert(*others[:2])
        if self.shape.model.moe_latent_size:
            down, up = others[-2:]
            yield _Saved("latent", self._saved_input(down, is_saved_elsewhere=True) + self._saved_input(up), ("moe",))

    def _saved_by_shared_expert(self, fc1: Linear, fc2: Linear) -> Iterator[_Saved]:
        freed_by = ("moe", "shared_experts")
        yield _Saved("shared_projection", fc1.out_features * self._sharded_element_size, freed_by)
        # In Gemma 4, the shared expert has its own norm.
        size = self._saved_input(fc1, is_saved_elsewhere=not self.shape.is_gemma4)
        size += self._activation_elements(fc1, fc2) * self._sharded_element_size
        size += self._saved_input(fc2)
        if self.shape.model.moe_shared_expert_gate:
            # The gate's gradient needs the expert's output from before the gate.
            size += self.hidden_bytes
        yield _Saved("shared_activation", size, freed_by)

    def _activation_elements(self, fc1: Linear, fc2: Linear) -> int:
        """Count the elements that the activation function saves beside its input. Most fused ones save none."""
        model = self.shape.model
        is_clamped = model.activation_func_clamp_value is not None
        if is_clamped and model.bias_activation_fusion and model.activation_func.__name__ == "quick_gelu":
            # For gpt-oss, Core clamps outside the fused kernel, which then saves the clamped copy.
            return fc1.out_features
        if model.bias_activation_fusion or (fc1.num_experts and model.use_fused_weighted_squared_relu):
            return 0
        # A GLU saves both of its factors, and an expert saves the value that it scales by the routing probability.
        tensors = 2 if model.gated_linear_unit else 0
        if is_clamped and model.gated_linear_unit:
            # The function's input is then a clamped copy.
            tensors += 1
        if fc1.num_experts:
            tensors += 1
        return fc2.in_features * tensors

    def _backward_terms(self, block: Block) -> dict[str, float]:
        """Size the gradients and the temporaries at the peak of a block's backward pass."""
        model = self.shape.model
        parallel = self.parallel
        first, second, *_ = block_linears(self.shape, block)
        inner_width = first.out_features + second.in_features
        if block.symbol == ATTENTION and self.shape.has_latent_attention:
            # These are the gradients of the queries, the keys, the values and the output.
            heads = attention_heads(self.shape, block.variant)
            inner_width = (
                2 * heads.query_heads * (heads.key_dim + (heads.key_dim if self.is_packed else heads.value_dim))
            )
        # These are the residual's gradient, and the gradient of the hidden states gathered over the sequence.
        terms = {"stream": self.hidden_bytes * (1 + parallel.sp)}
        if block.symbol == ATTENTION:
            terms["accumulators"] = self._attention_accumulator_bytes(block)
        if block.symbol != MOE:
            terms["gradients"] = inner_width * self._sharded_element_size
            return terms
        routed_element_size = self._routed_rows * self.element_size
        gathered_copies = parallel.ep * parallel.etp if model.moe_token_dispatcher_type == "allgather" else 0
        width = self.shape.expert_input_width
        terms["gradients"] = routed_element_size * (width + inner_width / parallel.etp)
        terms["sent"] = (routed_element_size + 2 * gathered_copies * self.element_size / parallel.sp) * width
        return terms

    def _attention_accumulator_bytes(self, block: Block) -> float:
        """Size cuDNN's FP32 gradients for each query head: of its query, and under GQA of its key and value too.

        FlashAttention needs less.
        """
        heads = attention_heads(self.shape, block.variant)
        channels = heads.key_dim
        if heads.kv_groups < heads.query_heads:
            channels += heads.key_dim + heads.value_dim
        return heads.query_heads / self.parallel.tp * channels * FP32
