"""Stage 2 of planning: build the config, make all of the host's edits to it, and let Bridge resolve it."""

from dataclasses import dataclass, replace
from typing import TextIO

from core_hooks.api.layout import world_size
from core_hooks.api.problems import Problems
from core_hooks.api.records import Speedup
from core_hooks.api.types import Config
from core_hooks.check.hf_limits import hf_config_problems
from core_hooks.check.recompute import recompute_problems, recompute_warnings
from core_hooks.check.schedule import learning_rate_warnings
from core_hooks.check.values import has_valid_model_sizes, value_problems, value_problems_in_any_layout
from core_hooks.config.build import BuiltConfig, Shrink, build_config, configure, lacks_data
from core_hooks.config.components import Components, choose_backends
from core_hooks.config.offload import OFFLOAD_SLOT, choose_offload
from core_hooks.config.resolve import resolve
from core_hooks.config.settings import build_settings, head_options
from core_hooks.config.speedups import choose_speedups
from core_hooks.estimate.memory.parameters import count_parameters
from core_hooks.plan.adapter import adapter_warnings, apply_adapter_defaults
from core_hooks.plan.base_weights import choose_base_weights
from core_hooks.plan.epochs import clear_placeholder_steps, set_steps_from_epochs, settle_length
from core_hooks.plan.findings import Findings, has_trained
from core_hooks.plan.fp8_parameters import choose_fp8_parameters
from core_hooks.plan.learning_rate import avoid_zero_lr_steps, set_warmup_start_lr
from core_hooks.plan.machines import simulating_machine
from core_hooks.plan.plan import Plan
from core_hooks.plan.selection import Selection
from core_hooks.plan.starting_adapter import follow_starting_adapter
from core_hooks.plan.terminal import showing_progress
from core_hooks.plan.vocabulary import settle_vocabulary
from core_hooks.plan.weights import recipe_warnings
from core_hooks.runs.resume import has_saved_since_same_start, read_saved_settings


def settle_config(
    selection: Selection,
    *,
    ranks: int | None = None,
    shrink: Shrink | None = None,
    count_samples: bool = True,
    leave_unresolved: bool = False,
    terminal: TextIO | None = None,
) -> Plan:
    """Return a plan with the final config, but without data, a memory estimate or a start.

    Args:
        selection: The result of stage 1.
        ranks: The world size, if a launcher has fixed it.
        shrink: Turns the model into a toy, in which a named component that cannot run is replaced.
        count_samples: If false, no data is read, and a length that is given in epochs stays unknown.
        leave_unresolved: A user's script sets this, so that it can still edit the config before Bridge resolves it.
        terminal: Shows the progress if the data has to be packed in order to be counted.
    """
    request = selection.request
    findings = Findings(warnings=list(selection.version_warnings))
    settings = build_settings(request, selection.components)

    with simulating_machine(selection.machine):
        built = _build_from_recipe(selection, shrink, findings)
        config = built.config
        configured = _configure_components(selection, built, findings.problems, is_toy=shrink is not None)
        components = configured.components

        earlier_run = read_saved_settings(config.checkpoint, request.out)
        has_data = count_samples and configured.is_dataset_configured and not lacks_data(config, components.source)
        with showing_progress(terminal):
            length = settle_length(request, built, earlier_run, has_data=has_data)
        notices = [*configured.notices, *length.notices]
        if head_options(settings.objective):
            notices += _replaced_head_notices(components)

        ranks = ranks or _choose_world_size(selection, config, findings.problems)
        findings.problems.extend(value_problems(config, ranks, components.provider))
        has_valid_values = not findings.problems
        if has_valid_values and not length.is_unknown:
            notices += avoid_zero_lr_steps(config, request.given, earlier_run, findings)

        is_resolved = not leave_unresolved and _try_to_resolve(built, ranks, findings.problems)

    if built.epochs and length.is_unknown:
        clear_placeholder_steps(config, built.epochs)
    elif is_resolved:
        findings.warnings.extend(learning_rate_warnings(config))
    if is_resolved:
        set_warmup_start_lr(config, request.given, earlier_run)
        findings.problems.extend(settings.problems(config, components.objective.record))
        findings.warnings.extend(recompute_warnings(config, request.given))
    findings.warnings.extend(recipe_warnings(request, config, components.provider))
    if shrink is None:
        findings.warnings.extend(adapter_warnings(config, built.convergence_changes))
    _resume_from_own_checkpoints(config, request.out)

    if selection.weights.notice:
        notices.append(selection.weights.notice)
    return Plan(
        request=request,
        machine=selection.machine,
        world_size=ranks,
        config=config,
        components=components,
        settings=settings,
        length=length,
        is_dataset_configured=configured.is_dataset_configured,
        has_valid_values=has_valid_values,
        is_resolved=is_resolved,
        problems=tuple(findings.problems),
        warnings=tuple(findings.warnings),
        notices=tuple(notices),
        convergence_changes=built.convergence_changes,
        platform_changes=built.platform_changes,
        late_variables={
            name: str(value) for name, value in config.env_vars.items() if name not in selection.initial_variables
        },
    )


def draft_config(selection: Selection) -> Config:
    """Build the config on which the search tries its layouts. Raise the problems that no layout can fix.

    It has no backends yet and is not resolved, because both depend on the layout. Call it under `simulating_machine`.
    """
    request = selection.request
    provider = selection.components.provider
    problems = Problems()
    built = build_config(request, selection.components, selection.weights.folder, None, problems)
    problems += settle_vocabulary(request, built, selection.weights.folder)
    if built.epochs:
        set_steps_from_epochs(built.config, built.epochs, has_data=False)
    problems += value_problems_in_any_layout(built.config, provider)
    problems.raise_if_any()
    choose_fp8_parameters(request, built, selection.machine, provider)
    return built.config


def _build_from_recipe(selection: Selection, shrink: Shrink | None, findings: Findings) -> BuiltConfig:
    """Run the recipe and the user's overrides, then fit the adapter and the vocabulary to the starting weights."""
    request = selection.request
    hf_folder = selection.weights.folder
    built = build_config(request, selection.components, hf_folder, shrink, findings.problems)
    apply_adapter_defaults(request, built.config)
    follow_starting_adapter(request, built.config)
    findings.problems.extend(settle_vocabulary(request, built, hf_folder))
    findings.add(hf_config_problems(hf_folder), only_warn=has_trained(request, built.config))
    return built


@dataclass(frozen=True)
class _ConfiguredComponents:
    components: Components
    notices: list[str]
    is_dataset_configured: bool


def _configure_components(
    selection: Selection, built: BuiltConfig, problems: Problems, *, is_toy: bool
) -> _ConfiguredComponents:
    """Choose the backends and the speedups, and let every component set the fields that it needs."""
    request = selection.request
    machine = selection.machine
    config = built.config
    provider = selection.components.provider
    platform = selection.components.platform.record
    if not has_valid_model_sizes(config, provider):
        # No component can compute with such a model. `value_problems` reports the wrong size later.
        return _ConfiguredComponents(selection.components, [], is_dataset_configured=False)
    if platform.too_large and (parameters := count_parameters(config, provider)):
        size_problem = platform.too_large(config, parameters)
        if size_problem:
            problems.append(size_problem)

    strict = not is_toy
    backends = choose_backends(request, config, machine, provider, platform, problems, strict=strict)
    fp8_notices = choose_fp8_parameters(request, built, machine, provider)
    speedups, speedup_notices = choose_speedups(request, config, machine, provider, backends, problems, strict=strict)
    # A toy loads its weights from a Megatron checkpoint, which no weight format can read.
    if not is_toy:
        with problems.collect():
            has_generator = selection.components.generator is not None
            speedups |= choose_base_weights(request, config, machine, speedups, has_generator=has_generator)
    with problems.collect():
        speedups |= choose_offload(request, config, request.selected(OFFLOAD_SLOT), speedups)

    components = replace(selection.components, backends=backends | speedups)
    refusing_slots = configure(built, components, problems)
    return _ConfiguredComponents(components, fp8_notices + speedup_notices, "dataset" not in refusing_slots)


def _replaced_head_notices(components: Components) -> list[str]:
    objective = components.objective.record.name
    return [
        f"objective={objective} needs more of the logits than {choice.record.name} gives, so it uses a head of its own."
        for choice in components.backends.values()
        if isinstance(choice.record, Speedup) and choice.record.stages.head and not choice.record.stages.softmax
    ]


def _choose_world_size(selection: Selection, config: Config, problems: Problems) -> int:
    """Return `--nproc`, or else as many of the recipe's ranks as the machine has devices for."""
    request = selection.request
    hardware = selection.machine.hardware
    preferred = min(hardware.count, request.hardware.count)
    ranks = request.nproc or world_size(config.model, preferred)
    needs_gpu_per_rank = hardware.is_gpu and not (selection.machine.is_described or request.share_gpus)
    if needs_gpu_per_rank and ranks > hardware.count:
        problems.append(
            f"This run needs {ranks} GPUs, and this machine has {hardware.count}. "
            "Use a smaller layout, or start it on several nodes with torchrun or srun."
        )
    return ranks


def _try_to_resolve(built: BuiltConfig, ranks: int, problems: Problems) -> bool:
    """Let Bridge resolve the config, and return whether it did."""
    # Only a final config can be held to these rules, since a script may still set the missing fields.
    problems.extend(recompute_problems(built.config))
    if problems:
        # Bridge would only repeat the first of them.
        return False
    with problems.collect():
        resolve(built.config, built.assigned, ranks)
    return not problems


def _resume_from_own_checkpoints(config: Config, out: str | None) -> None:
    """Once a run that started from another run's checkpoint has saved a step, the same command resumes from that."""
    checkpoint = config.checkpoint
    if has_saved_since_same_start(checkpoint, out):
        checkpoint.load = checkpoint.save
        checkpoint.finetune = False
        checkpoint.ckpt_step = None
