"""The speedup `shared_prefixes`."""

from dataclasses import replace

from core_hooks import Config, Footprint, Machine, Speedup, Stages, lazy
from megaplug_fast.speedups import architecture, fused_attention, fused_gdn, fused_mlp, rules

_FUSED_LAYERS = {architecture.ATTENTION: fused_attention, architecture.MLP: fused_mlp, "G": fused_gdn}


def _unavailable(machine: Machine, config: Config) -> str | None:
    model = config.model
    symbols = architecture.branch_symbols(model) - {"|", "/"}
    if architecture.MOE in symbols:
        return "it needs a dense model, since routers count every copy of a token"
    if not symbols or symbols - _FUSED_LAYERS.keys():
        return "it needs a model of only attention, GDN and dense MLP layers"
    if model.position_embedding_type == "learned_absolute":
        return "it does not support model.position_embedding_type=learned_absolute"
    for symbol in sorted(symbols):
        if reason := (speedup := _FUSED_LAYERS[symbol].SPEEDUP).unavailable(machine, config):
            return f"it needs {speedup.name}, and {reason}"
    return (
        rules.needs_one(config, "pipeline_model_parallel_size")
        or rules.needs_one(config, "context_parallel_size")
        or rules.refuses(model, "sequence_parallel attention_dropout distribute_saved_activations")
        or rules.refuses(config.peft, "dropout", "peft")
    )


def _memory(machine: Machine, config: Config, footprint: Footprint) -> Footprint:
    """The samples may share little. Attention then saves its output, and the next GEMM a copy of nearly all of it."""
    if footprint.part != "attention":
        return footprint
    model = config.model
    channels = model.num_attention_heads * architecture.head_size(model) / model.tensor_model_parallel_size
    heads = footprint.kept["heads"] + channels * model.params_dtype.itemsize
    return replace(footprint, kept={**footprint.kept, "heads": heads})


SPEEDUP = Speedup(
    name="shared_prefixes",
    summary="Samples of a micro-batch that begin alike, as a prompt's answers do, compute that beginning once",
    unavailable=_unavailable,
    memory=_memory,
    install=lazy("megaplug_fast.step.shared_prefixes:install"),
    kernels=lazy("megaplug_fast.step.shared_prefixes:kernels"),
    stages=Stages(forward=lazy("megaplug_fast.step.shared_prefixes:forward")),
    needs=("host_batch",),
)
