"""The speedup `fused_adam`: Core's passes to average, clip, update and copy become one.

Core still decides every number. Its two scalings are noted instead of applied, and the update takes their product.
"""

from typing import Any

import torch
from torch import Tensor

from megaplug_fast import upstream
from megaplug_fast.kernels.triton.adam import Entry, update


def install(optimizer: Any) -> None:
    upstream.check()
    optimizer.step = _Step(optimizer)


class _Step:
    def __init__(self, optimizer: Any) -> None:
        self._stock, self._norm = optimizer.step, optimizer.get_grad_norm
        self._parts = upstream.adam_parts(optimizer)
        self._copies = {id(main): copy for part in self._parts for main, copy in upstream.model_copies(part)}
        self._average: Tensor | float = 1.0
        self._clip: Tensor | float = 1.0
        optimizer.get_grad_norm = lambda: self._norm() * self._average
        for part in self._parts:
            part.optimizer.step = lambda adam=part.optimizer: self._update(adam)
        for chunk in {chunk for part in self._parts for chunk in part.model_chunks}:
            chunk.scale_gradients = self._note_average
            upstream.skip_checks_after_gathering(chunk)

    def __call__(self) -> Any:
        with upstream.without_clip_and_copy(self._parts, self._note_clip):
            result = self._stock()
        self._average = self._clip = 1.0
        return result

    def _note_average(self, factor: Tensor | float) -> None:
        self._average = factor

    def _note_clip(self, limit: float, norm: Tensor | float) -> None:
        self._clip = (limit / (torch.as_tensor(norm) + 1e-6)).clamp(max=1)

    def _update(self, adam: Any) -> None:
        scale = torch.as_tensor(self._average * self._clip).to("cuda", torch.float32)
        for group in adam.param_groups:
            group["step"] = group.get("step", 0) + 1
            update([self._entry(adam, weight) for weight in group["params"] if weight.grad is not None], group, scale)

    def _entry(self, adam: Any, weight: Tensor) -> Entry:
        if not (state := adam.state[weight]):
            state.update(exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
        assert weight.grad is not None
        return Entry(weight, weight.grad, state["exp_avg"], state["exp_avg_sq"], self._copies.get(id(weight)))
