"""Everything that can be settled and checked before a rank builds its model."""

import contextlib
import os
import textwrap
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from core_hooks.api.records import PreparedData
from core_hooks.api.secrets import hide_secrets, without_secrets
from core_hooks.config.describe import examine_here
from core_hooks.config.tree import plain
from core_hooks.launch.ranks import outside_rank
from core_hooks.plan import Plan
from core_hooks.runs.checkpoints import checkpoint_in
from core_hooks.runs.checksums import require_intact
from core_hooks.runs.folder import RunFolder
from core_hooks.runs.resume import (
    GO_BACK,
    earlier_manifest,
    has_begun,
    refuse_changes,
    require_same_data,
    resume_changes,
    starting_step,
)
from core_hooks.training.loggers import logger_problems

if TYPE_CHECKING:
    from core_hooks.config.draft import Draft
    from core_hooks.config.examine import Examination


@dataclass(frozen=True)
class Ready:
    """A run whose config is resolved and whose data is checked."""

    plan: Plan
    draft: "Draft"
    data: PreparedData
    memory: dict[str, Any] | None
    folder: RunFolder
    world_size: int
    start: int
    earlier: dict[str, Any]
    """The manifest of the run that this one resumes, or empty."""

    changes: dict[str, list[Any]]
    """Convergence settings that differ from that run's, which the user allowed."""

    late_variables: dict[str, str]
    """Those of `env_vars` that this process did not start with. CUDA and the libraries read many only as they load."""

    @classmethod
    def of(cls, examination: "Examination", started_with: Collection[str] = os.environ) -> "Ready":
        examination.problems.raise_if_any()
        plan, data = examination.plan, examination.data
        folder = RunFolder(Path(str(plan.out)))
        config, changes = examination.config, {}
        if has_begun(checkpoint := config.checkpoint, plan.out):
            checkpoint.load, checkpoint.finetune, checkpoint.ckpt_step = checkpoint.save, False, None
        if earlier := earlier_manifest(config.checkpoint, folder):
            require_same_data(earlier["data"]["fingerprint"], plain(data.fingerprint), folder, data.labels or {})
            changes = resume_changes(earlier, plain(config))
        start, ranks = starting_step(config.checkpoint), examination.ranks
        late = {name: str(value) for name, value in config.env_vars.items() if name not in started_with}
        ready = cls(plan, examination.draft, data, examination.memory, folder, ranks, start, earlier, changes, late)
        if not plan.allow_changes:
            # What a checkpoint lacks does not matter to a run that has ended.
            refuse_changes({key: each for key, each in changes.items() if "." in key or not ready.complete}, folder)
        return ready

    @property
    def config(self) -> Any:
        return self.draft.config

    @property
    def complete(self) -> bool:
        return not self.config.validation.skip_train and 0 < (self.config.train.train_iters or 0) <= self.start


def preflight(plan: Plan, terminal: TextIO | None, ranks: int | None) -> Ready:
    """`ranks` is the world size if it is already fixed. With a `terminal`, say what is about to run."""
    say(terminal, *plan.all_notices(), f"{plan.recipe.exact_name}: importing Megatron")
    started_with = set(os.environ)
    if plan.selected("hf_model") and terminal:
        from core_hooks.config.weights import find_weights

        with contextlib.redirect_stderr(terminal):  # for the progress bars
            find_weights(plan, download=True)
    examination = examine_here(plan, ranks, download=True, joined=outside_rank() is not None)
    with contextlib.redirect_stderr(terminal) if terminal else contextlib.nullcontext():
        examination.check_data()
    examination.check_memory()
    examination.problems += logger_problems(examination.config.logger)
    ready = Ready.of(examination, started_with)
    if ready.complete and terminal and (last := checkpoint_in(ready.config.checkpoint.load, ready.start)):
        require_intact(last, GO_BACK)  # no rank will load it
    say(terminal, *_summary(ready), *(f"warning: {warning}" for warning in examination.warnings))
    return ready


def restart_notice(variables: Collection[str]) -> str:
    return _wrapped(f"importing again, with {', '.join(variables)} set from the start; export these to save that time")


def _summary(ready: Ready) -> list[str]:
    if ready.complete:
        return [f"{ready.folder.path} is complete at step {ready.start}. Raise train.train_iters to train further."]
    draft, config = ready.draft, ready.config
    lines = [f"  {slot}: {each['name']} ({each['reason']})" for slot, each in draft.components.items()]
    lines += [*map(_wrapped, draft.notices), *platform_lines(draft), *(f"  {line}" for line in ready.data.report)]
    changes = [f"{key} {old} -> {new}" for key, (old, new) in without_secrets(draft.convergence_changes).items()]
    named = [str(each) for each in ready.plan.overrides if each.key in ("model", "dataset", "hf_model")]
    if changes or named:
        lines.append(_wrapped(f"overrides that change convergence: {'; '.join([*named, *changes])}"))
    if allowed := "; ".join(f"{key} {before} -> {after}" for key, (before, after) in ready.changes.items()):
        lines.append(_wrapped(f"changed since the checkpoint: {allowed}"))
    if ready.start:
        weights = f"resuming from step {ready.start}"
    elif config.checkpoint.load not in (None, config.checkpoint.save):
        weights = config.checkpoint.load
    else:
        weights = config.checkpoint.pretrained_checkpoint or "RANDOM; hf_model=FOLDER_OR_NAME starts from trained ones"
    memory = f", about {ready.memory['total']:.1f} GiB each" if ready.memory else ""
    lines += [f"  weights: {weights}", f"  ranks: {ready.world_size}{memory}; log: {ready.folder.log_file()}"]
    if draft.platform.record.device == "cuda":
        lines.append("The first step takes minutes if its kernels are not compiled and cached yet.")
    return lines


def platform_lines(draft: "Draft") -> list[str]:
    platform = draft.platform.record
    lines = [f"  {platform.name}: {note}" for note in platform.notes]
    if changes := ", ".join(f"{key}={after}" for key, (_, after) in without_secrets(draft.platform_changes).items()):
        lines.append(_wrapped(f"{platform.name} set {changes}"))
    return lines


def _wrapped(text: str) -> str:
    return textwrap.fill(
        text, 120, initial_indent="  ", subsequent_indent="    ", break_long_words=False, break_on_hyphens=False
    )


def say(terminal: TextIO | None, *lines: str) -> None:
    if terminal and lines:
        print(*hide_secrets(lines), sep="\n", file=terminal, flush=True)
