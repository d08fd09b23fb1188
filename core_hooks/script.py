"""Use recipes and speedups in a training script of your own, which calls Bridge itself. All of `__all__` is public.

Unlike the verbs, these functions import Bridge into the calling process.
"""

import contextlib
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from core_hooks import upstream
from core_hooks.api.errors import MegaplugError
from core_hooks.api.problems import Problems
from core_hooks.api.secrets import hide_secrets
from core_hooks.api.types import Config, ForwardStep
from core_hooks.config.recipe import expand_names
from core_hooks.config.speedups import choose_speedups
from core_hooks.launch.loopback import script_rendezvous
from core_hooks.plan.base_weights import weight_format
from core_hooks.plan.corrected_fields import require_fields_of_checkpoint
from core_hooks.plan.data import prepare_data
from core_hooks.plan.inputs import check_inputs
from core_hooks.plan.learning_rate import set_warmup_start_lr
from core_hooks.plan.machines import without_gpus
from core_hooks.plan.plan import Plan
from core_hooks.plan.selection import select_components
from core_hooks.plan.settle import settle_config
from core_hooks.plan.starting_adapter import starting_adapter
from core_hooks.plan.vocabulary import finds_token_rows
from core_hooks.request.overrides import Override
from core_hooks.request.request import Request
from core_hooks.runs.resume import read_saved_settings
from core_hooks.search.fit_speedups import request_with_fitted_speedups
from core_hooks.stack.probe import this_machine
from core_hooks.upstream.code_caches import use_own_code_caches
from core_hooks.upstream.groups import sharing_groups_of_one
from core_hooks.upstream.vocabulary import around_setup
from core_hooks.weights.folder import WeightFolder

if TYPE_CHECKING:
    from core_hooks.training.deferred import DeferredBackends

__all__ = ["apply_speedups", "load_recipe"]

_PERMANENT_PATCHES = contextlib.ExitStack()
"""The script calls Bridge after `load_recipe` has returned, so these patches are never undone."""

_RECIPE_DEFAULTS: list["DeferredBackends"] = []
"""`load_recipe` installed these speedups without being asked for them, so `apply_speedups` may replace them."""


def load_recipe(
    recipe: str, overrides: Sequence[str] = (), *, out: str | Path, plugins: Sequence[str | Path] = ()
) -> tuple[Config, ForwardStep]:
    """Return the two arguments of Bridge's `finetune` and `pretrain`, with the recipe's components in them.

    Call it before importing Megatron. The config can still be edited. Checkpoints go to `out`/checkpoints.
    """
    request = Request.create(recipe, overrides, out=out, plugins=plugins)
    user_chose_speedups = "speedups" in request.given
    plan = _plan_script(request)
    from megatron.bridge.training.gpt_step import forward_step

    from core_hooks.training.deferred import DeferredBackends
    from core_hooks.training.gpu_memory import configure_allocator
    from core_hooks.training.install import objective_step
    from core_hooks.training.scripted import fit_vocabulary_in_scripts

    warnings = [f"warning: {warning}" for warning in plan.warnings]
    _print_on_rank_0([*plan.request.all_notices(), *plan.notices, *plan.data.report, *warnings])
    upstream.skip_compiling_helpers()
    fit_vocabulary_in_scripts()
    _PERMANENT_PATCHES.enter_context(upstream.reading_hf_weights(WeightFolder))
    _PERMANENT_PATCHES.enter_context(around_setup(script_rendezvous))
    _PERMANENT_PATCHES.enter_context(around_setup(lambda config: sharing_groups_of_one()))
    # The length of the warm-up is known only once Bridge has resolved the config.
    earlier_run = read_saved_settings(plan.config.checkpoint, request.out)
    upstream.before_wrapping(plan.config, lambda chunks: set_warmup_start_lr(plan.config, request.given, earlier_run))
    if plan.machine.hardware.is_gpu:
        configure_allocator()
    deferred = DeferredBackends(
        plan.config, plan.machine, plan.components.backends, objective_step(plan, forward_step), _print_on_rank_0
    )
    if not user_chose_speedups:
        _RECIPE_DEFAULTS.append(deferred)
    return plan.config, _tagged_step(deferred, user_chose_speedups=user_chose_speedups)


def apply_speedups(config: Config, forward_step: ForwardStep, speedups: str | Sequence[str] = "auto") -> ForwardStep:
    """Arrange for the speedups to go into the model that `config` builds, and return the step to train with.

    Call it once, when the config is final. `speedups` is as in the override of that name, and replaces a recipe's own.
    """
    from core_hooks.training.deferred import DeferredBackends

    if getattr(forward_step, "speedups", None):
        raise MegaplugError("This step has speedups already. Give load_recipe speedups=none, or drop this call.")
    machine = without_gpus(this_machine()) if config.dist.distributed_backend == "gloo" else this_machine()
    request = Request("", [Override("speedups", json.dumps(speedups, default=list))])
    use_own_code_caches()
    upstream.check()
    expand_names(config)
    problems = Problems()
    backends, notices = choose_speedups(request, config, machine, None, {}, problems, strict=True)
    problems.raise_if_any()
    for choice in backends.values():
        choice.record.configure(config)
    names = ", ".join(choice.record.name for choice in backends.values())
    _print_on_rank_0([f"speedups: {names or 'none'}", *notices])
    for earlier in _RECIPE_DEFAULTS:
        if earlier.config is config or earlier is getattr(forward_step, "deferred", None):
            earlier.withdraw_speedups()
    deferred = DeferredBackends(config, machine, backends, forward_step, _print_on_rank_0)
    return _tagged_step(deferred, user_chose_speedups=True)


def _plan_script(request: Request) -> Plan:
    """Plan the request, and leave the config unresolved so that the script can still edit it."""
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    # Only resolving shows whether every override holds, so a first config is resolved and then thrown away.
    resolved = settle_config(select_components(request, this_machine()), ranks=ranks)
    _require_script_support(resolved)
    require_fields_of_checkpoint(resolved)
    request = request_with_fitted_speedups(resolved) or request

    selection = select_components(request, this_machine(), download=True)
    plan = settle_config(selection, ranks=ranks, leave_unresolved=True)
    plan = prepare_data(plan, optional=True)
    return check_inputs(plan, downloaded=True).checked()


def _require_script_support(plan: Plan) -> None:
    """Raise the plan's problems, and refuse the features that only `megaplug run` provides."""
    source = plan.components.source
    if source and source.callback:
        raise MegaplugError(f"dataset={source.name} makes its rows during the run, so it needs `megaplug run`.")
    if plan.settings.callbacks:
        raise MegaplugError("Callbacks need `megaplug run`. Add callbacks=none, and give Bridge's own to `finetune`.")
    objective = plan.components.objective.record
    if objective.reference or objective.per != "token":
        raise MegaplugError(f"objective={objective.name} reads the data ahead of Bridge, so it needs `megaplug run`.")
    if base_format := weight_format(plan.components.backends):
        raise MegaplugError(
            f"base_weights={base_format.name} builds and loads the model itself, so it needs `megaplug run`."
        )
    if start := starting_adapter(plan):
        raise MegaplugError(f"Bridge would resume {start.path}, not go on from its adapter. That needs `megaplug run`.")
    plan.checked()
    if plan.config.peft and plan.config.model.should_pad_vocab and finds_token_rows(plan.request):
        raise MegaplugError("Training new tokens' rows under LoRA needs `megaplug run`. Or set token_rows=none.")


def _tagged_step(deferred: "DeferredBackends", *, user_chose_speedups: bool) -> ForwardStep:
    """Return the step, with the attributes from which a later `apply_speedups` learns what it already has."""
    step = deferred.step()
    vars(step).update(deferred=deferred, speedups=user_chose_speedups and deferred.has_speedups)
    return step


def _print_on_rank_0(lines: Sequence[str]) -> None:
    if lines and os.environ.get("RANK", "0") == "0":
        print(*hide_secrets(lines), sep="\n", file=sys.stderr)
