"""The parallel sizes of a run."""

from dataclasses import dataclass
from typing import Any, Self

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
    world: int
    tp: int
    pp: int
    vp: int | None
    cp: int
    ep: int
    given_etp: int | None
    sequence_parallel: bool

    @classmethod
    def of(cls, model: Any, world: int) -> Self:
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
