"""Choose which saved step of a run is its result: the last, unless an earlier one clearly validated better."""

from core_hooks.runs.best import best_by_callback, passes_over_unvalidated
from core_hooks.runs.folder import RunFolder
from core_hooks.runs.metrics import read_metrics, validation_losses
from core_hooks.runs.migrations import predates_best_step_export
from core_hooks.verbs.export.job import checkpoints_of

_MIN_MARGIN = 0.02
_MIN_SAMPLES = 50
"""With a smaller margin or fewer samples, an earlier step may win by chance. The last one has seen all the data."""


def choose_step(folder: RunFolder) -> tuple[int, str]:
    """Return the step and the reason for it. The reason is printed after the step's number."""
    manifest = folder.require_manifest()
    checkpoints = checkpoints_of(folder, manifest)
    last = checkpoints.latest()
    metrics = read_metrics(folder.metrics_file)
    losses = validation_losses(metrics)
    if predates_best_step_export(manifest):
        return last, "the last"
    if judged := best_by_callback(folder, checkpoints, metrics):
        step, reason = judged
        if passes_over_unvalidated(step, last, losses):
            reason += f"; step {last} was never validated, and `export --step {last}` writes it"
        return step, reason
    best = checkpoints.best(losses)
    if best is None or last not in losses:
        return last, "the last"
    if losses[best] == losses[last]:
        return last, "the last, which validated best"

    comparison = f"{losses[best]:.4f} against {losses[last]:.4f}"
    samples = manifest.get("validation_samples", 0)
    if losses[last] - losses[best] < _MIN_MARGIN * abs(losses[last]):
        return last, f"the last; step {best} validated better, but by less than {_MIN_MARGIN:.0%} ({comparison})"
    if samples < _MIN_SAMPLES:
        few = "one sample" if samples == 1 else f"{samples} samples"
        return last, f"the last; step {best} validated better ({comparison}), but on only {few}"
    return best, f"which validated better than the last, step {last} ({comparison}, on {samples:,} samples)"
