"""Have an engine answer some prompts, and score the answers. `eval`, validation and training all do this."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import batched
from statistics import fmean
from typing import Any

from core_hooks import Answer, Engine, Sampling
from megaplug_rl.prompts import Codec, EncodedPrompt
from megaplug_rl.rewards.grader import Grader, Grades


@dataclass(frozen=True)
class Group:
    """One prompt with its answers."""

    prompt: EncodedPrompt
    answers: Sequence[Answer]
    texts: Sequence[str]
    grades: Grades

    def describe(self, index: int) -> dict[str, Any]:
        """Return what a user is shown of one answer."""
        grades = self.grades
        description = {
            "record": self.prompt.record.where,
            "prompt": self.prompt.record.messages[-1]["content"],
            "answer": self.texts[index],
            "tokens": len(self.answers[index].tokens),
            "stopped": self.answers[index].stopped,
        }
        if grades.totals:
            description["reward"] = grades.totals[index]
            description["rewards"] = {name: scores[index] for name, scores in grades.by_reward.items()}
        if extras := {name: values[index] for name, values in grades.extras.items() if index < len(values)}:
            description["extra"] = extras
        return description

    def example(self) -> dict[str, Any]:
        """Return the first answer, for the report."""
        description = self.describe(0)
        return {name: description[name] for name in ("prompt", "answer", "reward", "extra") if name in description}


@dataclass(frozen=True, kw_only=True)
class Sampler:
    engine: Engine
    codec: Codec
    grader: Grader
    max_tokens: int
    temperature: float

    def answer(self, prompts: Sequence[EncodedPrompt], keys: Sequence[object], count: int) -> list[Group]:
        """An answer's seed comes from its prompt's key, so it is the same whichever rank or batch generates it."""
        if not prompts:
            return []
        end_tokens = self.codec.end_token_ids
        sampling = Sampling(max_tokens=self.max_tokens, temperature=self.temperature, end_token_ids=end_tokens)
        repeated = [prompt.ids for prompt in prompts for _ in range(count)]
        seeds = [_seed(key, number) for key in keys for number in range(count)]
        by_prompt = batched(self.engine.generate(repeated, seeds, sampling), count)
        return [
            Group(prompt, answers, [self.codec.decode(answer) for answer in answers], Grades())
            for prompt, answers in zip(prompts, by_prompt, strict=True)
        ]

    def grade(self, group: Group, steps: tuple[int, int] = (0, 0)) -> Group:
        """`steps` are the run's completed and planned steps."""
        tokens = [answer.tokens for answer in group.answers]
        cut_thoughts = {
            index for index, answer in enumerate(group.answers) if group.prompt.opens_thought and not answer.stopped
        }
        return replace(group, grades=self.grader.grade(group.prompt.record, group.texts, tokens, steps, cut_thoughts))


def answer_metrics(groups: Sequence[Group]) -> dict[str, float]:
    answers = [answer for group in groups for answer in group.answers]
    return {
        "answer_tokens": fmean(len(answer.tokens) for answer in answers),
        "cut_off": fmean(not answer.stopped for answer in answers),
    }


def reward_metrics(groups: Sequence[Group]) -> dict[str, float]:
    """Return the mean of the weighted sum, and of each reward over the answers that it applies to."""
    scores: dict[str, list[float]] = defaultdict(list)
    for group in groups:
        scores["reward"] += group.grades.totals
        for name, values in group.grades.by_reward.items():
            scores[f"reward_{name}"] += [value for value in values if value is not None]
    return {name: fmean(values) for name, values in scores.items() if values}


def logged_metrics(groups: Iterable[Group]) -> dict[str, float]:
    """Return the mean of each number that a reward reported through `log_metric`."""
    logged: dict[str, list[float]] = defaultdict(list)
    for group in groups:
        for name, values in group.grades.metrics.items():
            logged[name] += values
    return {name: fmean(values) for name, values in logged.items()}


def _seed(key: object, number: int) -> int:
    digest = hashlib.blake2b(repr((key, number)).encode(), digest_size=7).digest()
    return int.from_bytes(digest)
