"""Decide at which step a run starts, and refuse a start that would silently differ from what the user means."""

import contextlib
import os
import shlex
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from core_hooks.api.errors import MegaplugError
from core_hooks.api.secrets import without_secrets
from core_hooks.contracts import split_differences
from core_hooks.runs.checkpoints import Checkpoints, checkpoint_in, saved_step, step_of
from core_hooks.runs.folder import RunFolder, resumable_manifest
from core_hooks.runs.metrics import last_recorded_step
from core_hooks.runs.migrations import fields_of_absent_layers, has_ever_saved
from core_hooks.runs.peft_folder import is_peft_folder
from core_hooks.upstream.tree import flatten

GO_BACK = "Add checkpoint.ckpt_step={step} once, to resume from it."

_WHERE_TO_START = {"checkpoint.load", "checkpoint.ckpt_step", "checkpoint.finetune", "validation.skip_train"}
_RUN_LENGTH = {"train.train_iters", "train.train_samples", "train.num_epochs"}
"""A resume may change these. If that stretches a schedule, the schedule's own fields show up as changes."""

_MAX_CHANGES_SHOWN = 12


@dataclass(frozen=True)
class SavedSettings:
    """These are the settings of the run that is being resumed. They are empty for a run that starts at step 0."""

    config: Mapping[str, Any]
    """The saved config is flattened, with dotted keys."""

    overridden: Collection[str] = ()
    """The user overrode these convergence fields in that run. Only a manifest records them."""


def read_saved_settings(checkpoint: Any, out: str | None) -> SavedSettings:
    """Read the settings from the manifest in `out`.

    A script's run and another run's checkpoint have no manifest there, so Bridge's run_config.yaml is read instead.
    """
    import yaml

    if manifest := resumable_manifest(out):
        return SavedSettings(flatten(manifest["config"]), manifest["convergence_changes"].keys())
    folder = None if checkpoint.finetune else checkpoint_in(checkpoint.load, checkpoint.ckpt_step)
    if folder:
        with contextlib.suppress(yaml.YAMLError):  # The checkpoint's verification reports a damaged file later.
            return SavedSettings(flatten(Checkpoints.config_in(folder) or {}))
    return SavedSettings({})


def starting_checkpoint_fields(checkpoint: Any) -> dict[str, Any] | None:
    """Return the fields that name the run's starting checkpoint, or None if it only looks for its own checkpoints."""
    if checkpoint.load == checkpoint.save and not checkpoint.finetune:
        return None
    return {name: getattr(checkpoint, name) for name in ("load", "finetune", "ckpt_step")}


def has_saved_since_same_start(checkpoint: Any, out: str | None) -> bool:
    """Return whether the run in `out` began from this same checkpoint, and has saved since. Such a run is resumed."""
    if not (out and starting_checkpoint_fields(checkpoint) and saved_step(checkpoint.save)):
        return False
    manifest = RunFolder(Path(out)).read_manifest() or {}
    return manifest.get("began_with") == without_secrets(starting_checkpoint_fields(checkpoint))


def checkpoint_problems(checkpoint: Any, *, pretrained: bool, out: str | None = None) -> Iterator[str]:
    """Yield the problems with the paths in `config.checkpoint`. `pretrained` includes `pretrained_checkpoint`."""
    if not has_saved_since_same_start(checkpoint, out):
        if checkpoint.load != checkpoint.save:
            yield from _other_folder_problems(checkpoint)
        else:
            yield from _own_folder_problems(checkpoint)
    if pretrained:
        yield from _pretrained_problems(checkpoint.pretrained_checkpoint)
    yield from _save_problems(checkpoint.save)


def _other_folder_problems(checkpoint: Any) -> Iterator[str]:
    """Check a run that loads from another folder than it saves to."""
    if own_step := saved_step(checkpoint.save):
        yield (
            f"{checkpoint.save} already holds step {own_step}, and checkpoint.load={checkpoint.load} would start over "
            "and overwrite it. Drop checkpoint.load to resume, or choose another --out."
        )
    elif problem := _lost_trackers_problem("checkpoint.load", checkpoint.load):
        yield problem
    elif checkpoint.load is not None and not (is_peft_folder(checkpoint.load) or _holds_checkpoint(checkpoint.load)):
        yield (
            f"checkpoint.load={checkpoint.load} holds no checkpoint, so training would start from step 0. "
            "Fix the path, or drop it."
        )


def _own_folder_problems(checkpoint: Any) -> Iterator[str]:
    """Check a run that loads from the folder that it saves to."""
    own_step = saved_step(checkpoint.save)
    if own_step and checkpoint.finetune:
        yield (
            f"{checkpoint.save} already holds step {own_step}, and checkpoint.finetune would start over and overwrite "
            "it. Set checkpoint.finetune=false to resume, or choose another --out."
        )
    elif checkpoint.ckpt_step and checkpoint.load and "://" not in checkpoint.load:
        checkpoints = Checkpoints(Path(checkpoint.load))
        if not checkpoints.folder(checkpoint.ckpt_step).is_dir():
            steps = checkpoints.steps()
            yield f"checkpoint.ckpt_step={checkpoint.ckpt_step} is not in {checkpoint.load}, which holds {steps}."


def _pretrained_problems(path: str | None) -> Iterator[str]:
    if problem := _lost_trackers_problem("checkpoint.pretrained_checkpoint", path):
        yield problem
    elif path and not _holds_checkpoint(path):
        remedy = f"Did you mean {path}/checkpoints?" if saved_step(f"{path}/checkpoints") else "Fix the path."
        yield (
            f"checkpoint.pretrained_checkpoint={path} is neither a Megatron checkpoint nor a Hugging Face "
            f"folder with weights. {remedy}"
        )


def _save_problems(save: str | None) -> Iterator[str]:
    if not save or "://" in save:
        return
    folder = Path(save).absolute()
    nearest = next(each for each in [folder, *folder.parents] if each.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        yield f"Checkpoints cannot be saved in {save}: {nearest} is not writable. Choose another."


def earlier_manifest(checkpoint: Any, folder: RunFolder) -> dict[str, Any]:
    """Return the manifest of the run that this one resumes, which is empty for a new run.

    Refuse a folder whose work cannot be resumed, since starting over would overwrite it.
    """
    manifest = folder.read_manifest()
    saved = saved_step(checkpoint.save)
    if manifest is None:
        if saved:
            raise MegaplugError(
                f"{checkpoint.save} holds step {saved}, but {folder.manifest_file} is missing, so nothing shows that "
                "the data and settings are the same. Restore it, or give the --out of the run that saved there. "
                f"To go on unchecked, give checkpoint.load={checkpoint.save} to a new --out with its own checkpoints."
            )
        if last_recorded_step(folder.metrics_file):
            raise MegaplugError(
                f"{folder.path} holds a run's metrics but no manifest.json, and this run would overwrite them. "
                "Restore it, or choose another --out."
            )
        return {}
    if not saved:
        _require_nothing_saved(manifest, folder)
        return {}
    if checkpoint.ckpt_step or Checkpoints(Path(checkpoint.save)).has_tracker():
        return manifest
    # Without trackers, `saved` is only the highest step, which may be one that the run has abandoned.
    last = last_recorded_step(folder.metrics_file)
    if 0 < last < saved:
        raise MegaplugError(
            f"{checkpoint.save} has lost its latest_* files. It holds step {saved}, but the metrics end at step "
            f"{last}, as when a run went back. Name the step to resume from with checkpoint.ckpt_step, once."
        )
    return manifest


def _require_nothing_saved(manifest: Mapping[str, Any], folder: RunFolder) -> None:
    before = manifest["config"]["checkpoint"]
    if saved_step(before["save"]):
        raise MegaplugError(
            f"{folder.path} holds a run whose checkpoints are in {before['save']}, and this one would overwrite its "
            "records. Give that as checkpoint.save to resume, or choose another --out."
        )
    if has_ever_saved(manifest, folder):
        raise MegaplugError(
            f"The checkpoints of {folder.path} are gone from {before['save']}, and starting over would overwrite its "
            "records. Restore them, or choose another --out."
        )


def _lost_trackers_problem(field: str, path: str | None) -> str | None:
    """Another run's folder is only read, so its trackers cannot be restored."""
    step = saved_step(path)
    if not path or not step:
        return None
    checkpoints = Checkpoints(Path(path))
    if checkpoints.has_tracker():
        return None
    return f"{field}={path} has lost its latest_* files. Name one checkpoint, as in {field}={checkpoints.folder(step)}"


def starting_step(checkpoint: Any) -> int:
    """Return the step that training continues from, which is 0 for a new run."""
    if checkpoint.finetune:
        return 0
    folder = checkpoint_in(checkpoint.load, checkpoint.ckpt_step)
    return step_of(folder) if folder else checkpoint.ckpt_step or 0


def resume_changes(earlier: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Return the changes since the `earlier` manifest that affect convergence, each with its old and new value."""
    before = flatten(earlier["config"])
    now = flatten(without_secrets(config))
    harmless = _WHERE_TO_START | _RUN_LENGTH
    if now["scheduler.lr_decay_style"] == "constant":
        harmless |= {"scheduler.lr_decay_iters", "scheduler.lr_decay_samples", "scheduler.lr_decay_steps"}
    if now["scheduler.start_weight_decay"] == now["scheduler.end_weight_decay"]:
        harmless |= {"scheduler.wd_incr_steps"}
    harmless |= fields_of_absent_layers(before, now)
    differences = split_differences(before, now)["convergence"]
    changes = {each["field"]: [each["a"], each["b"]] for each in differences if each["field"] not in harmless}
    for field, what in (("save_optim", "optimizer state"), ("save_rng", "random state")):
        if not before[f"checkpoint.{field}"]:
            changes[what] = [f"not saved (checkpoint.{field})", "new"]
    return changes


def refuse_changes(changes: Mapping[str, list[Any]], folder: RunFolder) -> None:
    if not changes:
        return
    lines = [f"  {key}: was {before}, is {now}" for key, (before, now) in changes.items()]
    if len(lines) > _MAX_CHANGES_SHOWN:
        lines[_MAX_CHANGES_SHOWN:] = [f"  and {len(lines) - _MAX_CHANGES_SHOWN} more"]
    if "scheduler.lr_decay_iters" in changes:
        old_iters = changes["scheduler.lr_decay_iters"][0]
        if folder.require_manifest()["config"]["optimizer"]["min_lr"]:
            lines.append(f"A longer run keeps its learning-rate schedule with scheduler.lr_decay_iters={old_iters}.")
        else:
            lines.append("The decay ends at a rate of 0, so further steps learn only if --allow-changes stretches it.")
    heading = f"Cannot resume {folder.path}, because settings that decide what it learns have changed:"
    remedy = "Restore them, choose another --out, or add --allow-changes to resume with the new ones."
    raise MegaplugError("\n".join([heading, *lines, remedy]))


def _holds_checkpoint(path: str) -> bool:
    from megatron.bridge.training.utils.checkpoint_utils import checkpoint_exists, is_hf_checkpoint_dir

    return ("://" in path or Path(path).is_dir()) and bool(checkpoint_exists(path) or is_hf_checkpoint_dir(path))


def require_same_data(
    before: Mapping[str, Any], now: Mapping[str, Any], folder: RunFolder, labels: Mapping[str, str]
) -> None:
    """Refuse other data. Bridge resumes by a count of samples alone, so it would skip or repeat rows unnoticed."""
    changes = []
    for key in {**before, **now}:
        if before.get(key) != now.get(key):
            label = f" ({labels[key]})" if key in labels else ""
            changes.append(f"  {key}: was {before.get(key, 'absent')}, is {now.get(key, 'absent')}{label}")
    if changes:
        remedy = _changed_data_remedy(folder)
        raise MegaplugError("\n".join(["Cannot resume, because the data changed:", *changes, remedy]))


def _changed_data_remedy(folder: RunFolder) -> str:
    """Say how to continue on other data, with the command that began the run."""
    if (folder.path / "train.json").exists():
        return (
            "Restore it, or go on from these weights in a new run: "
            f"megaplug train {shlex.quote(str(folder.path))} DATA --out NEW"
        )
    config = folder.require_manifest()["config"]
    saved = shlex.quote(config["checkpoint"]["save"])
    # Under an adapter, `pretrained_checkpoint` is the frozen base, and must stay that.
    start = "checkpoint.finetune=true checkpoint.load" if config.get("peft") else "checkpoint.pretrained_checkpoint"
    return f"Restore it, or go on from these weights in a new --out, with {start}={saved}"
