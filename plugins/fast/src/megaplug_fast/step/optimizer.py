"""The speedup `fused_adam`: Core's four passes to average, clip, update and copy become one kernel.

Core still decides every number. Its two scalings of the gradients are only noted, and the update applies both.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from megaplug_fast.kernels.triton.adam import Entry, update
from megaplug_fast.step import upstream_optimizer as upstream


def install(optimizer: Any) -> None:
    upstream.check()
    fused = _FusedStep(optimizer)
    upstream.replace_optimizer_step(optimizer, fused.step, fused.grad_norm)


class _FusedStep:
    def __init__(self, optimizer: Any) -> None:
        self._core_step = optimizer.step
        self._core_grad_norm = optimizer.get_grad_norm
        self._parts = upstream.distributed_optimizers(optimizer)
        self._model_shards = {
            id(main): shard for part in self._parts for main, shard in upstream.main_and_model_shards(part)
        }
        self._average_factor: Tensor | float = 1.0
        self._clip_factor: Tensor | float = 1.0
        for part in self._parts:
            upstream.replace_adam_step(part.optimizer, partial(self._update, part.optimizer))
            upstream.keep_gradient_views(part)
        self._checks_norm = False
        for chunk in {chunk for part in self._parts for chunk in part.model_chunks}:
            upstream.replace_gradient_scaling(chunk, self._note_average)
            upstream.skip_checks_after_gathering(chunk)
            self._checks_norm |= upstream.take_over_nan_check(chunk)

    def step(self) -> Any:
        with upstream.without_clip_and_copy(self._parts, self._note_clip):
            result = self._core_step()
        self._average_factor = 1.0
        self._clip_factor = 1.0
        _, grad_norm, _ = result
        if self._checks_norm:
            # The update is queued by now, so the GPU does not idle. The error ends the run before anything is saved.
            upstream.require_finite(float(grad_norm))
        return result

    def grad_norm(self) -> Tensor | float:
        """Return the norm that the gradients will have once they are averaged."""
        return self._core_grad_norm() * self._average_factor

    def _note_average(self, factor: Tensor | float) -> None:
        self._average_factor = factor

    def _note_clip(self, max_norm: float, total_norm: Tensor | float) -> None:
        self._clip_factor = (max_norm / (torch.as_tensor(total_norm) + 1e-6)).clamp(max=1)

    def _update(self, adam: Any) -> None:
        scale = torch.as_tensor(self._average_factor * self._clip_factor).to("cuda", torch.float32)
        for group in adam.param_groups:
            group["step"] = group.get("step", 0) + 1
            entries = [self._entry(adam, weight) for weight in group["params"] if weight.grad is not None]
            update(entries, group, scale)

    def _entry(self, adam: Any, weight: Tensor) -> Entry:
        state = adam.state[weight]
        if not state:
            state.update(exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
        assert weight.grad is not None
        return Entry(weight, weight.grad, state["exp_avg"], state["exp_avg_sq"], self._model_shards.get(id(weight)))
