"""The step at which a run starts, and what it resumes."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from core_hooks.api.records import PreparedData
from core_hooks.api.types import Config
from core_hooks.request.request import Request
from core_hooks.runs import resume
from core_hooks.runs.folder import RunFolder
from core_hooks.upstream.tree import plain


@dataclass(frozen=True)
class Start:
    step: int = 0
    is_complete: bool = False
    earlier: dict[str, Any] = field(default_factory=dict)
    """The manifest of the run that this one resumes, or empty."""

    changes: dict[str, list[Any]] = field(default_factory=dict)
    """Convergence settings that differ from that run's, which the user allowed."""


def find_start(request: Request, config: Config, data: PreparedData) -> Start:
    """Refuses a resume that would learn something else."""
    folder, checkpoint, changes = RunFolder(Path(str(request.out))), config.checkpoint, {}
    if resume.has_begun(checkpoint, request.out):
        checkpoint.load, checkpoint.finetune, checkpoint.ckpt_step = checkpoint.save, False, None
    if earlier := resume.earlier_manifest(checkpoint, folder):
        resume.require_same_data(earlier["data"]["fingerprint"], plain(data.fingerprint), folder, data.labels or {})
        changes = resume.resume_changes(earlier, plain(config))
    step = resume.starting_step(checkpoint)
    is_complete = not config.validation.skip_train and 0 < (config.train.train_iters or 0) <= step
    if not request.allow_changes:
        # What a checkpoint lacks does not matter to a run that has ended.
        resume.refuse_changes({key: each for key, each in changes.items() if "." in key or not is_complete}, folder)
    return Start(step, is_complete, earlier, changes)
