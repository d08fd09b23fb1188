"""A kind of layer that `check` has to be told about."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from core_hooks.api.footprint import Footprint
from core_hooks.api.layout import Parallel, Rule
from core_hooks.api.types import ModelConfig


@dataclass(frozen=True, kw_only=True)
class Mixer:
    """A token mixer other than softmax attention: a norm, `in_proj`, the mixing itself, and `out_proj`."""

    symbol: str
    """Its letter in `model.hybrid_layer_pattern`."""

    part: str
    """Its name in a `Footprint`."""

    widths: Callable[[ModelConfig], tuple[int, int]]
    """The outputs of `in_proj`, and the inputs of `out_proj`."""

    parameters: Callable[[ModelConfig], tuple[int, int]]
    """Beside the norm and the projections: those that TP splits, and those that each rank has whole."""

    memory: Callable[[ModelConfig, Parallel, Footprint], Footprint]
    """Given the footprint of the norm and the projections, return it with the terms of the mixing."""

    rules: Callable[[ModelConfig, Parallel], Iterable[Rule]] = lambda model, parallel: ()
    sizes: Sequence[str] = ()
    """Fields of the model that must be positive. The functions above are called only if they are."""

    module: str = "self_attention"
    """Its attribute in the layer, for LoRA's targets."""
