"""Compare a folder that an export wrote, as transformers and PEFT load it, with the checkpoint."""

import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from core_hooks.api.errors import MegaplugError
from core_hooks.launch.worker import usable_threads
from core_hooks.proof.attempt import run_comparison
from core_hooks.proof.compare import compare
from core_hooks.proof.loss import mean_loss
from core_hooks.proof.precision import Precision
from core_hooks.proof.reference import Changes, Reference
from core_hooks.proof.verdict import ALLOW_MISMATCH_FLAG, MismatchError, UnverifiableError, Verdict, export_line
from core_hooks.registry.catalog import Catalog
from core_hooks.runs.held_out import HeldOutSample
from core_hooks.verbs.export import vllm
from core_hooks.verbs.export.architecture import hf_config
from core_hooks.verbs.export.checkpoint_trace import trace_checkpoint
from core_hooks.verbs.export.job import ExportJob
from core_hooks.verbs.export.opening import OpenRun, open_run
from core_hooks.verbs.export.shards import Tensors
from core_hooks.verbs.export.trace_feed import Send, TraceFeed
from core_hooks.weights.folder import WeightFolder

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


class ExportProof:
    """This verifies an export. A forked child runs Megatron's model of the checkpoint while the export is written."""

    def __init__(self, job: ExportJob, catalog: Catalog, scratch: Path, *, can_run_model: bool) -> None:
        """Create it before torch has started threads or a process group, which a fork does not inherit."""
        self._feed = TraceFeed(partial(_trace, job, catalog), scratch) if can_run_model else None
        self._share_threads()

    def verify(self, job: ExportJob, run: OpenRun, folder: Path) -> Verdict:
        """Compare the weights in `folder` with the checkpoint. Refuse a mismatch, unless the job allows it."""
        feed = self._feed

        def comparison() -> str:
            reference = _reference(job, run, folder)
            if feed is None:
                raise UnverifiableError("it takes the cpu plugin to run the checkpoint")

            def wait_for_layer(index: int) -> None:
                feed.receive_through(index)
                self._share_threads()

            trace, layers = feed.start()
            return compare(reference, trace, layers, _precision(job, run), wait_for_layer)

        verdict = run_comparison(comparison, time.monotonic())
        # After a mismatch the child may still be writing into the scratch folder, which is about to be removed.
        if feed:
            feed.join()
        if verdict.status == "mismatch" and not job.allow_mismatch:
            raise MegaplugError(
                f"{export_line(verdict)} So nothing was exported. {ALLOW_MISMATCH_FLAG} exports it anyway."
            )
        return verdict

    def mean_loss(self, job: ExportJob, run: OpenRun, folder: Path, samples: list[HeldOutSample]) -> float:
        """Return the loss of the weights in `folder`, as transformers and PEFT load them."""
        self._share_threads()
        return mean_loss(_reference(job, run, folder), samples)

    def sharing_threads(self, tensors: Tensors) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield the tensors. Once the child has ended, the rest of them are merged on its threads too."""
        for pair in tensors:
            yield pair
            self._share_threads()

    def _share_threads(self) -> None:
        """While the child runs, the two processes together have no more threads than there are cores."""
        in_child = _child_threads() if self._feed and self._feed.is_running else 0
        threads = max(1, usable_threads() - in_child)
        if threads != torch.get_num_threads():  # Setting it starts threads.
            torch.set_num_threads(threads)


def _trace(job: ExportJob, catalog: Catalog, send: Send) -> None:
    """This runs in the child."""
    torch.set_num_threads(_child_threads())
    with open_run(replace(job, dtype="float32"), catalog, checks_pin=False) as run:
        layer_count = hf_config(run.bridge).get_text_config().num_hidden_layers
        trace_checkpoint(run.trained, layer_count, _stored_dtype(job, run), _seq_length(job, run), send)


def _child_threads() -> int:
    return max(1, usable_threads() // 2)


def _seq_length(job: ExportJob, run: OpenRun) -> int:
    """An adapter is written too quickly to hide the child's time, so it gets fewer tokens. Experts need them all."""
    has_experts = run.manifest["config"]["model"]["num_moe_experts"]
    return 32 if job.adapter and not has_experts else 64


def _reference(job: ExportJob, run: OpenRun, folder: Path) -> Reference:
    """Return transformers' model of the export. An adapter goes on its base, or on the copy of that made for vLLM."""
    cpu = torch.device("cpu")
    if not job.adapter:
        return Reference(_read_exported_weights(folder), cpu, Changes())
    assert run.source
    copied_base = folder / vllm.BASE_FOLDER
    base = _read_exported_weights(copied_base) if job.adapter == "vllm" and copied_base.is_dir() else run.source.weights
    return Reference(base, cpu, Changes(adapter=folder, tokens=run.trained.vocabulary.size))


def _read_exported_weights(folder: Path) -> WeightFolder:
    try:
        return WeightFolder(folder)
    except MegaplugError as error:
        raise MismatchError(f"in its files: {str(error).partition('. ')[0]}") from error


def _precision(job: ExportJob, run: OpenRun) -> Precision:
    """Both sides compute in FP32, so they may differ only as far as the export has rounded its weights."""
    is_merged = run.trained.peft and not job.adapter
    is_shifted = run.trained.shifts_norm_weights and not job.adapter
    is_rounded = is_merged or is_shifted or job.dtype != run.dtype
    return Precision.of(getattr(torch, job.dtype) if is_rounded else torch.float32)


def _stored_dtype(job: ExportJob, run: OpenRun) -> torch.dtype:
    """Return a type that holds the checkpoint's matrices, or under LoRA the base's, without rounding them."""
    trained = getattr(torch, run.dtype)
    has_new_rows = bool(run.trained.vocabulary.changed_tokens)
    if run.trained.peft and run.source and not (job.base_checkpoint or has_new_rows):
        return _DTYPES.get(run.source.dtype, trained)  # A quantised base is read in the run's type.
    return trained
