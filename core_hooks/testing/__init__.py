"""The conformance kit for plugin authors. `__all__` and the fixture in `core_hooks.testing.fixtures` are public."""

from core_hooks.testing.conformance import Conformance
from core_hooks.testing.session import ConformanceError

__all__ = ["Conformance", "ConformanceError"]
