"""The parallel sizes of a run, and rules on them."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from core_hooks.api.types import ModelConfig

FIELDS = {
    "tp": "tensor_model_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "vp": "virtual_pipeline_model_parallel_size",
    "cp": "context_parallel_size",
    "ep": "expert_model_parallel_size",
    "given_etp": "expert_tensor_parallel_size",
}


@dataclass(frozen=True)
class Parallel:
    """`world` ranks, and the size of each kind of parallelism."""

    world: int
    tp: int
    pp: int
    vp: int | None
    cp: int
    ep: int
    given_etp: int | None
    sequence_parallel: bool

    @classmethod
    def of(cls, model: ModelConfig, world: int) -> Self:
        sizes = {name: getattr(model, field) for name, field in FIELDS.items()}
        return cls(world=world, sequence_parallel=model.sequence_parallel, **sizes)

    @property
    def etp(self) -> int:
        """Left unset, it follows TP, unless there is expert parallelism."""
        return self.given_etp or (self.tp if self.ep == 1 else 1)

    @property
    def sp(self) -> int:
        """The ranks that share a row's tokens between the tensor-parallel regions."""
        return self.tp if self.sequence_parallel else 1

    @property
    def dp(self) -> int:
        return self.world // (self.tp * self.pp * self.cp)

    @property
    def expert_dp(self) -> int:
        return self.world // (self.etp * self.ep * self.pp)


@dataclass(frozen=True)
class Rule:
    """What a model demands of the parallel sizes. For one that is broken, `check` finds sizes that meet it."""

    holds: Callable[[Parallel], bool]
    cause: str
    sizes: Sequence[str]
    """The attributes of `Parallel` whose change can mend it."""

    other_remedy: str = ""

    @classmethod
    def divides(cls, name: str, count: int, now: Parallel, *sizes: str) -> Self:
        """That `count`, the value of the field `name`, divides by the product of `sizes`, such as "tp" and "cp"."""
        shown = " x ".join(f"{size.upper()} {getattr(now, size)}" for size in sizes if getattr(now, size) > 1)
        cause = f"{name} ({count}) does not divide by {shown}"
        return cls(lambda p: count % math.prod(getattr(p, size) for size in sizes) == 0, cause, sizes)


def world_size(model: ModelConfig, preferred: int) -> int:
    """The most whole copies of the model that fit in `preferred` ranks, and at least one."""
    sizes = Parallel.of(model, preferred)
    copy = max(1, sizes.pp * math.lcm(sizes.tp * sizes.cp, sizes.ep * sizes.etp))
    return max(copy, preferred - preferred % copy)


def nearest(value: int, valid: Iterable[int]) -> str:
    """The valid neighbours of `value`, as "4 or 8"; empty if there are none."""
    values = sorted(valid)
    below, above = [each for each in values if each < value], [each for each in values if each > value]
    return " or ".join(map(str, below[-1:] + above[:1]))


def nearest_multiples(value: int, step: int) -> str:
    below = value - value % step
    return nearest(value, filter(None, (below, below + step)))
