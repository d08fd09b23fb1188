"""How many ranks a parallel layout takes."""

import math
from typing import Any

from core_hooks.api.errors import MegaplugError


def ranks_per_replica(model: Any) -> int:
    """The smallest world that holds the model; every valid world is a multiple of it."""
    for name in ("tensor_model", "pipeline_model", "context", "expert_model", "expert_tensor"):
        if (size := getattr(model, f"{name}_parallel_size", None)) is not None and size < 1:
            raise MegaplugError(f"model.{name}_parallel_size must be at least 1, not {size}.")
    tensor, pipeline = model.tensor_model_parallel_size, model.pipeline_model_parallel_size
    expert = model.expert_model_parallel_size
    expert_tensor = model.expert_tensor_parallel_size or (tensor if expert == 1 else 1)
    return pipeline * math.lcm(tensor * model.context_parallel_size, expert * expert_tensor)


def world_size(config: Any, *, fixed: int | None, preferred: int) -> int:
    """`fixed` if given, else the most whole replicas that fit in `preferred` ranks, and at least one."""
    model = config.model
    replica = ranks_per_replica(model)
    if fixed is None:
        return max(replica, preferred - preferred % replica)
    if fixed % replica:
        raise MegaplugError(
            f"TP {model.tensor_model_parallel_size}, PP {model.pipeline_model_parallel_size}, "
            f"CP {model.context_parallel_size} and EP {model.expert_model_parallel_size} need a multiple of "
            f"{replica} ranks, and this run has {fixed}. Change the number of ranks, or the layout."
        )
    return fixed
