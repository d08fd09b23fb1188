"""What each kind of block keeps for its backward pass, read from the kernels that run on a GPU.

Sizes are bytes on one rank for each of that rank's tokens. Context parallelism needs no term: GDN and Mamba
trade it for heads, and hold as much either way.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from core_hooks.check.linears import Block, Linear, is_adapted, linears
from core_hooks.check.parallel import Parallel
from core_hooks.check.shape import ATTENTION, GDN, MAMBA, MLP, MOE, Shape

FP32 = 4
_GDN_CHUNK = 64
_MAMBA_CHUNK = 128
_FUSED = {ATTENTION: "fused_attention", GDN: "fused_gdn", MAMBA: "fused_mamba", MLP: "fused_mlp", MOE: "fused_experts"}

# A size, and the entries of model.recompute_modules that each drop it until the backward pass.
type Saved = Iterator[tuple[float, str]]


@dataclass(frozen=True)
class Footprint:
    kept: float
    """From the forward pass until the backward pass."""
    working: float
    """On top of that, during the block's own backward pass."""


@dataclass(frozen=True)
class Activations:
    shape: Shape
    peft: Any
    parallel: Parallel
    components: Mapping[str, str]
    context: int
    """The tokens that a query can see."""

    @property
    def element(self) -> int:
        return self.shape.model.params_dtype.itemsize

    @property
    def hidden(self) -> float:
        """One copy of the residual stream."""
        return self.shape.model.hidden_size * self.element / self.parallel.sp

    @property
    def _split(self) -> float:
        """One element of a width that TP splits."""
        return self.element / self.parallel.tp

    @property
    def _routed_rows(self) -> float:
        """Rows that reach this rank's experts for each token, if the routing is even."""
        return self.shape.model.moe_router_topk * self.parallel.etp / self.parallel.sp

    @property
    def _gdn_states(self) -> float:
        """Elements of the state at the start of each chunk."""
        return self.shape.gdn_value_width * self.shape.model.linear_key_head_dim / _GDN_CHUNK

    @property
    def _keeps_gdn_states(self) -> bool:
        return self._is_fused(GDN) and self.components.get("attention.gdn") == "flash_qla"

    def _is_fused(self, symbol: str) -> bool:
        return f"speedup.{_FUSED[symbol]}" in self.components

    def of(self, block: Block) -> Footprint:
        model = self.shape.model
        kinds = {ATTENTION: self._attention, GDN: self._gdn, MAMBA: self._mamba, MLP: self._mlp, MOE: self._moe}
        saved = list(kinds[block.symbol](*linears(self.shape, block)))
        recomputed = set(model.recompute_modules or ()) if model.recompute_granularity == "selective" else set()
        dropped = sum(size for size, modules in saved if recomputed & set(modules.split()))
        dropout_mask = self.hidden / self.element if model.hidden_dropout else 0
        norm_input = 0 if self._is_fused(block.symbol) else self.hidden
        kept = norm_input + dropout_mask + sum(size for size, _ in saved) - dropped
        return Footprint(kept, dropped + self._scratch(block))

    def _input(self, linear: Linear, *, held_anyway: bool = False) -> float:
        """A weight's gradient needs its input. A frozen layer keeps none, but its adapter does."""
        adapted = is_adapted(self.peft, linear)
        if self.peft is not None and not adapted:
            return 0
        low_rank = self.peft.dim * self.element if adapted else 0
        if linear.experts:
            width = linear.inputs / (1 if linear.column else self.parallel.etp)
            return self._routed_rows * (width * self.element + low_rank)
        if linear.column and adapted and self.parallel.sp > 1 and not self.peft.sequence_parallel_input_regather:
            return self.hidden * self.parallel.sp + low_rank  # the adapter gathers the whole sequence
        return low_rank + (0 if held_anyway else self.hidden if linear.column else linear.inputs * self._split)

    def _attention(self, qkv: Linear, projection: Linear) -> Saved:
        shape, model, tp = self.shape, self.shape.model, self.parallel.tp
        gated = model.attention_output_gate
        query = shape.query_width * self._split
        key = max(shape.kv_groups / tp, 1) * shape.head_dim * self.element
        yield self._input(qkv) + self._input(projection, held_anyway=not gated), ""
        yield 2 * query + 2 * key, ""  # the kernel's Q, K, V and output
        if model.qk_layernorm and not self._is_fused(ATTENTION):
            yield query + key, ""
        if gated:
            yield 2 * query + 2 * key, ""  # the gate is a view, which keeps the whole projection alive
        heads = model.num_attention_heads / tp
        if self.components.get("attention.softmax", model.attention_backend.name) in ("unfused", "local"):
            yield heads * self.context * self.element, "core_attn"
        else:
            yield heads * FP32, "core_attn"

    def _gdn(self, in_proj: Linear, out_proj: Linear) -> Saved:
        shape, model = self.shape, self.shape.model
        heads, value = model.linear_num_value_heads, shape.gdn_value_width
        before_norm = shape.gdn_conv_width - value  # Q and K as the convolution leaves them
        rule = 2 * heads * model.linear_key_head_dim + value + heads * _GDN_CHUNK  # Q, K, V and the solved triangle
        copies = 0 if model.gdn_pre_gated_delta_rule_fusion else shape.gdn_conv_width + value
        normed = 0 if model.gdn_gated_output_norm_fusion else value * self._split
        if self._is_fused(GDN):
            before_norm = copies = normed = 0
            yield self._gdn_states * self._split * self._keeps_gdn_states, ""
        yield self._input(in_proj) + (in_proj.outputs + before_norm + copies + rule + value) * self._split, "gdn"
        yield 2 * heads * FP32 / self.parallel.tp, "gdn"  # decay and write strength
        yield normed + self._input(out_proj), "gdn gdn_norm_out"

    def _mamba(self, in_proj: Linear, out_proj: Linear) -> Saved:
        """The fused scan redoes its convolution and states. It keeps its ungated output, and the norm the gated."""
        yield self._input(in_proj) + (in_proj.outputs + 2 * out_proj.inputs) * self._split + self._input(out_proj), ""

    def _mlp(self, fc1: Linear, fc2: Linear) -> Saved:
        kept = self._activation(fc1, fc2)
        if self._is_fused(MLP):  # with fused products, only the gate
            kept = fc2.inputs if "speedup.fused_products" in self.components else fc1.outputs
        yield self._input(fc1) + kept * self._split + self._input(fc2), "mlp"

    def _moe(self, fc1: Linear, fc2: Linear, *shared: Linear) -> Saved:
        model = self.shape.model
        yield self.hidden, "layernorm"  # the norm's output, for the router and the shared expert
        yield 3 * model.num_moe_experts * FP32 / self.parallel.sp, "moe"  # logits, scores and probabilities
        element = self._routed_rows * self.element / self.parallel.etp
        yield self._input(fc1) + fc1.outputs * element, "moe"
        yield (self._activation(fc1, fc2) - fc1.outputs) * element + self._input(fc2), "moe moe_act"
        if shared:
            inputs = self._input(shared[0], held_anyway=True) + self._input(shared[1])
            ungated = self.hidden if model.moe_shared_expert_gate else 0
            yield inputs + self._activation(*shared) * self._split + ungated, "moe shared_experts"

    def _activation(self, fc1: Linear, fc2: Linear) -> int:
        """Elements that the activation function keeps: its input, and unless it is fused, each product's factors."""
        model = self.shape.model
        if model.bias_activation_fusion or (fc1.experts and model.use_fused_weighted_squared_relu):
            return fc1.outputs
        return fc1.outputs + fc2.inputs * (2 * model.gated_linear_unit + bool(fc1.experts))

    def _scratch(self, block: Block) -> float:
        """Gradients and temporaries at the fullest point of a block's backward pass."""
        shape, model = self.shape, self.shape.model
        first, second, *_ = linears(shape, block)
        stream = self.hidden * (1 + self.parallel.sp)  # the residual's gradient, and the block's after a gather
        if block.symbol == MOE:
            gathered = self.parallel.ep * self.parallel.etp if model.moe_token_dispatcher_type == "allgather" else 0
            in_transit = 2 * model.hidden_size + (first.outputs + second.inputs) / self.parallel.etp  # sent, received
            return stream + self._routed_rows * in_transit * self.element + 2 * gathered * self.hidden
        elements: float = first.outputs + second.inputs
        if block.symbol == GDN:  # states at each chunk; FLA also stores their gradients, and three tensors like V
            states = 0 if self._keeps_gdn_states else self._gdn_states
            lean = self.components.get("attention.gdn") == "flash_qla"
            elements += states if lean else 2 * states + 3 * shape.gdn_value_width
        elif block.symbol == MAMBA:  # the convolution again, and FP32 states at each chunk with their gradients
            states = shape.mamba_width * model.mamba_state_dim / getattr(model, "mamba_chunk_size", _MAMBA_CHUNK)
            elements += 2 * shape.mamba_conv_width + 2 * states * FP32 / self.element
        return stream + elements * self._split
