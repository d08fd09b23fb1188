"""Everything that can be settled and checked before a rank builds its model."""

import contextlib
import textwrap
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from core_hooks import upstream
from core_hooks.api.errors import MegaplugError
from core_hooks.api.machine import Hardware
from core_hooks.api.records import PreparedData
from core_hooks.config.components import choose_platform
from core_hooks.config.layout import world_size
from core_hooks.config.tree import plain
from core_hooks.launch.ranks import outside_rank
from core_hooks.plan import Plan
from core_hooks.runs.folder import RunFolder
from core_hooks.runs.resume import starting_step
from core_hooks.stack.probe import this_machine

if TYPE_CHECKING:
    from core_hooks.config.draft import Draft


@dataclass(frozen=True)
class Ready:
    """A run whose config is resolved and whose data is checked."""

    plan: Plan
    draft: "Draft"
    data: PreparedData
    folder: RunFolder
    world_size: int
    start: int

    @property
    def config(self) -> Any:
        return self.draft.config

    @property
    def complete(self) -> bool:
        return not self.config.validation.skip_train and 0 < (self.config.train.train_iters or 0) <= self.start


def preflight(plan: Plan, terminal: TextIO | None, ranks: int | None) -> Ready:
    """`ranks` is the world size if it is already fixed. With a `terminal`, say what is about to run."""
    assert plan.out is not None
    machine = this_machine()
    platform = choose_platform(plan, machine)
    if platform.record.device == "cpu":  # whatever else this machine has
        machine = replace(machine, hardware=Hardware("cpu"))
    _say(terminal, *plan.all_notices(), f"{plan.recipe.exact_name} on {platform.record.name}: importing Megatron")
    platform.record.activate()
    upstream.check()

    from core_hooks.config.draft import Draft, build_draft
    from core_hooks.config.resolve import resolve

    def new_draft() -> Draft:
        with (
            contextlib.redirect_stderr(terminal) if terminal and plan.selected("hf_model") else contextlib.nullcontext()
        ):
            return build_draft(plan, machine, platform, download=True)

    draft = new_draft()
    on_gpus = platform.record.device == "cuda"
    preferred = min(machine.hardware.count, Hardware.parse(plan.recipe.record.hardware).count) if on_gpus else 1
    ranks = world_size(draft.config, fixed=ranks, preferred=preferred)
    if on_gpus and ranks > machine.hardware.count and not outside_rank():
        raise MegaplugError(
            f"This run needs {ranks} GPUs, and this machine has {machine.hardware.count}. "
            "Use a smaller layout, or start it on several nodes with torchrun or srun."
        )
    resolve(draft, new_draft, ranks)
    with contextlib.redirect_stderr(terminal) if terminal else contextlib.nullcontext():
        data = draft.dataset.record.prepare(draft.config) if draft.dataset else _unmanaged_data(draft.config)
    folder = RunFolder(Path(plan.out))
    ready = Ready(plan, draft, data, folder, ranks, starting_step(draft.config, folder, plain(data.fingerprint)))
    _say(terminal, *_summary(ready))
    return ready


def _unmanaged_data(config: Any) -> PreparedData:
    """For a recipe that brings its own dataset config, as Bridge's do."""
    from core_hooks.builtin import datasets

    if not isinstance(config.dataset, datasets.GPTDatasetConfig):
        return PreparedData({}, [f"{type(config.dataset).__name__}; a resume does not check that it is unchanged"])
    has_files = getattr(config.dataset, "blend", None) or getattr(config.dataset, "blend_per_split", None)
    return datasets.prepare_indexed(config) if has_files else datasets.prepare_mock(config)


def _summary(ready: Ready) -> list[str]:
    if ready.complete:
        return [f"{ready.folder.path} is complete at step {ready.start}. Raise train.train_iters to train further."]
    draft, config = ready.draft, ready.config
    platform = draft.platform.record
    lines = [f"  {slot}: {each['name']} ({each['reason']})" for slot, each in draft.components.items()]
    lines += [f"  {platform.name}: {note}" for note in platform.notes]
    if changes := ", ".join(f"{key}={after}" for key, (_, after) in draft.platform_changes.items()):
        lines.append(
            textwrap.fill(f"{platform.name} set {changes}", 120, initial_indent="  ", subsequent_indent="    ")
        )
    lines += [f"  {line}" for line in ready.data.report]
    if ready.start:
        weights = f"resuming from step {ready.start}"
    elif config.checkpoint.load not in (None, config.checkpoint.save):
        weights = config.checkpoint.load
    else:
        weights = config.checkpoint.pretrained_checkpoint or "RANDOM; hf_model=FOLDER_OR_NAME starts from trained ones"
    return [*lines, f"  weights: {weights}", f"  ranks: {ready.world_size}, log: {ready.folder.log_file()}"]


def _say(terminal: TextIO | None, *lines: str) -> None:
    if terminal:
        print(*lines, sep="\n", file=terminal, flush=True)
