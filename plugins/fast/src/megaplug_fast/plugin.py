"""The hooks that declare this plugin's speedups and its weight formats."""

from collections.abc import Iterator
from dataclasses import replace
from importlib import import_module

from core_hooks import Speedup, WeightFormat, hookimpl
from megaplug_fast.base_weights import FP8, NF4
from megaplug_fast.precompile.jobs import compile_jobs_of

_SPEEDUP_NAMES = """
    fused_loss host_batch merged_rows short_attention fused_adam shared_prefixes
    fused_mlp fused_gdn fused_attention fused_mamba fused_scan fused_experts fused_products cuda_graphs
"""


@hookimpl
def megaplug_speedups() -> Iterator[Speedup]:
    for name in _SPEEDUP_NAMES.split():
        speedup = import_module(f"megaplug_fast.speedups.{name}").SPEEDUP
        yield replace(speedup, compile_jobs=compile_jobs_of(name))


@hookimpl
def megaplug_weight_formats() -> Iterator[WeightFormat]:
    yield FP8
    yield NF4
