"""In the server: what is wrong with an objective or a callback."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from core_hooks.api.types import Config, Loss
from core_hooks.plan.plan import Plan
from core_hooks.request.request import Request
from core_hooks.testing.runs import toy, train_toy

_STEPS = 4


def objective(request: Request, folder: Path) -> list[str]:
    plan = toy(request, folder, steps=2)
    if plan.settings.objective is None:
        return []
    loss, file, calls = plan.settings.objective, folder / "calls.pt", []

    def noting(batch: Mapping[str, Tensor], log_probs: Tensor) -> Any:
        calls.append((dict(batch), log_probs.detach()))
        torch.save(calls[:2], file)
        return loss(batch, log_probs)

    if not train_toy(replace(plan, settings=replace(plan.settings, objective=noting)), folder)[0]["grad_norm"]:
        return ["its gradient is zero"]
    first, second = torch.load(file)
    apart = [_sums(loss, *call) for call in (first, second)]
    return [
        f"{name} is {value:.6g} for two micro-batches together, and {expected:.6g} for them apart. Return sums over "
        "tokens or samples, not means, or the result depends on the micro-batch and the layout"
        for name, value in _sums(loss, *_joined(first, second)).items()
        if not math.isclose(value, expected := apart[0][name] + apart[1][name], rel_tol=1e-4, abs_tol=1e-6)
    ]


def _sums(loss: Loss, batch: Mapping[str, Tensor], log_probs: Tensor) -> dict[str, float]:
    total, metrics = loss(batch, log_probs)
    sums = {name: float(value[0] if isinstance(value, tuple) else value) for name, value in metrics.items()}
    return {"the loss": float(total), **sums}


def _joined(first: tuple[dict[str, Tensor], Tensor], second: tuple[dict[str, Tensor], Tensor]) -> tuple[Any, Tensor]:
    """End to end, as `merged_rows` would run them."""
    later = second[0] | {"sample_ids": second[0]["sample_ids"] + first[0]["sample_ids"].max() + 1}
    batch = {key: torch.cat([value, later[key]], dim=1) for key, value in first[0].items()}
    return batch, torch.cat([first[1], second[1]], dim=1)


def callback(request: Request, folder: Path) -> list[str]:
    def plan(name: str, exit_interval: int | None) -> Plan:
        edit = partial(_saving_and_validating, str(folder / name / "checkpoints"), exit_interval)
        return toy(replace(request, out=str(folder / name)), folder, steps=_STEPS, own_data=True, edit=edit)

    unbroken = train_toy(plan("unbroken", None), folder)
    train_toy(plan("resumed", _STEPS // 2), folder)
    resumed = train_toy(plan("resumed", None), folder)
    remedy = "Keep what it remembers with state_dict and load_state_dict"
    if len(resumed) != len(unbroken):
        return [
            f"a resumed run ends at step {resumed[-1]['step']}, an unbroken one at {unbroken[-1]['step']}. {remedy}"
        ]
    return [
        f"at step {ours['step']}, {name} is {ours.get(name)} after a resume and {theirs.get(name)} without. {remedy}"
        for ours, theirs in zip(resumed, unbroken, strict=True)
        for name in {**ours, **theirs}
        if name not in ("seconds", "peak_memory_gib") and ours.get(name) != theirs.get(name)
    ][:1]


def _saving_and_validating(checkpoints: str, exit_interval: int | None, config: Config, validates: bool) -> None:
    config.checkpoint.load = config.checkpoint.save = checkpoints
    config.checkpoint.save_interval, config.train.exit_interval = _STEPS // 2, exit_interval
    if validates:
        config.validation.eval_iters = config.validation.eval_interval = 1
