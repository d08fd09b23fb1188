"""The run's objective and callbacks, with the user's settings in them.

They stay out of Bridge's config, which every checkpoint stores.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from core_hooks.api.callback import Callback, RunParts
from core_hooks.api.errors import MegaplugError, suggest
from core_hooks.api.objective import HeadOptions, Objective
from core_hooks.api.problems import Problems
from core_hooks.api.reward import ChosenReward
from core_hooks.api.secrets import without_secrets
from core_hooks.api.types import Config, Loss
from core_hooks.builtin.early_stop import EarlyStop
from core_hooks.config.assign import Assigned
from core_hooks.config.components import Components
from core_hooks.request.overrides import Override
from core_hooks.request.request import Request, is_setting
from core_hooks.upstream.tree import is_section, plain


@dataclass(frozen=True)
class Settings:
    objective: Loss | None
    """None stands for Bridge's own cross entropy."""

    callbacks: dict[str, Callback]
    """The dataset source's own callback is among them, under the source's name."""

    rewards: Sequence[ChosenReward] = ()

    def describe(self) -> dict[str, Any]:
        callbacks = {name: _fields(callback) for name, callback in self.callbacks.items()}
        settings = {"objective": _fields(self.objective), "callbacks": callbacks}
        if self.rewards:
            settings["rewards"] = {reward.name: reward.spec for reward in self.rewards}
        return without_secrets(settings)

    def problems(self, config: Config, objective: Objective) -> Problems:
        problems = Problems()
        if self.objective:
            problems.extend(_layout_problems(config))
            problems.extend(_sample_problems(config, objective))
            problems.extend(_head_problems(config, objective, head_options(self.objective)))
        for each in (self.objective, *self.callbacks.values()):
            if check := getattr(each, "check", None):
                with problems.collect():
                    check(config)
        with problems.collect():
            self._check_early_stop_metric()
        return problems

    def _check_early_stop_metric(self) -> None:
        declared = [name for callback in self.callbacks.values() for name in callback.metric_names()]
        objective_metric_names = getattr(self.objective, "metric_names", None)
        if objective_metric_names:
            declared += objective_metric_names()
        is_complete = self.objective is None or objective_metric_names is not None
        for callback in self.callbacks.values():
            if isinstance(callback, EarlyStop):
                callback.check_metric(declared, is_complete=is_complete)


def head_options(loss: Loss | None) -> HeadOptions | None:
    """Return what the objective's function needs from the logits, or None if any head gives it that."""
    method = getattr(loss, "head_options", None)
    options = method() if method else None
    return None if options == HeadOptions() else options


def build_settings(request: Request, components: Components) -> Settings:
    objective = components.objective.record
    callbacks = {name: each.record.build() for name, each in components.callbacks.items()}
    source = components.source
    if source and source.callback:
        if source.name in callbacks:
            raise MegaplugError(f"The dataset {source.name} and a callback have the same name. Rename one.")
        callbacks = {source.name: source.callback()} | callbacks
    if objective.learns_from == "rewards" and not components.rewards:
        raise MegaplugError(f"objective={objective.name} needs a reward, such as 'rewards=[math]' or --reward math.")
    if objective.learns_from == "rewards" and not any(reward.weight for reward, _ in components.rewards):
        raise MegaplugError(
            f"Every reward has the weight 0, so objective={objective.name} would learn nothing. Raise one."
        )
    # early_stop is called last, so that it sees what the others have logged.
    in_order = sorted(callbacks.items(), key=lambda named: isinstance(named[1], EarlyStop))
    settings = Settings(objective.build(), dict(in_order), [reward for reward, _ in components.rewards])
    if not (settings.objective is None or callable(settings.objective)):
        raise MegaplugError(f"The `build` of objective {objective.name} must return a function (batch, log_probs).")
    if settings.objective is None and (objective.reference or objective.per != "token"):
        raise MegaplugError(f"Objective {objective.name} sets `reference` or `per`, so `build` must return a function.")
    for name, callback in settings.callbacks.items():
        if not isinstance(callback, Callback):
            raise MegaplugError(f"The `build` of callback {name} must return an instance of core_hooks.Callback.")
    overrides = [override for override in request.overrides if is_setting(override.key)]
    for override in overrides:
        _require_owner(override, settings, objective.name)
    Assigned(settings, overrides)  # This applies the overrides to the objective and the callbacks.
    generator = components.generator.record if components.generator else None
    for callback in settings.callbacks.values():
        callback.on_plan(RunParts(objective=settings.objective, rewards=settings.rewards, generator=generator))
    return settings


def _fields(value: object) -> dict[str, Any]:
    return plain(value) if is_section(value) else {}


def _require_owner(override: Override, settings: Settings, objective: str) -> None:
    """Refuse a setting unless the run has the objective or callback that it names, and that has fields."""
    section, name, *field = override.key.split(".")
    if section == "objective":
        if not _fields(settings.objective):
            raise MegaplugError(f"{override} would have no effect: objective={objective} has no settings. Drop it.")
    elif name not in settings.callbacks:
        hint = suggest(name, settings.callbacks) or f" Add 'callbacks=[{name}]', or drop the setting."
        raise MegaplugError(f"{override} would have no effect: this run has no callback {name}.{hint}")
    elif not (fields := _fields(settings.callbacks[name])):
        raise MegaplugError(f"{override} would have no effect: the callback {name} has no settings. Drop it.")
    elif not field:
        raise MegaplugError(f"{override} is wrong: set a field, as in callbacks.{name}.{next(iter(fields))}=VALUE.")


def _layout_problems(config: Config) -> list[str]:
    """An objective gets a whole micro-batch, so refuse the layouts from which the host cannot reassemble one."""
    model = config.model
    cp = model.context_parallel_size
    refused = {
        "model.overlap_moe_expert_parallel_comm": model.overlap_moe_expert_parallel_comm,
        "model.dynamic_context_parallel": model.dynamic_context_parallel,
        "dist.eval_context_parallel_size": config.dist.eval_context_parallel_size not in (None, cp),
        "model.attention_cp_layout": cp > 1 and model.attention_cp_layout != "zigzag",
        "model.linear_cp_layout": cp > 1 and model.linear_cp_layout != "zigzag",
    }
    return [
        f"Only objective=cross_entropy works with this {key}. Put that back to its default."
        for key, is_set in refused.items()
        if is_set
    ]


def _head_problems(config: Config, objective: Objective, options: HeadOptions | None) -> list[str]:
    """Refuse what the host's head for an objective would ignore, or cannot run under."""
    if options is None:
        return []
    if not 0 < options.temperature < math.inf:
        return [f"objective={objective.name} needs a temperature above 0, not {options.temperature}."]
    refused = {
        "model.use_mup": getattr(config.model, "use_mup", False),
        "model.defer_embedding_wgrad_compute": config.model.defer_embedding_wgrad_compute,
        "model.cuda_graph_impl": config.model.cuda_graph_impl == "full_iteration",
    }
    return _refusals(objective, refused)


def _sample_problems(config: Config, objective: Objective) -> list[str]:
    """Refuse what keeps the host from counting a batch's samples, or from reading batches ahead for a reference."""
    if not (objective.reference or objective.per == "sample"):
        return []
    refused = {
        "model.sequence_packing_scheduler": config.model.sequence_packing_scheduler,
        "model.cuda_graph_impl": config.model.cuda_graph_impl != "none",
        "dataset.enable_in_batch_packing": getattr(config.dataset, "enable_in_batch_packing", False),
    }
    if objective.reference:
        refused |= {
            "dataset.dataloader_type": config.dataset.dataloader_type == "external",
            "train.rampup_batch_size": config.train.rampup_batch_size,
            "train.step_batch_size_schedule": config.train.step_batch_size_schedule,
            "ddp.use_megatron_fsdp": config.ddp.use_megatron_fsdp,
            "dist.use_torch_fsdp2": config.dist.use_torch_fsdp2,
        }
    return _refusals(objective, refused)


def _refusals(objective: Objective, refused: dict[str, Any]) -> list[str]:
    return [
        f"objective={objective.name} does not work with this {key}. Put that back to its default."
        for key, is_set in refused.items()
        if is_set
    ]
