"""The speedup `fused_products`: an offer that `fused_loss` and `fused_mlp` take up where they find it."""

from typing import Any

from torch import Tensor

from megaplug_fast import upstream


class Products:
    """QuACK's kernels, imported on first use, and a note of the ones that ran."""

    def __init__(self) -> None:
        self.ran: set[str] = set()

    def swiglu(self, x: Tensor, first: Tensor, second: Tensor, residual: Tensor) -> Tensor:
        from megaplug_fast.kernels.swiglu import swiglu_block

        self.ran.add("QuACK products with SwiGLU")
        return swiglu_block(x, first, second, residual)

    def errors(self, space: Tensor, hidden: Tensor, weight: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        from megaplug_fast.kernels.exponentials import errors_in

        self.ran.add("QuACK output layer with exponentials")
        return errors_in(space, hidden, weight, targets)


def install(chunk: Any) -> None:
    upstream.check()
    chunk.fused_products = Products()
    for layer in upstream.hybrid_layers(chunk, "mlp", "MLP"):
        if upstream.is_swiglu(layer.config):
            layer.fused_products = chunk.fused_products


def kernels(chunk: Any) -> list[str]:
    return sorted(chunk.fused_products.ran)
