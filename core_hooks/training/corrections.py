"""Correct Bridge's model where it differs from transformers', unless the run began before those corrections."""

from typing import TextIO

import torch

from core_hooks.api.errors import MegaplugError
from core_hooks.api.types import Chunk, Config
from core_hooks.plan.pinned_base import hf_base
from core_hooks.plan.plan import Plan
from core_hooks.plan.starting_adapter import starting_adapter
from core_hooks.runs.migrations import (
    Manifest,
    adapted_raw_fp8_codes,
    adapts_head,
    first_trainer,
    predates_model_corrections,
    raw_fp8_codes_error,
)
from core_hooks.runs.provenance import manifest_of_checkpoint
from core_hooks.upstream import mends
from core_hooks.upstream.tied_head import adapts_tied_head_twice


def apply_model_corrections(plan: Plan, terminal: TextIO, chunks: list[Chunk]) -> None:
    _require_compatible_starting_adapter(plan, chunks)
    warning = correct_model(plan.config, plan.start.continued, chunks)
    if warning and torch.distributed.get_rank() == 0:
        print(warning, file=terminal, flush=True)


def correct_model(config: Config, continued: Manifest | None, chunks: list[Chunk]) -> str | None:
    """Return a warning if the `continued` run keeps a fault that rules out an export."""
    _require_real_base_weights(config, continued)
    if not (continued and predates_model_corrections(continued)):
        mends.mend_model(chunks)
        return None
    mends.complete_model(chunks)
    if fault := mends.unmended_fault(chunks, config.peft):
        return (
            f"warning: This run began with {first_trainer(continued)}, which {fault}. It goes on as it began, "
            "so it cannot be exported. Train again from the base, in a new folder."
        )
    return None


def _require_real_base_weights(config: Config, adapters_manifest: Manifest | None) -> None:
    base = hf_base(config)
    if base and adapters_manifest and adapted_raw_fp8_codes(adapters_manifest, base):
        raise raw_fp8_codes_error(adapters_manifest)


def _require_compatible_starting_adapter(plan: Plan, chunks: list[Chunk]) -> None:
    """A new run has the corrected model, in which an earlier release's adapter may compute something else."""
    start = None if plan.start.step else starting_adapter(plan)
    if not start or start.is_peft:
        return
    manifest = manifest_of_checkpoint(start.path)
    if not predates_model_corrections(manifest):
        return
    _require_real_base_weights(plan.config, manifest)

    model = manifest["config"]["model"]
    if fault := mends.unmended_fault(chunks, plan.config.peft):
        remedy = "Train again from the base"
    elif adapts_head(manifest) and model["share_embeddings_and_output_weights"] and adapts_tied_head_twice(model):
        fault = "adds an adapter on a tied head twice under pipeline parallelism"
        remedy = "Export that run, and go on from the export"
    else:
        return
    raise MegaplugError(
        f"The adapter in {start.path} was trained with {first_trainer(manifest)}, which {fault}. "
        f"This run would start from another model than that one. {remedy}."
    )
