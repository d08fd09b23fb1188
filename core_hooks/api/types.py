"""Bridge's, Core's and torch's types, for annotations. Naming one imports nothing."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from megatron.bridge.training.config import ConfigContainer
    from megatron.core.models.common.language_module.language_module import LanguageModule
    from megatron.core.optimizer import MegatronOptimizer
    from megatron.core.transformer import TransformerConfig
    from torch import Tensor

type Config = ConfigContainer

type ModelConfig = TransformerConfig
"""`config.model`. Each of Bridge's model configs is one of these, or answers for one."""

type Chunk = LanguageModule
"""The part of the built model that a rank holds."""

type Optimizer = MegatronOptimizer

type ForwardStep = Callable[..., Any]
"""As Bridge's `forward_step(state, data_iterator, model, return_schedule_plan)`."""

type Metric = Tensor | float | tuple[Tensor | float, Tensor | float]
type Loss = Callable[[Mapping[str, Tensor], Tensor], tuple[Tensor, Mapping[str, Metric]]]
