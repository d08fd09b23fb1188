"""The speedup `merged_rows`."""

import math
from dataclasses import replace

from core_hooks import Config, Footprint, Machine, Merge, Speedup, Stages, lazy
from megaplug_fast.speedups import layer, rules
from megaplug_fast.speedups.fused_experts import unsupported_router_setting


def rows_at_once(config: Config, rows: int) -> int:
    """Split a rank's `rows` of a step into as few equal groups as the token budget allows. Return a group's size."""
    groups = math.ceil(rows / _max_rows(config))
    return math.ceil(rows / groups)


def rows_in_a_pass(config: Config) -> int:
    return rows_at_once(config, config.train.global_batch_size // config.data_parallel_size)


def _max_rows(config: Config) -> int:
    model = config.model
    return (model.max_seqlen_per_dp_cp_rank or 0) * model.context_parallel_size // config.dataset.seq_length


def _unavailable(machine: Machine, config: Config) -> str | None:
    model = config.model
    if not getattr(config.dataset, "enable_offline_packing", False):
        return "it needs rows that are packed offline"
    if _max_rows(config) < 2:
        tokens = math.ceil(2 * config.dataset.seq_length / model.context_parallel_size)
        return f"the token budget holds only one row, and two rows take max_tokens_per_gpu={tokens}"
    if not model.calculate_per_token_loss:
        return "each row's loss is its own mean; set model.calculate_per_token_loss=true"
    if model.num_moe_experts:
        if reason := layer.needs_branch_kernels(machine, config, "E"):
            return reason
        if setting := unsupported_router_setting(model) or (
            layer.may_adapt(config.peft, "router") and "an adapter on the router"
        ):
            return f"it cannot keep each row's routing apart with {setting}"
    layout = rules.needs_one(config, "pipeline_model_parallel_size") or rules.needs_eager(config)
    return layout or rules.refuses(model, "mtp_num_layers overlap_moe_expert_parallel_comm")


def _memory(machine: Machine, config: Config, footprint: Footprint) -> Footprint:
    if footprint.part != "micro_batch":
        return footprint
    return replace(footprint, tokens=footprint.tokens * rows_in_a_pass(config))


SPEEDUP = Speedup(
    name="merged_rows",
    summary="Several packed rows in one pass, up to model.max_seqlen_per_dp_cp_rank tokens",
    unavailable=_unavailable,
    memory=_memory,
    install=lazy("megaplug_fast.step.merged_rows:install"),
    stages=Stages(merge=Merge(count=rows_at_once, merge=lazy("megaplug_fast.step.merged_rows:merge"))),
    needs=("host_batch",),
)
