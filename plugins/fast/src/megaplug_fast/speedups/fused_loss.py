"""The speedup `fused_loss`."""

from dataclasses import replace

from core_hooks import Config, Footprint, Machine, Speedup, Stages, Work, lazy
from megaplug_fast.speedups import rules

CHUNK_BYTES = 5 * 2**28
"""At most this many bytes of logits exist at once. Each chunk updates the whole weight gradient, so few are best."""

_REFUSED = """
    use_mup logit_dtype defer_embedding_wgrad_compute overlap_moe_expert_parallel_comm mtp_kl_loss_weight
    fp16_lm_cross_entropy batch_invariant_mode
"""
_GEMMA = "megatron.bridge.models.gemma.gemma4_provider:Gemma4ModelProvider"


def _unavailable(machine: Machine, config: Config) -> str | None:
    if any("output_layer" in name for name in getattr(config.peft, "target_modules", None) or ()):
        return "it does not support an adapter on the output layer; take that out of peft.target_modules"
    if getattr(config.model, "cuda_graph_impl", None) == "full_iteration":
        return (
            "its shapes change with each batch, so it cannot be in a CUDA graph; choose another model.cuda_graph_impl"
        )
    triton = rules.needs_triton(machine) if machine.hardware.is_gpu else None
    reason = triton or rules.needs_plain_gradients(config) or rules.refuses(config.model, _REFUSED, owner=rules.GPT)
    return reason or rules.refuses(config.model, "final_logit_softcapping", owner=_GEMMA)


def _memory(machine: Machine, config: Config, footprint: Footprint) -> Footprint:
    if footprint.part != "loss":
        return footprint
    return replace(footprint, kept={"logits": min(footprint.kept["logits"], CHUNK_BYTES / footprint.tokens)})


def _work(machine: Machine, config: Config, work: Work) -> Work:
    if work.part != "loss":
        return work
    traffic = {name: size * work.learned for name, size in work.without("softmax").traffic.items()}
    return replace(work, products=work.products * work.learned, traffic=traffic)


SPEEDUP = Speedup(
    name="fused_loss",
    summary="The output layer and cross entropy on supervised tokens only, a chunk at a time",
    unavailable=_unavailable,
    memory=_memory,
    work=_work,
    install=lazy("megaplug_fast.step.loss:install"),
    stages=Stages(
        head=lazy("megaplug_fast.step.loss:FusedHead"), softmax=lazy("megaplug_fast.step.loss:softmax_kernels")
    ),
    kernels=lazy("megaplug_fast.step.loss:kernels"),
)
