"""The hooks."""

from collections.abc import Iterator
from typing import Any

from core_hooks import Speedup, hookimpl, lazy
from megaplug_fast import support

_LAYERS = {
    "fused_mlp": "Dense MLP layers with the residual, norm and activation fused",
    "fused_gdn": "GDN layers with one pass each way around the gated delta rule",
    "fused_attention": "Attention layers with one pass each way around the softmax kernel",
    "fused_mamba": "Mamba layers with the residual and norm fused",
    "fused_experts": "MoE layers whose experts are all local, with the counts on the device",
}


@hookimpl
def megaplug_speedups() -> Iterator[Speedup]:
    yield Speedup(
        name="fused_loss",
        summary="The output layer and cross entropy on supervised tokens only, a chunk at a time",
        unavailable=support.fused_loss,
        install=lazy("megaplug_fast.loss.install:install"),
        wrap_step=lazy("megaplug_fast.loss.install:wrap_step"),
        kernels=lazy("megaplug_fast.loss.install:kernels"),
    )
    yield Speedup(
        name="host_batch",
        summary="Sample boundaries from the loader, so that the host never waits for the GPU",
        unavailable=support.host_batch,
        install=lazy("megaplug_fast.host_batch:install"),
        wrap_step=lazy("megaplug_fast.host_batch:wrap_step"),
    )
    yield Speedup(
        name="short_attention",
        summary="PyTorch's FlashAttention for rows whose samples have at most 1,024 tokens",
        unavailable=support.short_attention,
        install=lazy("megaplug_fast.short_attention:install"),
        kernels=lazy("megaplug_fast.short_attention:kernels"),
        bypasses=("attention.softmax",),
    )
    yield Speedup(
        name="fused_adam",
        summary="Averaging, clipping, AdamW and the copy to BF16 in one pass",
        unavailable=support.fused_adam,
        install_optimizer=lazy("megaplug_fast.optimizer:install"),
    )
    for name, summary in _LAYERS.items():
        experts: dict[str, Any] = {"bypasses": ("dispatcher",), "configure": _without_overlap}
        yield Speedup(
            name=name,
            summary=summary,
            unavailable=getattr(support, name),
            install=lazy("megaplug_fast.layers.install:install", name),
            kernels=lazy("megaplug_fast.layers.install:kernels", name),
            **experts if name == "fused_experts" else {},
        )
    yield Speedup(
        name="fused_products",
        summary="The loss's exponentials and dense SwiGLU inside QuACK's matrix products",
        unavailable=support.fused_products,
        install=lazy("megaplug_fast.products:install"),
        kernels=lazy("megaplug_fast.products:kernels"),
        needs=("fused_loss",),
    )


def _without_overlap(config: Any) -> None:
    config.model.moe_shared_expert_overlap = False  # there is no exchange to hide the shared expert behind
