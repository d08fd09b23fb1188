"""Before step 1, compare the model as the ranks hold it with transformers' model of the same folder."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from functools import partial
from typing import Any, TextIO

import torch
from megatron.core.utils import unwrap_model

from core_hooks import upstream
from core_hooks.api.errors import MegaplugError
from core_hooks.api.types import Chunk, ForwardStep
from core_hooks.contracts.architecture import changed_architecture
from core_hooks.plan.base_weights import weight_format
from core_hooks.plan.pinned_base import hf_base
from core_hooks.plan.plan import Plan
from core_hooks.plan.starting_adapter import starting_adapter
from core_hooks.proof.attempt import run_comparison
from core_hooks.proof.compare import compare
from core_hooks.proof.precision import Precision
from core_hooks.proof.recording import Record, assemble, recording
from core_hooks.proof.reference import Changes, Reference, name_in_layers
from core_hooks.proof.sampling import choose_layers
from core_hooks.proof.streamed import Transform
from core_hooks.proof.verdict import ALLOW_MISMATCH_FLAG, UnverifiableError, Verdict
from core_hooks.step.samples import samples_of
from core_hooks.step.unshard import unknown_token_orders
from core_hooks.training.collectives import broadcast, gather
from core_hooks.training.starting_adapter import without_megatron_adapter
from core_hooks.upstream import GlobalBatch, Passes
from core_hooks.upstream.stored_weights import STORED_HF_NAMES
from core_hooks.upstream.tree import read
from core_hooks.weights.folder import WeightFolder

_MAX_TOKENS = {"cuda": 2048, "cpu": 512}
"""At most this many tokens are compared."""

_OTHER_ROUTING = (
    "moe_router_force_load_balancing",
    "moe_router_force_biased",
    "moe_expert_capacity_factor",
    "moe_input_jitter_eps",
)
"""These settings send tokens to other experts than the model's router would, or to none."""


class Proof:
    """Every rank has one. The first data-parallel replica records a micro-batch, and rank 0 compares it."""

    def __init__(self, plan: Plan, step: ForwardStep, manifest: dict[str, Any], terminal: TextIO) -> None:
        self._plan = plan
        self._step = step
        self._manifest = manifest
        self._terminal = terminal
        self._folder = hf_base(plan.config)
        self._device = plan.components.platform.record.device
        self._is_rank_zero = False
        self._reference: Reference | None = None
        self._layers: list[int] = []

    @contextlib.contextmanager
    def after_setup(self) -> Iterator[None]:
        """A new run is compared at the end of Bridge's setup, if that has loaded a Hugging Face folder."""
        has_loaded_hf = False

        @contextlib.contextmanager
        def noting_load() -> Iterator[None]:
            nonlocal has_loaded_hf
            yield
            has_loaded_hf = True

        def compare_if_new(passes: Passes, unused: object) -> None:
            if has_loaded_hf and not self._plan.start.step:
                self._run(passes)

        with upstream.around_hf_load(noting_load), upstream.after_setup(compare_if_new):
            yield

    def _run(self, passes: Passes) -> None:
        self._is_rank_zero = torch.distributed.get_rank() == 0
        start_time = time.monotonic()

        def on_rank_zero(stage: Callable[[], str]) -> Verdict:
            return broadcast(run_comparison(stage, start_time) if self._is_rank_zero else None)

        quantized_names = set().union(*gather(STORED_HF_NAMES))
        verdict = on_rank_zero(lambda: self._build_reference(quantized_names))
        if verdict.status == "match":  # So far this only means that the reference could be built.
            records = self._record(passes)
            verdict = on_rank_zero(lambda: self._compare(records))
        self._reference = None
        if self._device == "cuda":
            torch.cuda.empty_cache()
        self._report(verdict)

    def _build_reference(self, quantized_names: set[str]) -> str:
        """Build transformers' model, or raise the reason why it cannot be compared.

        `quantized_names` are the weights that the run holds in the format of `base_weights`.
        """
        config = self._plan.config
        base_format = weight_format(self._plan.components.backends)
        if config.dataset.dataloader_type == "external":
            raise UnverifiableError("an external data loader cannot be read twice")
        if base_format and base_format.rounded is None:
            raise UnverifiableError(f"base_weights={base_format.name} does not say how it rounds")
        if setting := next(unknown_token_orders(config), None):
            raise UnverifiableError(f"the order of its tokens under model.{setting} is not known")
        assert self._folder
        device = torch.device("cuda", torch.cuda.current_device()) if self._device == "cuda" else torch.device("cpu")
        start = starting_adapter(self._plan)
        rounding = None
        if base_format and base_format.rounded:
            rounding = partial(_round_like_base_weights, base_format.rounded, config.model.params_dtype)
        changes = Changes(
            adapter=start.path if start and start.is_peft else None,
            rounded=set(map(name_in_layers, quantized_names)),
            rounding=rounding,
            tokens=config.model.vocab_size,
        )
        self._reference = Reference(WeightFolder(self._folder, config.model.params_dtype), device, changes)
        self._layers = choose_layers(self._reference.layers)
        if config.model.num_layers % len(self._reference.layers):
            raise UnverifiableError(f"model.num_layers={config.model.num_layers} is not the config's number of layers")
        return ""

    def _record(self, passes: Passes) -> list[Record]:
        """Return the records on rank 0. They are broadcast one at a time, so no other rank ever holds them all."""
        layers, count = broadcast((self._layers, len(self._reference.layers)) if self._reference else None)
        chunks = unwrap_model(passes.model)
        with (
            passes.preserving_run_state(),
            passes.without_graphs_or_fp8_history(),
            without_megatron_adapter(),
            recording(chunks, layers, count, _MAX_TOKENS[self._device]) as record,
        ):
            passes.forward(self._step, _supervise_prompts(passes.first_micro_batches()))
        records = []
        for rank, is_needed in enumerate(gather(_is_record_needed(chunks[0]))):
            if is_needed:
                received = broadcast(record, rank)
                if self._is_rank_zero:
                    records.append(received)
        return records

    def _compare(self, records: list[Record]) -> str:
        assert self._reference
        model = self._plan.config.model
        gemm = None
        if getattr(model, "fp4", None):
            gemm = "fp4"
        elif model.fp8:
            gemm = "fp8"
        precision = Precision.of(model.params_dtype, self._device, gemm)
        return compare(self._reference, assemble(records), self._layers, precision)

    def _report(self, verdict: Verdict) -> None:
        changed = self._changed_on_purpose() if verdict.status == "mismatch" else []
        if changed:
            reason = f"{', '.join(changed)} changed it on purpose; the two differ {verdict.detail}"
            verdict = replace(verdict, status="unverified", detail=reason)
        line = verdict.line("the model", "transformers")
        if verdict.status == "mismatch" and not self._plan.request.allow_mismatch:
            raise MegaplugError(
                f"{line} The run would train another model than {self._folder}. Try speedups=none and other "
                f"backends to find the cause, or add {ALLOW_MISMATCH_FLAG} to train it anyway."
            )
        self._manifest["proof"] = asdict(verdict)
        if self._is_rank_zero:
            print(line, file=self._terminal, flush=True)

    def _changed_on_purpose(self) -> list[str]:
        """Return the settings with which the user made the model differ from its Hugging Face folder."""
        config = self._plan.config
        routing = [name for name in _OTHER_ROUTING if config.model.num_moe_experts and read(config, f"model.{name}")]
        return [f"model.{name}" for name in sorted({*changed_architecture(self._plan.convergence_changes), *routing})]


def _round_like_base_weights(rounded: Transform, dtype: torch.dtype, rows: torch.Tensor) -> torch.Tensor:
    """A weight is rounded to the parameter's dtype as it loads, then to the format, and back for each GEMM."""
    return rounded(rows.to(dtype).float()).to(dtype).float()


def _is_record_needed(chunk: Chunk) -> bool:
    """Without sequence parallelism, every TP rank has the same hidden states."""
    groups = chunk.pg_collection
    return groups.dp.rank() == 0 and (groups.tp.rank() == 0 or bool(chunk.config.sequence_parallel))


def _supervise_prompts(batch: GlobalBatch) -> GlobalBatch:
    """The last layer and the head may skip tokens that are not supervised, so this supervises the prompts too."""
    parts = []
    for part in batch.parts:
        if isinstance(part, dict) and part["loss_mask"].ndim == 2:
            mask = part["loss_mask"].clone()
            for sample in samples_of(part):
                mask[sample.row, sample.start : sample.supervised[-1]] = 1
            part = part | {"loss_mask": mask * (part["labels"] >= 0)}
        parts.append(part)
    return replace(batch, parts=parts)
