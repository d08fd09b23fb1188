"""Take a plan to a resolved config, gathering every problem on the way. `show`, `check` and `run` share this."""

import contextlib
from dataclasses import dataclass, field
from typing import Any

from core_hooks import upstream
from core_hooks.api.footprint import Footprint, checked
from core_hooks.api.machine import Hardware, Machine
from core_hooks.api.records import Platform, PreparedData
from core_hooks.builtin.datasets import prepare_unmanaged
from core_hooks.check.layout import layout_problems
from core_hooks.check.memory import estimate_memory, ways_to_save_memory
from core_hooks.config.components import Choice
from core_hooks.config.draft import Draft, Rehearsal, build_draft
from core_hooks.config.problems import Problems
from core_hooks.config.ranks import world_size
from core_hooks.config.resolve import resolve
from core_hooks.plan import Plan
from core_hooks.runs.resume import checkpoint_problems

_MEMORY_MARGIN = 1.15
"""The estimate's stated accuracy. Only beyond it is a run refused."""

_ANY_LENGTH = 10**6


@dataclass
class Examination:
    """Call `resolve` first. `described` hardware is not this machine, so what only a run needs may be missing."""

    plan: Plan
    machine: Machine
    platform: Choice[Platform]
    described: bool
    download: bool = False
    rehearsal: Rehearsal | None = None

    draft: Draft = field(init=False)
    ranks: int = field(init=False)
    resolved: bool = False
    data: PreparedData = field(default_factory=lambda: PreparedData({}))
    memory: dict[str, Any] | None = None
    problems: Problems = field(default_factory=Problems)
    warnings: list[str] = field(default_factory=list)

    @property
    def config(self) -> Any:
        return self.draft.config

    def resolve(self, ranks: int | None) -> None:
        """`ranks` is the world size, if it is already fixed."""
        hardware = self.machine.hardware
        with upstream.as_on(hardware) if self.described else contextlib.nullcontext():
            self.draft = self._new_draft()
            preferred = min(hardware.count, Hardware.parse(self.plan.recipe.record.hardware).count)
            self.ranks = ranks or world_size(self.config.model, preferred)
            self.problems += self.draft.problems
            counted = self._count_steps(self.draft)
            self.problems += layout_problems(self.config, self.ranks)
            self._check_weights()
            if self.problems:
                return  # Bridge would repeat the first of them
            with self.problems.collect():
                resolve(self.draft, self._redraft, self.ranks)
                self.resolved = True
        if not counted:
            self._forget_steps()

    def check_data(self) -> None:
        if self.described and self.draft.lacks_data:
            self.warnings.append("No training data is named, so none was checked.")
        elif "dataset" not in self.draft.misconfigured:
            source = self.draft.dataset
            with self.problems.collect():
                self.data = source.record.prepare(self.config) if source else prepare_unmanaged(self.config)

    def check_memory(self) -> None:
        capacity = self.machine.hardware.memory_gib
        if not (self.resolved and capacity):
            return
        self.memory = estimate_memory(self.config, self.ranks, self._with_components)
        if self.memory is None:
            self.warnings.append("The memory of this kind of model cannot be estimated.")
        elif self.memory["total"] > capacity:
            message = f"Each GPU needs about {self.memory['total']:.1f} GiB, and has {capacity:.1f}. "
            message += ways_to_save_memory(self.config)
            certain = self.memory["total"] > capacity * _MEMORY_MARGIN and not self.plan.ignore_memory
            (self.problems if certain else self.warnings).append(message + " --ignore-memory tries anyway." * certain)

    def _with_components(self, footprint: Footprint) -> Footprint:
        for choice in self.draft.backends.values():
            if choice.record.memory:
                footprint = checked(choice.record.memory(self.machine, self.config, footprint), choice.record.name)
        return footprint

    def _new_draft(self) -> Draft:
        return build_draft(self.plan, self.machine, self.platform, download=self.download, rehearsal=self.rehearsal)

    def _redraft(self) -> Draft:
        draft = self._new_draft()
        if draft.epochs:
            draft.config.train.train_iters = self.config.train.train_iters
        draft.config.checkpoint.pretrained_checkpoint = self.config.checkpoint.pretrained_checkpoint
        return draft

    def _count_steps(self, draft: Draft) -> bool:
        """Turn epochs into steps, dropping a last partial batch. False if there is no data to count."""
        if draft.epochs is None:
            return True
        train = draft.config.train
        train.train_iters = _ANY_LENGTH
        if draft.lacks_data or "dataset" in draft.misconfigured or (train.global_batch_size or 0) < 1:
            return False
        with Problems().collect():  # `check_data` reports what is wrong with the files
            samples = draft.epochs * draft.config.dataset.epoch_size(draft.config)
            train.train_iters = max(1, int(samples // train.global_batch_size))
            return True
        return False

    def _forget_steps(self) -> None:
        config = self.config
        config.train.train_iters, config.train.num_epochs = None, self.draft.epochs
        for name in ("lr_decay_iters", "lr_decay_steps", "wd_incr_steps"):
            if (getattr(config.scheduler, name, None) or 0) >= _ANY_LENGTH:
                setattr(config.scheduler, name, None)

    def _check_weights(self) -> None:
        checkpoint = self.config.checkpoint
        if self.config.peft is not None and checkpoint.pretrained_checkpoint is None:
            message = "LoRA needs weights to adapt. Set hf_model=FOLDER_OR_NAME or checkpoint.pretrained_checkpoint."
            (self.warnings if self.described else self.problems).append(message)
            checkpoint.pretrained_checkpoint = "WEIGHTS" if self.described else None  # Bridge insists on a name
        elif not self.described:
            self.check_checkpoints()

    def check_checkpoints(self) -> None:
        on_the_hub = not self.download and self.plan.selected("hf_model")
        if self.config.checkpoint.pretrained_checkpoint != "WEIGHTS":
            self.problems += checkpoint_problems(self.config.checkpoint, pretrained=not on_the_hub, out=self.plan.out)
