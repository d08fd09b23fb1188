"""Corrections to a built model, where Bridge or Core computes another function than transformers does.

Each mend leaves alone a model that lacks its fault. None changes a parameter, so checkpoints stay Bridge's own.
"""

from core_hooks.api.types import Chunk
from core_hooks.upstream.mends import exaone4, gemma4, norms, yarn


def mend_layer_specs() -> None:
    """Call this before the model is built. It leaves the model's function as it is."""
    exaone4.use_te_attention()


def mend_model(chunks: list[Chunk]) -> None:
    """Apply every mend, once the chunks are built and before PEFT wraps their layers. A second call changes nothing."""
    for chunk in chunks:
        norms.move_post_norms_after_adapters(chunk)
        norms.set_post_norm_epsilon(chunk)
        norms.set_latent_norm_epsilon(chunk)
        norms.set_mamba_norm_epsilon(chunk)
        yarn.rotate_only_rotary_channels(chunk)
    complete_model(chunks)


def complete_model(chunks: list[Chunk]) -> None:
    """Apply only the mends that leave the model's function as it is, and that any run can therefore take."""
    for chunk in chunks:
        gemma4.attend_within_packed_samples(chunk)
        gemma4.attend_with_wide_heads(chunk)
        gemma4.name_checkpoint_entries_as_parameters(chunk)


def unmended_fault(chunks: list[Chunk], peft: object) -> str | None:
    """Say why transformers cannot compute what these chunks learn without the mends. Call it before PEFT wraps them."""
    if any(norms.adapts_after_post_norm(chunk, peft) for chunk in chunks):
        return "adds the adapters of linear_proj and linear_fc2 after their post-norms, where no weight can hold them"
    if any(map(yarn.rotates_too_many_channels, chunks)):
        return "applies YaRN to whole attention heads, while this model rotates only a part of each"
    return None
