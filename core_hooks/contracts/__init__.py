"""Which config fields change what a model learns, and what a hardware profile may touch.

Everything here takes flat dictionaries of JSON values with dotted keys, and imports no torch or Megatron.
"""

from core_hooks.contracts.classes import CONVERGENCE_SELECTORS, FieldClass, classify, is_denied
from core_hooks.contracts.differences import Difference, split_differences
from core_hooks.contracts.profiles import require_contract

__all__ = [
    "CONVERGENCE_SELECTORS",
    "Difference",
    "FieldClass",
    "classify",
    "is_denied",
    "require_contract",
    "split_differences",
]
