"""Refuse to correct a model's config in the middle of a run that no manifest guards."""

import json

from core_hooks.api.errors import MegaplugError
from core_hooks.builtin.hf_settings import CORRECTED_FIELDS
from core_hooks.plan.plan import Plan
from core_hooks.runs.migrations import first_trainer, predates_model_corrections
from core_hooks.runs.provenance import continued_run, loaded_checkpoint
from core_hooks.upstream.tree import plain


def require_fields_of_checkpoint(plan: Plan) -> None:
    """Compare the resolved config with that of a continued checkpoint which predates the corrections.

    A field that the user gives is the user's choice, whatever its value.
    """
    checkpoint = plan.config.checkpoint
    manifest = continued_run(checkpoint, out=None)
    if not (manifest and predates_model_corrections(manifest)):
        return
    saved = manifest["config"]["model"]
    current = plain(plan.config.model)
    overrides = [
        f"model.{name}={json.dumps(saved[name], separators=(',', ':'))}"
        for name in CORRECTED_FIELDS
        if name in saved and name in current and saved[name] != current[name]
        if f"model.{name}" not in plan.request.given
    ]
    if overrides:
        folder = loaded_checkpoint(checkpoint)
        raise MegaplugError(
            f"{folder} was trained with {first_trainer(manifest)}, and this config would change its model in mid-run. "
            f"To go on as it began, add {' '.join(overrides)}"
        )
