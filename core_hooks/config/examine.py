"""Take a plan to a resolved config, gathering every problem on the way. `show`, `check` and `run` share this."""

import contextlib
from dataclasses import dataclass, field
from typing import Any

from core_hooks import upstream
from core_hooks.api.errors import MegaplugError
from core_hooks.api.footprint import Footprint, checked
from core_hooks.api.machine import Hardware, Machine
from core_hooks.api.records import Platform, PreparedData
from core_hooks.builtin.datasets import prepare_unmanaged
from core_hooks.check.layout import layout_problems
from core_hooks.check.memory import estimate_memory, ways_to_save_memory
from core_hooks.check.ranges import has_sound_counts, range_problems
from core_hooks.check.schedule import epoch_warnings, schedule_problems, too_few_samples, warmup_warnings
from core_hooks.config import hub
from core_hooks.config.components import Choice
from core_hooks.config.draft import Draft, Rehearsal, build_draft
from core_hooks.config.problems import Problems
from core_hooks.config.ranks import world_size
from core_hooks.config.resolve import resolve
from core_hooks.plan import Plan
from core_hooks.runs.checkpoints import saved_step
from core_hooks.runs.resume import checkpoint_problems

_TIGHT_FIT = 0.95
"""Above this share of a GPU, what the estimate leaves out may not fit."""

_RESUME_MARGIN = 1.15
"""A run that has saved a step has fitted once, so its estimate may be this much too high."""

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
    epoch_size: int | None = None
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
            self._check_values()
            self._check_weights()
            if self.problems:
                return  # Bridge would repeat the first of them
            with self.problems.collect():
                resolve(self.draft, self._redraft, self.ranks)
                self.resolved = True
        if not counted:
            self._forget_steps()
        elif self.resolved:
            self.warnings += warmup_warnings(self.config)

    def check_data(self, *, epochs: bool = True) -> None:
        """With `epochs`, also that there is enough of it for `train.num_epochs`."""
        if epochs and self.draft.epochs and self.epoch_size:
            sizes = (self.draft.epochs, self.epoch_size, self.config.train.global_batch_size)
            self.warnings += epoch_warnings(*sizes)
            (self.warnings if self._has_trained else self.problems).extend(filter(None, [too_few_samples(*sizes)]))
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
            return
        if self.memory["vocabulary"] is None:
            self.warnings.append("The vocabulary is unknown, so the memory estimate lacks embeddings and logits.")
        total = self.memory["total"]
        needs = f"Each GPU needs about {total:.1f} GiB, and has {capacity:.1f}."
        remedy = ways_to_save_memory(self.config)
        if total > capacity * (_RESUME_MARGIN if self._has_trained else 1) and not self.plan.ignore_memory:
            self.problems.append(f"{needs} {remedy} --ignore-memory tries anyway.")
        elif total > capacity * _TIGHT_FIT:
            self.warnings.append(f"{needs} With the CUDA context and buffers, it may run out. {remedy}")

    @property
    def _has_trained(self) -> bool:
        return bool(self.plan.out and saved_step(self.config.checkpoint.save))

    def _check_values(self) -> None:
        """Each set of rules computes with values that those before it have passed."""
        outside = range_problems(self.config)
        self.problems += outside.values()
        if has_sound_counts(self.config, outside):
            self.problems += layout_problems(self.config, self.ranks)
        if not any(key.startswith(("optimizer.", "scheduler.", "train.")) for key in outside):
            self.problems += schedule_problems(self.config)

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
            self.epoch_size = size = draft.config.dataset.epoch_size(draft.config)
            train.train_iters = max(1, int(draft.epochs * size // train.global_batch_size))
            return True
        return False

    def _forget_steps(self) -> None:
        config = self.config
        config.train.train_iters, config.train.num_epochs = None, self.draft.epochs
        if config.scheduler.lr_warmup_fraction and (config.scheduler.lr_decay_iters or 0) >= _ANY_LENGTH:
            config.scheduler.lr_warmup_steps = None
        for name in ("lr_decay_iters", "lr_decay_steps", "wd_incr_steps", "lr_wsd_decay_iters", "wsd_decay_steps"):
            if (getattr(config.scheduler, name, None) or 0) >= _ANY_LENGTH:
                setattr(config.scheduler, name, None)

    def _check_weights(self) -> None:
        checkpoint, recipe = self.config.checkpoint, self.plan.recipe.record
        if recipe.task == "peft" and self.config.peft is None:
            self.warnings.append("This is a PEFT recipe, but peft is null, so every weight is trained.")
        if (name := self.plan.selected("hf_model")) and not self.draft.model:
            self.warnings.append(
                f"Recipe {recipe.name} builds its own model, and that is what was checked. hf_model={name} supplies "
                "only the weights and the tokenizer, and must have the same architecture."
            )
        if self.config.peft is not None and checkpoint.pretrained_checkpoint is None:
            message = "LoRA needs weights to adapt. Set hf_model=FOLDER_OR_NAME or checkpoint.pretrained_checkpoint."
            (self.warnings if self.described else self.problems).append(message)
            checkpoint.pretrained_checkpoint = "WEIGHTS" if self.described else None  # Bridge insists on a name
        elif not self.described:
            self.check_checkpoints()

    def check_checkpoints(self) -> None:
        checkpoint = self.config.checkpoint
        unfetched = None if self.download or self.rehearsal else self.plan.selected("hf_model")
        if checkpoint.pretrained_checkpoint != "WEIGHTS":
            self.problems += checkpoint_problems(checkpoint, pretrained=not unfetched, out=self.plan.out)
        try:
            if unfetched and hub.lacks_weights(unfetched, checkpoint.pretrained_checkpoint):
                self.problems.append(hub.no_weights(unfetched))
        except MegaplugError as error:  # the machine that --on describes has a cache and a network of its own
            (self.warnings if self.described else self.problems).append(str(error))
