"""The callback `eval`, which adds rewards to the validation of any run."""

import math
from dataclasses import dataclass, field
from typing import Any

from core_hooks import Callback, Config, MegaplugError, Run, RunParts, Workload
from megaplug_parquet_blend import read_prompts
from megaplug_rl.prompts import Codec, EncodedPrompt, require_positions
from megaplug_rl.rewards.grader import DEFAULT_TIMEOUT, Grader
from megaplug_rl.rollouts import Group, Sampler, answer_metrics, logged_metrics, reward_metrics
from megaplug_rl.training.data import model_folder, run_codec
from megaplug_rl.training.ranks import on_all_ranks, start_engine
from megaplug_rl.training.settings import setting_hints

_EXAMPLES_PER_VALIDATION = 4


@dataclass
class EvalCallback(Callback):
    """The user sets these fields as `callbacks.eval.NAME`."""

    data: str | None = None
    limit: int | None = None
    max_tokens: int = 512
    temperature: float = 0.0
    reward_timeout: float = DEFAULT_TIMEOUT
    columns: dict[str, str] | None = None
    ignore_fields: list[str] | None = None
    encoding: str | None = None

    _parts: Any = None
    _sampler: Any = None
    _prompts: list[EncodedPrompt] = field(default_factory=list)

    def on_plan(self, parts: RunParts) -> None:
        if not (self.data and parts.rewards):
            raise MegaplugError("The callback eval needs callbacks.eval.data=FILE, and rewards as in 'rewards=[math]'.")
        self._parts = parts

    def check(self, config: Config) -> None:
        if self.max_tokens < 1 or (self.limit is not None and self.limit < 1) or not 0 <= self.temperature < math.inf:
            raise MegaplugError("callbacks.eval.max_tokens and limit must be 1 or more, and temperature 0 or more.")
        if config.validation.eval_iters == 0 or not config.validation.eval_interval:
            raise MegaplugError(
                "The callback eval runs with each validation, and this run has none. Name validation data, and set "
                "validation.eval_iters and validation.eval_interval."
            )
        model_folder(config)

    def check_data(self, config: Config) -> None:
        self._read(config, run_codec(config))

    def _read(self, config: Config, codec: Codec) -> tuple[list[EncodedPrompt], Grader, list[str]]:
        """Return the prompts, a grader that has accepted their records, and the reader's notes."""
        with setting_hints("callbacks.eval"):
            records, notes = read_prompts(
                [str(self.data)],
                columns=self.columns,
                ignore_fields=self.ignore_fields or (),
                encoding=self.encoding,
                limit=self.limit,
            )
        grader = Grader(self._parts.rewards, self.reward_timeout)
        grader.check_records(records)
        prompts = codec.encode(records)
        require_positions(model_folder(config), prompts, self.max_tokens, setting="callbacks.eval.max_tokens")
        return prompts, grader, notes

    def metric_names(self) -> list[str]:
        names = ["reward", *(f"reward_{reward.name}" for reward in self._parts.rewards), "answer_tokens", "cut_off"]
        return [f"eval_{name}" for name in names]

    def on_start(self, run: Run) -> None:
        codec = run_codec(run.config)
        self._prompts, grader, notes = self._read(run.config, codec)
        if notes and run.rank == 0:
            print(*notes, sep="\n")
        longest = max(len(prompt.ids) for prompt in self._prompts)
        workload = Workload(prompts=len(self._prompts), prompt_tokens=longest, answer_tokens=self.max_tokens)
        self._sampler = Sampler(
            engine=start_engine(self._parts, run, model_folder(run.config), workload),
            codec=codec,
            grader=grader,
            max_tokens=self.max_tokens,
            temperature=self.temperature,
        )

    def on_validation_start(self, run: Run) -> dict[str, float]:
        def work(own: range) -> list[Group]:
            # These are the seeds of `megaplug eval`, so the two agree on the same weights.
            keys = [(0, index) for index in own]
            steps = (run.step, run.config.train.train_iters)
            answered = self._sampler.answer([self._prompts[index] for index in own], keys, 1)
            # The engine sleeps first, so that the run has the memory to save if a reward fails.
            self._sampler.engine.sleep()
            return [self._sampler.grade(group, steps) for group in answered]

        self._sampler.engine.load_weights(run.hf_weights())
        groups = on_all_ranks(len(self._prompts), work)
        run.examples += [group.example() for group in groups[:_EXAMPLES_PER_VALIDATION]]
        metrics = logged_metrics(groups) | reward_metrics(groups) | answer_metrics(groups)
        return {f"eval_{name}": value for name, value in metrics.items()}

    def on_end(self, run: Run) -> None:
        self._sampler.engine.close()
