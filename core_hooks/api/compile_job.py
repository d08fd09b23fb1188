"""Compiling that a component wants done before the first step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class CompileJob:
    """A call that leaves kernels in a cache on disk. It runs in a process of its own, beside others."""

    name: str
    target: str
    """As "module:function". It may import torch and use the GPU, but Megatron's import would take too long."""

    arguments: Mapping[str, Any] = field(default_factory=dict)
    """The function's keyword arguments, as JSON values."""

    compilers: Sequence[str] = ("triton",)
    """Those whose caches it fills: "triton", "tilelang", "quack" or "inductor"."""

    packages: Sequence[str] = ()
    """Distributions whose release decides its kernels, beside torch, those compilers and the target's own package."""

    seconds: float = 10
    """Roughly how long it takes. The longest start first."""
