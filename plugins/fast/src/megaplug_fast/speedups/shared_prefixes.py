"""The speedup `shared_prefixes`."""

from core_hooks import Config, Footprint, Machine, Speedup, Stages, lazy
from megaplug_fast.speedups import architecture, rules, whole_decoder

_KNOWN_BRANCHES = {architecture.ATTENTION, architecture.MLP, "G"}


def _unavailable(machine: Machine, config: Config) -> str | None:
    model = config.model
    symbols = architecture.branch_symbols(model) - {"|", "/"}
    if architecture.MOE in symbols:
        return "it needs a dense model, since routers count every copy of a token"
    if not symbols or symbols - _KNOWN_BRANCHES:
        return "it needs a model of only attention, GDN and dense MLP layers"
    if model.position_embedding_type == "learned_absolute":
        return "it does not support model.position_embedding_type=learned_absolute"
    return (
        whole_decoder.needs_fused_layers(machine, config)
        or rules.needs_one(config, "pipeline_model_parallel_size")
        or rules.needs_one(config, "context_parallel_size")
        or rules.refuses(model, "sequence_parallel attention_dropout distribute_saved_activations")
        or rules.refuses(config.peft, "dropout", "peft")
    )


def _memory(machine: Machine, config: Config, footprint: Footprint) -> Footprint:
    """The samples may share little, so no saving is counted. The output projection reads a compacted copy."""
    return whole_decoder.with_copied_output(config.model, footprint) if footprint.part == "attention" else footprint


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
