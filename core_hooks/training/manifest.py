"""Build a run's manifest from its plan."""

import platform
from dataclasses import asdict
from pathlib import Path
from typing import Any

from core_hooks.api.secrets import hide_secrets
from core_hooks.plan.plan import Plan
from core_hooks.runs.folder import names_by_slot
from core_hooks.runs.migrations import first_release
from core_hooks.runs.resume import starting_checkpoint_fields
from core_hooks.stack.probe import this_machine
from core_hooks.stack.requirements import REPORTED
from core_hooks.upstream.tree import plain
from core_hooks.version import __version__


def build_manifest(plan: Plan) -> dict[str, Any]:
    """`format` and `kernels` are filled in after the first step, from what it really ran."""
    machine = this_machine()
    request = plan.request
    previous = plan.start.earlier
    on_gpus = plan.components.platform.record.device == "cuda"
    this_resume = [_describe_resume(plan)] if previous else []
    return {
        "megaplug": __version__,
        "first_release": first_release(plan.start.continued),
        **request.identity(),
        "out": str(plan.folder.path),
        "directory": str(Path.cwd()),
        "overrides": [str(override) for override in request.overrides],
        "convergence_changes": plan.convergence_changes,
        "began_with": previous.get("began_with", starting_checkpoint_fields(plan.config.checkpoint)),
        "resumes": [*previous.get("resumes", []), *this_resume],
        "saved": bool(previous),
        "hardware": f"{machine.hardware.name if on_gpus else 'cpu'}:{plan.world_size}",
        "components": plan.components.describe(),
        "settings": plan.settings.describe(),
        "learns_from": plan.components.objective.record.learns_from,
        "code_checksums": dict(plan.start.code_checksums),
        "recipe_hardware": asdict(request.hardware),
        "notices": plan.notices,
        "proof": previous.get("proof"),
        "exports": previous.get("exports", []),
        "format": None,
        "kernels": {},
        "estimated_memory_gib": plan.memory,
        "platform_changes": plan.platform_changes,
        "platform_notes": list(plan.components.platform.record.notes),
        "data": {
            "fingerprint": plain(plan.data.fingerprint),
            "report": hide_secrets(plan.data.report),
            "shares": plain(plan.data.shares),
            "chat_template": plan.data.chat_template,
            "end_token_ids": list(plan.data.end_token_ids),
        },
        "plugins": [
            {"name": plugin.name, "distribution": plugin.distribution, "version": plugin.version}
            for plugin in request.catalog.plugins
            if plugin.records
        ],
        "versions": {
            "python": platform.python_version(),
            **{name: str(version) for name in REPORTED if (version := machine.version(name))},
        },
        "config": plain(plan.config),
    }


def _describe_resume(plan: Plan) -> dict[str, Any]:
    """Each start overwrites the manifest's `components`, so this entry records which of them changed."""
    entry: dict[str, Any] = {"step": plan.start.step, "changes": plan.start.changes}
    before = names_by_slot(plan.start.earlier["components"])
    after = names_by_slot(plan.components.describe())
    swapped = {
        slot: [before.get(slot), after.get(slot)] for slot in before | after if before.get(slot) != after.get(slot)
    }
    if swapped:
        entry["components"] = swapped
    return entry
