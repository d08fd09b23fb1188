"""Find the number and the widths of the attention heads in one layer."""

from typing import Any, NamedTuple

from core_hooks.shape.model import Shape
from core_hooks.shape.variants import Variant
from core_hooks.upstream.mends.gemma4 import WIDEST_FUSED_HEAD


class Heads(NamedTuple):
    """A layer's heads, before tensor parallelism shards them."""

    query_heads: int
    kv_groups: int
    key_dim: int
    """The queries have this many channels too."""

    value_dim: int

    def local_kv_groups(self, tp: int) -> float:
        """With fewer groups than TP ranks, several ranks hold the same group."""
        return max(self.kv_groups / tp, 1)


def attention_heads(shape: Shape, variant: Variant) -> Heads:
    model: Any = shape.model
    count = model.num_attention_heads
    if shape.has_latent_attention:
        return Heads(count, count, model.qk_head_dim + model.qk_pos_emb_head_dim, model.v_head_dim)
    kv_groups = None
    head_dim = None
    # Gemma 4's global layers have heads of their own, which its two configs name differently.
    if variant.window is None and shape.is_dense_gemma4:
        kv_groups, head_dim = model.num_global_query_groups, model.global_kv_channels
    elif variant.window is None and shape.is_gemma4:
        kv_groups, head_dim = model.num_global_key_value_heads, model.global_head_dim
    head_dim = head_dim or shape.head_dim
    return Heads(count, kv_groups or shape.kv_groups, head_dim, head_dim)


def attends_sample_by_sample(shape: Shape, heads: Heads) -> bool:
    """Whether the heads are those of Gemma 4 that no fused kernel takes, and that go to torch's attention."""
    return shape.is_gemma4 and heads.key_dim > max(WIDEST_FUSED_HEAD, shape.head_dim)
