"""List the norms of each kind of block."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from core_hooks.shape.heads import attention_heads
from core_hooks.shape.linears import Block
from core_hooks.shape.model import ATTENTION, MOE, PER_LAYER_INPUT, Shape

type NormPlace = Literal["input", "latent", "head", "output"]


@dataclass(frozen=True)
class Norm:
    place: NormPlace
    width: int
    is_eager: bool = False
    """Gemma 4 has norms of separate torch operations in FP32, where other models have one fused kernel."""

    rows: int = 1
    """It normalizes this many vectors of each token. A norm of heads has one for each head."""

    has_weight: bool = True


def block_norms(shape: Shape, block: Block) -> list[Norm]:
    hidden_size = shape.model.hidden_size
    if block.symbol == PER_LAYER_INPUT:
        return [Norm("output", hidden_size, is_eager=True)]
    if block.symbol == MOE and shape.is_gemma4:
        # The router, the experts and the shared expert each normalize the input. The outputs of the last two are
        # normalized, and so is their sum.
        return 3 * [Norm("input", hidden_size, is_eager=True), Norm("output", hidden_size, is_eager=True)]

    norms = [Norm("input", hidden_size, shape.is_dense_gemma4)]
    if block.symbol == ATTENTION:
        norms += _latent_norms(shape) if shape.has_latent_attention else _head_norms(shape, block)
    if shape.has_post_norms:
        norms.append(Norm("output", hidden_size, shape.is_dense_gemma4))
    return norms


def _latent_norms(shape: Shape) -> list[Norm]:
    model: Any = shape.model
    if not model.qk_layernorm:
        return []
    return [Norm("latent", rank) for rank in (model.q_lora_rank, model.kv_lora_rank) if rank]


def _head_norms(shape: Shape, block: Block) -> Iterator[Norm]:
    heads = attention_heads(shape, block.variant)
    is_eager = shape.is_dense_gemma4
    kv_rows = 0 if block.variant.shares_kv else heads.kv_groups
    if shape.model.qk_layernorm or shape.is_dense_gemma4:
        yield Norm("head", heads.key_dim, is_eager, heads.query_heads)
        yield Norm("head", heads.key_dim, is_eager, kv_rows)
    if shape.is_gemma4:
        yield Norm("head", heads.value_dim, is_eager=True, rows=kv_rows, has_weight=False)
