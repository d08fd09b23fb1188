"""Stage 6 of planning: find the step at which a run starts, and what it resumes."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from core_hooks.api.errors import MegaplugError
from core_hooks.contracts import split_differences
from core_hooks.plan.base_weights import BASE_WEIGHTS_SLOT
from core_hooks.plan.corrected_fields import require_fields_of_checkpoint
from core_hooks.plan.findings import Findings
from core_hooks.plan.pinned_base import require_pinned_base
from core_hooks.plan.plan import Plan, Start
from core_hooks.runs import resume
from core_hooks.runs.code_checksum import code_checksum
from core_hooks.runs.folder import names_by_slot
from core_hooks.runs.migrations import add_missing_objective
from core_hooks.runs.provenance import continued_run
from core_hooks.upstream.tree import flatten, plain

type _Changes = dict[str, list[Any]]
"""Maps each setting that has changed to its values before and after."""


def find_start(plan: Plan) -> Plan:
    """Return the plan with its `start`, or with a problem if resuming would change what the run learns."""
    if plan.problems:
        # The config may be unresolved and the data unread, so a comparison would report false changes.
        return plan
    findings = Findings()
    with findings.problems.collect():
        plan = replace(plan, start=_checked_start(plan))
    return plan.with_findings(findings)


def _checked_start(plan: Plan) -> Start:
    config = plan.config
    earlier = resume.earlier_manifest(config.checkpoint, plan.folder)
    changes: _Changes = {}
    if earlier:
        add_missing_objective(earlier)
        _require_same_trained_weights(plan, earlier)
        changes = _compare_with_earlier_run(plan, earlier)
    else:
        require_fields_of_checkpoint(plan)

    step = resume.starting_step(config.checkpoint)
    is_complete = not config.validation.skip_train and 0 < (config.train.train_iters or 0) <= step
    checksums, edits = _compare_code(_component_files(plan), earlier)
    reward_checksums, reward_edits = _compare_code(_reward_files(plan), earlier)
    # Most callbacks only watch the run, so an edit to one is reported and not refused.
    callback_checksums, callback_edits = _compare_code(_callback_files(plan), earlier)
    if not plan.request.allow_changes:
        refused = changes | edits
        if is_complete:
            # A key with a space names what only further steps need, such as "optimizer state" or a component's code.
            refused = {key: change for key, change in changes.items() if " " not in key}
        # A reward that is only reported does not decide what the run learns.
        if plan.components.objective.record.learns_from == "rewards":
            refused |= reward_edits
        resume.refuse_changes(refused, plan.folder)
    continued = earlier or continued_run(config.checkpoint, None)
    changes |= edits | reward_edits | callback_edits
    checksums |= reward_checksums | callback_checksums
    return Start(step, is_complete, earlier, changes, continued, checksums)


def _component_files(plan: Plan) -> dict[str, Path | None]:
    """Return the user's file that declares the model, the dataset source and the objective, if one does."""
    components = plan.components
    chosen = {"model": components.model, "dataset": components.dataset, "objective": components.objective}
    return {f"{slot} {each.record.name}": each.entry.plugin.file for slot, each in chosen.items() if each}


def _reward_files(plan: Plan) -> dict[str, Path | None]:
    return {f"reward {reward.name}": entry.plugin.file for reward, entry in plan.components.rewards}


def _callback_files(plan: Plan) -> dict[str, Path | None]:
    return {f"callback {name}": each.entry.plugin.file for name, each in plan.components.callbacks.items()}


def _compare_code(files: Mapping[str, Path | None], earlier: dict[str, Any]) -> tuple[dict[str, str], _Changes]:
    """Return the checksum of each file, and the edits since the manifest `earlier`."""
    checksums = {}
    edits = {}
    for name, file in files.items():
        if not file:
            continue
        checksums[name] = code_checksum(file)
        before = earlier.get("code_checksums", {}).get(name)
        if before and before != checksums[name]:
            label = f"{name} (checksum of {file.name} and the modules that it imports from its folder)"
            edits[label] = [before, checksums[name]]
    return checksums, edits


def _require_same_trained_weights(plan: Plan, earlier: dict[str, Any]) -> None:
    """A checkpoint holds either the adapters or the whole model, so no resume can switch between them."""
    had_adapters = bool(earlier["config"].get("peft"))
    if had_adapters != bool(plan.config.peft):
        began, remedy = ("with", "Add") if had_adapters else ("without", "Drop")
        raise MegaplugError(
            f"Cannot resume {plan.folder.path}, which began {began} adapters. "
            f"{remedy} --lora or peft=, or choose another --out."
        )


def _compare_with_earlier_run(plan: Plan, earlier: dict[str, Any]) -> _Changes:
    """Return the convergence settings that differ from the manifest `earlier`. Raise if the base or the data does."""
    movable_paths = require_pinned_base(plan.config, plan.folder)
    data = plan.data
    resume.require_same_data(earlier["data"]["fingerprint"], plain(data.fingerprint), plan.folder, data.labels or {})

    config_changes = resume.resume_changes(earlier, plain(plan.config))
    changes = {key: change for key, change in config_changes.items() if key not in movable_paths}
    changes |= _objective_changes(plan, earlier)

    format_before = names_by_slot(earlier["components"]).get(BASE_WEIGHTS_SLOT, "none")
    format_now = names_by_slot(plan.components.describe()).get(BASE_WEIGHTS_SLOT, "none")
    if format_before != format_now:
        changes[BASE_WEIGHTS_SLOT] = [format_before, format_now]
    return changes


def _objective_changes(plan: Plan, earlier: dict[str, Any]) -> _Changes:
    name_before = names_by_slot(earlier["components"])["objective"]
    name_now = plan.components.objective.record.name
    if name_before != name_now:
        return {"objective": [name_before, name_now]}
    settings_before = flatten(earlier["settings"].get("objective", {}), "objective.")
    settings_now = flatten(plan.settings.describe().get("objective", {}), "objective.")
    differences = split_differences(settings_before, settings_now)["convergence"]
    changes = {each["field"]: [each["a"], each["b"]] for each in differences}
    if plan.components.objective.record.learns_from == "rewards":
        before, now = (
            list(each.get("rewards", {}).values()) for each in (earlier["settings"], plan.settings.describe())
        )
        if before != now:
            changes["rewards"] = [before, now]
    return changes
