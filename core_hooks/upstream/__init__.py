"""The host's patches of Bridge, Core, torch and transformers. Each module declares its own as `Seam` constants."""

from core_hooks.upstream.adapter_gradients import keep_adapter_gradients
from core_hooks.upstream.adapter_rows import resuming_adapters_at_any_tp, saved_tp_of
from core_hooks.upstream.compilers import watching_compiles
from core_hooks.upstream.config import (
    apply_precision,
    build_datasets,
    explain,
    hf_names,
    hiding_secrets,
    is_config,
    named_function,
    named_precision,
    resolve,
    simulating_hardware,
)
from core_hooks.upstream.groups import collective_counts, step_process_groups
from core_hooks.upstream.hf_source import reading_hf_weights
from core_hooks.upstream.importing import import_after
from core_hooks.upstream.loop import (
    allowing_changed_learning_rates,
    before_training,
    saving,
    set_allocator,
    skip_compiling_helpers,
    train,
)
from core_hooks.upstream.model import (
    adapters_from,
    attention_kernels,
    before_wrapping,
    dispatcher_classes,
    forcing_vocabulary_size,
    replace_dispatchers,
    supply_missing_apex,
)
from core_hooks.upstream.passes import GlobalBatch, Passes
from core_hooks.upstream.saved_config import before_committing
from core_hooks.upstream.seams import check
from core_hooks.upstream.start import after_setup, around_hf_load, before_resuming
from core_hooks.upstream.stored_weights import storing_base_weights
from core_hooks.upstream.weights import conversion_tasks, convert_to_hf, load_from_hf, loading_without_copies

__all__ = [
    "GlobalBatch",
    "Passes",
    "adapters_from",
    "after_setup",
    "allowing_changed_learning_rates",
    "apply_precision",
    "around_hf_load",
    "attention_kernels",
    "before_committing",
    "before_resuming",
    "before_training",
    "before_wrapping",
    "build_datasets",
    "check",
    "collective_counts",
    "conversion_tasks",
    "convert_to_hf",
    "dispatcher_classes",
    "explain",
    "forcing_vocabulary_size",
    "hf_names",
    "hiding_secrets",
    "import_after",
    "is_config",
    "keep_adapter_gradients",
    "load_from_hf",
    "loading_without_copies",
    "named_function",
    "named_precision",
    "reading_hf_weights",
    "replace_dispatchers",
    "resolve",
    "resuming_adapters_at_any_tp",
    "saved_tp_of",
    "saving",
    "set_allocator",
    "simulating_hardware",
    "skip_compiling_helpers",
    "step_process_groups",
    "storing_base_weights",
    "supply_missing_apex",
    "train",
    "watching_compiles",
]
