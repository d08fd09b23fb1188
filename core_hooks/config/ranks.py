"""How many ranks a parallel layout takes."""

import math
from typing import Any


def world_size(model: Any, preferred: int) -> int:
    """The most whole copies of the model that fit in `preferred` ranks, and at least one."""
    tensor, pipeline = model.tensor_model_parallel_size, model.pipeline_model_parallel_size
    expert = model.expert_model_parallel_size
    expert_tensor = model.expert_tensor_parallel_size or (tensor if expert == 1 else 1)
    copy = max(1, pipeline * math.lcm(tensor * model.context_parallel_size, expert * expert_tensor))
    return max(copy, preferred - preferred % copy)
