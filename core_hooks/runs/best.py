"""Find the best step of a run that has a callback such as `early_stop`. `train` and `export` both ask here."""

from collections.abc import Mapping, Sequence
from typing import Any

from core_hooks.runs.checkpoints import Checkpoints
from core_hooks.runs.folder import RunFolder


def best_by_callback(
    folder: RunFolder, checkpoints: Checkpoints, metrics: Sequence[Mapping[str, Any]]
) -> tuple[int, str] | None:
    """Return a saved step, and words such as "the best by the run's callback". With None, the loss decides."""
    manifest = folder.require_manifest()
    settings = manifest.get("settings", {}).get("callbacks", {}).get("early_stop", {})
    metric = settings.get("metric", "loss")
    sign = -1 if settings.get("mode") == "max" else 1
    validated = [row for row in metrics if "validation" in row]
    values = {row["step"]: row["validation"].get(metric, row.get(metric)) for row in validated}
    costs = {step: sign * value for step, value in values.items() if value is not None}

    step = manifest.get("best_step")
    reason = "the best by the run's callback"
    if step not in checkpoints.steps():
        # That checkpoint was deleted, or a release before 0.6 named none. The metric of `early_stop` still decides.
        step = None if metric == "loss" else checkpoints.best(costs)
        if step is None:
            return None
        reason = f"the saved one with the {'highest' if sign < 0 else 'lowest'} {metric}, {values[step]:.4f}"
    if settings and {0, step} <= costs.keys() and costs[0] < costs[step]:
        reason += f"; but the model had a better {metric} before training ({values[0]:.4f} against {values[step]:.4f})"
    return step, reason


def passes_over_unvalidated(step: int, last: int, losses: Mapping[int, float]) -> bool:
    """Say whether choosing `step` leaves out a last step that was never validated, as after a failed validation."""
    return step != last and bool(losses) and last not in losses
