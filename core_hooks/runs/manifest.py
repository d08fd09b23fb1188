"""What a run's manifest says."""

import platform
from pathlib import Path
from typing import Any

from core_hooks.api.secrets import hide_secrets
from core_hooks.config.components import names_by_slot
from core_hooks.config.tree import plain
from core_hooks.runs.resume import beginning
from core_hooks.stack.probe import this_machine
from core_hooks.stack.requirements import REPORTED
from core_hooks.training.preflight import Ready
from core_hooks.version import __version__


def build_manifest(ready: Ready) -> dict[str, Any]:
    """`format` and `kernels` are filled in after the first step, from what it really ran."""
    machine, plan, draft = this_machine(), ready.plan, ready.draft
    on_gpus = draft.platform.record.device == "cuda"
    resumed = [_resume(ready)] if ready.earlier else []
    return {
        "megaplug": __version__,
        **plan.identity(),
        "out": str(ready.folder.path),
        "directory": str(Path.cwd()),
        "overrides": [str(override) for override in plan.overrides],
        "convergence_changes": draft.convergence_changes,
        "began_with": ready.earlier.get("began_with", beginning(draft.config.checkpoint)),
        "resumes": [*ready.earlier.get("resumes", []), *resumed],
        "saved": bool(ready.earlier),
        "hardware": f"{machine.hardware.name if on_gpus else 'cpu'}:{ready.world_size}",
        "components": draft.components,
        "notices": draft.notices,
        "format": None,
        "kernels": {},
        "estimated_memory_gib": ready.memory,
        "platform_changes": draft.platform_changes,
        "platform_notes": list(draft.platform.record.notes),
        "data": {
            "fingerprint": plain(ready.data.fingerprint),
            "report": hide_secrets(ready.data.report),
            "shares": plain(ready.data.shares),
            "chat_template": ready.data.chat_template,
        },
        "plugins": [
            {"name": plugin.name, "distribution": plugin.distribution, "version": plugin.version}
            for plugin in plan.catalog.plugins
            if plugin.records
        ],
        "versions": {
            "python": platform.python_version(),
            **{name: str(version) for name in REPORTED if (version := machine.version(name))},
        },
        "config": plain(draft.config),
    }


def _resume(ready: Ready) -> dict[str, Any]:
    """`components` is overwritten at each start, so what the earlier steps ran with is kept here."""
    before, after = names_by_slot(ready.earlier["components"]), names_by_slot(ready.draft.components)
    swapped = {
        slot: [before.get(slot), after.get(slot)] for slot in before | after if before.get(slot) != after.get(slot)
    }
    return {"step": ready.start, "changes": ready.changes, **({"components": swapped} if swapped else {})}
