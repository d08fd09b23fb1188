"""Make each step's rows from the current weights.

hand over the weights -> generate -> reward -> score with a second model -> gather -> pack
"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np

from core_hooks import Callback, Config, Engine, MegaplugError, Run, RunParts, Workload
from megaplug_rl.prompts import EncodedPrompt, require_positions
from megaplug_rl.rewards.grader import Grader
from megaplug_rl.rollouts import Group, Sampler, answer_metrics, logged_metrics, reward_metrics
from megaplug_rl.training import starting_weights
from megaplug_rl.training.data import model_folder, open_data
from megaplug_rl.training.on_policy import OnPolicyObjective, TokenColumns
from megaplug_rl.training.packing import Sample
from megaplug_rl.training.ranks import on_all_ranks, start_engine
from megaplug_rl.training.settings import ANSWER_SETTING, settings_of
from megaplug_rl.training.source import validation_row_count
from megaplug_rl.training.teacher_weights import sampled_checksum

_EXAMPLES_PER_STEP = 2

type _Rollout = tuple[Group, Sequence[TokenColumns]]
"""A prompt's answers, each with its columns from the second model."""


class RolloutCallback(Callback):
    """A step's prompts and seeds follow from the step's number, so they need no state."""

    _parts: RunParts
    _objective: OnPolicyObjective

    def __init__(self) -> None:
        self._engines: list[Engine] = []
        """The first generates. A second one, if there is one, holds the reference or the teacher."""

        self._step_metrics: dict[str, float] = {}
        self._generation_seconds = 0.0
        self._has_had_signal = False
        """Whether any step has had something to learn from."""

        self._began_from_other_weights = False
        """Whether the run began from other weights than its Hugging Face folder has."""

        self._teachers: dict[str, str] = {}
        """This maps the name of each teacher that the run has had to a checksum of its weights."""

    def state_dict(self) -> dict[str, Any]:
        return {
            "has_had_signal": self._has_had_signal,
            "began_from_other_weights": self._began_from_other_weights,
            "teachers": self._teachers,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._has_had_signal = state["has_had_signal"]
        self._began_from_other_weights = state["began_from_other_weights"]
        self._teachers = dict(state.get("teachers", {}))

    def on_plan(self, parts: RunParts) -> None:
        if not isinstance(parts.objective, OnPolicyObjective):
            raise MegaplugError("dataset=prompts has no answers to learn. Add objective=grpo or objective=distill.")
        self._parts = parts
        self._objective = parts.objective

    def check_data(self, config: Config) -> None:
        self._checked_grader(config)

    def _checked_grader(self, config: Config) -> Grader:
        grader = Grader(self._parts.rewards, settings_of(config).reward_timeout)
        grader.check_records(open_data(config).records)
        return grader

    def metric_names(self) -> list[str]:
        rewards = [f"reward_{reward.name}" for reward in self._parts.rewards]
        return ["answer_tokens", "cut_off", *rewards, *(["reward"] if rewards else [])]

    def on_start(self, run: Run) -> None:
        dataset = settings_of(run.config)
        data = open_data(run.config)
        second_model = self._objective.second_model(run.config)
        if second_model:
            tokens = dataset.max_answer_tokens
            require_positions(second_model, [data.longest], tokens, setting=ANSWER_SETTING, who=second_model)
            if teacher := getattr(self._objective, "teacher", None):
                self._require_same_teacher(teacher, second_model)
        self._prepare_reference(run)
        step = Workload(
            prompts=dataset.prompts_per_step,
            answers_per_prompt=dataset.answers_per_prompt,
            prompt_tokens=len(data.longest.ids),
            answer_tokens=dataset.max_answer_tokens,
        )
        self._engines = [start_engine(self._parts, run, model_folder(run.config), step)]
        if second_model:
            # This engine only scores, which needs the cache for a few samples at a time.
            self._engines.append(start_engine(self._parts, run, second_model, replace(step, prompts=1)))
        self._sampler = Sampler(
            engine=self._engines[0],
            codec=data.codec,
            grader=self._checked_grader(run.config),
            max_tokens=dataset.max_answer_tokens,
            temperature=self._objective.temperature,
        )

    def _require_same_teacher(self, name: str, folder: str) -> None:
        """The teacher's name is a setting, so the host refuses another name."""
        (checksum,) = on_all_ranks(1, lambda own: [sampled_checksum(folder) for _ in own])
        if self._teachers.setdefault(name, checksum) != checksum:
            raise MegaplugError(
                f"The teacher in {folder} has other weights than this run has learned from. Restore them, or choose "
                "another --out. To go on with the new ones, name a copy or a link as the teacher, with --allow-changes."
            )

    @property
    def _has_stored_reference(self) -> bool:
        return self._began_from_other_weights and self._objective.has_reference

    def _prepare_reference(self, run: Run) -> None:
        if run.step == 0:
            self._began_from_other_weights = starting_weights.differ_from_folder(run.config)
            if self._has_stored_reference:
                starting_weights.store(run)
        elif self._has_stored_reference:
            starting_weights.require(run)

    def on_step_start(self, run: Run) -> None:
        dataset = settings_of(run.config)
        data = open_data(run.config)
        positions = range(run.step * dataset.prompts_per_step, (run.step + 1) * dataset.prompts_per_step)
        prompts = [data.at(position) for position in positions]
        keys = [(dataset.seed, position) for position in positions]

        start_time = time.perf_counter()
        self._engines[0].load_weights(run.hf_weights())
        handed_over = time.perf_counter()
        rollouts = self._roll_out(run, prompts, keys, dataset.answers_per_prompt)
        samples = self._samples(rollouts, run.config, is_validation=False)
        dataset.training_rows = dataset.pack(samples, run.config.train.global_batch_size, run.config.data_parallel_size)

        groups = [group for group, _ in rollouts]
        self._has_had_signal = self._has_had_signal or self._objective.has_signal(groups, run)
        self._step_metrics = _metrics(groups)
        if self._parts.rewards and dataset.answers_per_prompt > 1:
            self._step_metrics["tied_groups"] = fmean(len(set(group.grades.totals)) == 1 for group in groups)
        self._step_metrics["handover_seconds"] = handed_over - start_time
        self._step_metrics["generation_seconds"] = self._generation_seconds
        self._step_metrics["rollout_seconds"] = time.perf_counter() - handed_over
        self._prompt_rewards = [fmean(group.grades.totals) for group in groups if group.grades.totals]
        self._examples = [group.example() for group in groups[:_EXAMPLES_PER_STEP]]

    def on_step(self, run: Run) -> None:
        gap = run.metrics["sampler_gap"]
        limit = self._objective.gap_limit(run.config)
        if gap > limit:
            raise MegaplugError(
                f"At step {run.step}, the generator's log-probabilities differ from the trainer's by {gap:.3g} a "
                f"token, over the limit of {limit:g} for rounding. So it sampled from stale or other weights, and the "
                "step is not saved. Try another generator, drop any model.* override that changes the architecture, "
                "or raise objective.max_gap."
            )
        run.log(**self._step_metrics)
        if self._prompt_rewards:
            # With these, export can tell a collapse of the reward from chance.
            run.metrics["prompt_rewards"] = self._prompt_rewards
        run.examples += self._examples

    def on_validation_start(self, run: Run) -> dict[str, float]:
        dataset = settings_of(run.config)
        prompts = open_data(run.config).validation
        self._engines[0].load_weights(run.hf_weights())
        # Every validation has the same seeds, so that two differ only through the weights.
        keys = [(dataset.seed, "validation", index) for index in range(len(prompts))]
        rollouts = self._roll_out(run, prompts, keys, 1)
        samples = self._samples(rollouts, run.config, is_validation=True)
        dataset.validation_rows = dataset.pack(samples, validation_row_count(run.config), run.config.data_parallel_size)
        groups = [group for group, _ in rollouts]
        return _metrics(groups) | self._objective.validation_metrics(groups)

    def on_end(self, run: Run) -> None:
        for engine in self._engines:
            engine.close()

    def _roll_out(
        self, run: Run, prompts: Sequence[EncodedPrompt], keys: Sequence[object], count: int
    ) -> list[_Rollout]:
        def work(own: range) -> list[_Rollout]:
            steps = (run.step, run.config.train.train_iters)
            start_time = time.perf_counter()
            answered = self._sampler.answer([prompts[i] for i in own], [keys[i] for i in own], count)
            self._generation_seconds = time.perf_counter() - start_time
            # The engine sleeps first, so that the run has the memory to save if a reward fails.
            self._engines[0].sleep()
            groups = [self._sampler.grade(group, steps) for group in answered]
            columns = self._score(groups, run) or [{}] * (len(groups) * count)
            return [(group, columns[index * count : (index + 1) * count]) for index, group in enumerate(groups)]

        return on_all_ranks(len(prompts), work)

    def _score(self, groups: Sequence[Group], run: Run) -> list[TokenColumns]:
        if len(self._engines) < 2 or not groups:
            return []
        prompts = [group.prompt.ids for group in groups for _ in group.answers]
        answers = [answer.tokens for group in groups for answer in group.answers]
        if self._has_stored_reference:
            self._engines[1].load_weights(starting_weights.read(run))
        columns = self._objective.token_columns(self._engines[1], run.config, prompts, answers)
        self._engines[1].sleep()
        return columns

    def _samples(self, rollouts: Sequence[_Rollout], config: Config, *, is_validation: bool) -> list[Sample]:
        columns = self._objective.sample_columns([group for group, _ in rollouts], config, is_validation=is_validation)
        samples: list[Sample] = []
        for group, scored in rollouts:
            for answer, per_token in zip(group.answers, scored, strict=True):
                per_token = per_token | {"sampler_log_probs": np.array(answer.log_probs, np.float32)}
                per_sample = {name: values[len(samples)] for name, values in columns.items()}
                samples.append(Sample(group.prompt.ids, answer.tokens, per_token, per_sample))
        return samples


def _metrics(groups: Sequence[Group]) -> dict[str, float]:
    return logged_metrics(groups) | reward_metrics(groups) | answer_metrics(groups)
