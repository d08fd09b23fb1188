"""Questions about Bridge's config that components share."""

from core_hooks.api.types import Config

_PACKING_FIELDS = ("enable_offline_packing", "enable_in_batch_packing", "enable_global_batch_packing")


def is_packed(config: Config) -> bool:
    """Whether several samples share a row (THD), whichever way they are packed."""
    return any(getattr(config.dataset, name, False) for name in (*_PACKING_FIELDS, "inter_document_masking"))
