"""Bridge's and torch's types, for annotations. Naming one imports nothing."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from megatron.bridge.training.config import ConfigContainer

type Config = ConfigContainer
type ModelConfig = Any
