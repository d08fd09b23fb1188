"""Give EXAONE 4 an attention that takes packed rows and context parallelism."""

from core_hooks.api.seams import Seam

_CORE_ATTENTION = Seam(
    "megatron.bridge.models.exaone.exaone4.exaone4_provider:DotProductAttention", "packed rows in EXAONE 4"
)


def use_te_attention() -> None:
    """Bridge's layer spec names Core's own attention, although its other modules are Transformer Engine's."""
    from megatron.core.extensions.transformer_engine import TEDotProductAttention

    _CORE_ATTENTION.replace(TEDotProductAttention)
