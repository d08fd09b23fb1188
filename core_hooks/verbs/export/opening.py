"""Open a run for export: check its checkpoints and its base model, and build its model without reading any weight."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from core_hooks import upstream
from core_hooks.api.records import ModelProvider
from core_hooks.registry.catalog import Catalog
from core_hooks.runs import checksums
from core_hooks.runs.checkpoints import Checkpoints
from core_hooks.runs.folder import RunFolder
from core_hooks.runs.migrations import adapted_raw_fp8_codes, predates_tied_head_fix, raw_fp8_codes_error
from core_hooks.runs.pin import checkpoint_checksum
from core_hooks.upstream import tied_head
from core_hooks.verbs.export import skeleton
from core_hooks.verbs.export.architecture import find_bridge, update_hf_config
from core_hooks.verbs.export.job import ExportJob
from core_hooks.verbs.export.source import TensorChecker, pin_check
from core_hooks.verbs.export.tokenizer import load_tokenizer
from core_hooks.verbs.export.trained import TrainedModel
from core_hooks.verbs.export.vocabulary import Vocabulary
from core_hooks.verbs.export.weights import SourceWeights
from core_hooks.weights.folder import WeightFolder


@dataclass(frozen=True)
class OpenRun:
    """This holds a run and its model, of which no weight has been read yet."""

    manifest: dict[str, Any]
    bridge: Any
    trained: TrainedModel
    source: SourceWeights | None
    tokenizer: Any
    edits: dict[str, Any]
    """The run changed these keys of the Hugging Face config."""

    @property
    def dtype(self) -> str:
        """Return the type in which the run trained, which may differ from the export's."""
        return self.manifest["config"]["model"]["params_dtype"]


def verify_checkpoints(job: ExportJob) -> None:
    """Refuse a checkpoint that is damaged, and a base checkpoint other than the one that LoRA adapted."""
    checksums.require_intact(Path(job.checkpoint), "Export it with --step {step}.")
    if job.base_checkpoint:
        checksums.require_intact(
            Path(job.base_checkpoint), "But LoRA adapted the damaged one, so restore that from a copy."
        )
        pin_check(job.run).checkpoint(job.base_checkpoint, checkpoint_checksum(Path(job.base_checkpoint)))


@contextlib.contextmanager
def open_run(job: ExportJob, catalog: Catalog, *, checks_pin: bool = True) -> Iterator[OpenRun]:
    """With `checks_pin`, every tensor that is read from the source must match the checksum that the run pinned."""
    manifest = RunFolder(Path(job.run)).require_manifest()
    dtype = getattr(torch, manifest["config"]["model"]["params_dtype"])
    source = None
    if job.source:
        check_tensor = TensorChecker(job.source, job.pinned_by) if checks_pin else None
        source = SourceWeights(WeightFolder(job.source, dtype, check_tensor))
        if adapted_raw_fp8_codes(manifest, job.source) and not job.base_checkpoint:
            raise raw_fp8_codes_error(manifest)
    with upstream.reading_hf_weights(lambda path: source.weights if source else WeightFolder(path)):
        yield _open(job, catalog, manifest, source)


def _open(job: ExportJob, catalog: Catalog, manifest: dict[str, Any], source: SourceWeights | None) -> OpenRun:
    saved_config = Checkpoints.config_in(Path(job.checkpoint))
    tokenizer = load_tokenizer(manifest, job.source, pin_check(job.run))
    component = manifest["components"].get("model")
    provider = catalog.find(ModelProvider, component["name"], "model").record if component else None
    bridge = find_bridge(manifest, provider, job.source)
    vocabulary = Vocabulary(job, manifest, saved_config)
    edits = update_hf_config(bridge, manifest, _resolved_fields(manifest, vocabulary, job))
    chunk = skeleton.build(bridge, manifest["config"]["model"], job.dtype, catalog, provider)
    skeleton.apply_fixes_of_run(chunk, manifest, saved_config)
    trained = TrainedModel(bridge, chunk, job, saved_config, source, vocabulary)
    if predates_tied_head_fix(manifest) and tied_head.adapts_tied_head_twice(manifest["config"]["model"]):
        trained.double_tied_head()
    return OpenRun(manifest, bridge, trained, source, tokenizer, edits)


def _resolved_fields(manifest: dict[str, Any], vocabulary: Vocabulary, job: ExportJob) -> dict[str, Any]:
    """Return the fields of the model that the exported config must have, whether or not the run overrode them."""
    fields = {"vocab_size": vocabulary.size}
    # A source's multi-token prediction layers are copied even if the run left them out, so its config keeps them.
    if not job.source:
        fields["mtp_num_layers"] = manifest["config"]["model"]["mtp_num_layers"]
    return fields
