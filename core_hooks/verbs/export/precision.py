"""Cast each exported tensor to its type, and refuse a tensor that is not finite."""

import math
from collections.abc import Iterator
from functools import partial

import torch

from core_hooks.api.errors import MegaplugError
from core_hooks.verbs.export import ruin
from core_hooks.verbs.export.job import ExportJob
from core_hooks.verbs.export.shards import Tensors
from core_hooks.verbs.export.weights import SourceWeights
from core_hooks.weights.background import in_background

_ROUTING_BIASES = ("e_score_correction_bias", "expert_bias")
"""Experts' scores can differ by less than BF16 resolves, so rounding these would send tokens to other experts."""


def keeps_in_fp32(source: SourceWeights | None, name: str) -> bool:
    return name.endswith(_ROUTING_BIASES) or bool(source and source.keeps_in_fp32(name))


def in_export_dtype(
    tensors: Tensors, job: ExportJob, trained_dtype: str, source: SourceWeights | None
) -> Iterator[tuple[str, torch.Tensor]]:
    """Cast the tensors to `job.dtype`. If the run trained in that type, each tensor keeps the type that it had.

    A thread checks each tensor meanwhile, so one that is not finite is refused after it was yielded.
    """
    with in_background(computes=True) as submit:
        for name, tensor in tensors:
            # Releasing a parameter replaces its data, which the check may still need.
            trained = exported = tensor.detach()
            if trained.is_floating_point():
                if job.dtype != trained_dtype and not keeps_in_fp32(source, name):
                    exported = trained.to(getattr(torch, job.dtype))
                if not job.allow_ruined:
                    submit(partial(_require_finite, job, name, trained, exported), trained.nbytes)
            yield name, exported


def _require_finite(job: ExportJob, name: str, trained: torch.Tensor, exported: torch.Tensor) -> None:
    if not _is_finite(trained):
        raise ruin.ruined_error(job.run, job.step, f"{name} is not finite")
    if exported is not trained and job.dtype == "float16" and not _is_finite(exported):
        raise MegaplugError(f"{name} is too large for float16. Export it with --dtype bfloat16.")


def _is_finite(tensor: torch.Tensor) -> bool:
    """Check only the minimum and the maximum, which needs no mask of the tensor's size. A NaN propagates to both."""
    return not tensor.numel() or all(map(math.isfinite, tensor.aminmax()))
