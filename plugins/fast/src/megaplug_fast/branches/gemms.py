"""The speedup `fused_products`. It only marks a model chunk; `fused_loss` and `fused_mlp` then use QuACK's GEMMs."""

from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from torch import Tensor

from core_hooks import Chunk
from megaplug_fast import upstream

if TYPE_CHECKING:
    from megaplug_fast.ops.feed_forward import FeedForward
    from megaplug_fast.ops.projection import Output


class QuackGemms:
    """Calls QuACK's kernels, which it imports on first use, and records for the manifest which of them ran."""

    def __init__(self) -> None:
        self.used: set[str] = set()

    def swiglu(self, block: "FeedForward", x: Tensor, residual: Tensor, use: "Output") -> Tensor:
        from megaplug_fast.ops.swiglu import swiglu_in_gemms

        self.used.add("QuACK products with SwiGLU")
        return swiglu_in_gemms(block, x, residual, use)

    def exponentials(
        self, buffer: Tensor, hidden: Tensor, weight: Tensor, labels: Tensor, vocabulary: int | None
    ) -> tuple[Tensor, Tensor]:
        from megaplug_fast.kernels.quack.exponentials import fill_exponentials

        self.used.add("QuACK output layer with exponentials")
        return fill_exponentials(buffer, hidden, weight, labels, vocabulary)


_INSTALLED: WeakKeyDictionary[Chunk, QuackGemms] = WeakKeyDictionary()


def install(chunk: Chunk) -> None:
    upstream.check()
    _INSTALLED[chunk] = QuackGemms()


def installed_on(chunk: Chunk) -> QuackGemms | None:
    return _INSTALLED.get(chunk)


def kernels(chunk: Chunk) -> list[str]:
    return sorted(_INSTALLED[chunk].used)
