"""Decide where a run starts, and refuse a start that would silently be another than the user means."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from core_hooks.api.errors import MegaplugError
from core_hooks.runs.folder import RunFolder, saved_step


def checkpoint_problems(checkpoint: Any, *, pretrained: bool) -> Iterator[str]:
    """Problems with the paths in `config.checkpoint`; with `pretrained`, that one too."""
    own = saved_step(checkpoint.save)
    if checkpoint.load != checkpoint.save:
        if own:
            yield (
                f"{checkpoint.save} already holds step {own}, and checkpoint.load={checkpoint.load} would start over "
                "and overwrite it. Drop checkpoint.load to resume, or choose another --out."
            )
        elif checkpoint.load is not None and not _holds_checkpoint(checkpoint.load):
            yield (
                f"checkpoint.load={checkpoint.load} holds no checkpoint, so training would start from step 0. "
                "Fix the path, or drop it."
            )
    if pretrained and (path := checkpoint.pretrained_checkpoint) and not _holds_checkpoint(path):
        inner = f" Did you mean {path}/checkpoints?" if saved_step(f"{path}/checkpoints") else " Fix the path."
        yield (
            f"checkpoint.pretrained_checkpoint={path} is neither a Megatron checkpoint nor a Hugging Face "
            f"folder with weights.{inner}"
        )
    if checkpoint.save and "://" not in checkpoint.save:
        nearest = next(
            each
            for each in [Path(checkpoint.save).absolute(), *Path(checkpoint.save).absolute().parents]
            if each.exists()
        )
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            yield f"Checkpoints cannot be saved in {checkpoint.save}: {nearest} is not writable. Choose another."


def starting_step(
    checkpoint: Any, folder: RunFolder, fingerprint: Mapping[str, Any], labels: Mapping[str, str] | None = None
) -> int:
    """The step that training continues from; 0 for a new run."""
    if saved_step(checkpoint.save) and (manifest := folder.read_manifest()):
        _require_same_data(manifest["data"]["fingerprint"], fingerprint, folder, labels or {})
    return 0 if checkpoint.finetune else checkpoint.ckpt_step or saved_step(checkpoint.load)


def _holds_checkpoint(path: str) -> bool:
    from megatron.bridge.training.utils.checkpoint_utils import checkpoint_exists, is_hf_checkpoint_dir

    return ("://" in path or Path(path).is_dir()) and bool(checkpoint_exists(path) or is_hf_checkpoint_dir(path))


def _require_same_data(
    before: Mapping[str, Any], now: Mapping[str, Any], folder: RunFolder, labels: Mapping[str, str]
) -> None:
    # Bridge resumes by a count of samples alone: on other data it would skip or repeat rows unnoticed.
    changes = [
        f"  {key}: was {before.get(key, 'absent')}, is {now.get(key, 'absent')}"
        + (f" ({labels[key]})" if key in labels else "")
        for key in {**before, **now}
        if before.get(key) != now.get(key)
    ]
    if changes:
        remedy = (
            f"Restore it, or start a new run from these weights with checkpoint.pretrained_checkpoint={folder.path}"
        )
        raise MegaplugError("\n".join(["Cannot resume, because the data changed:", *changes, f"{remedy}/checkpoints."]))
