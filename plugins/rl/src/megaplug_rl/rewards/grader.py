"""Score one prompt's answers with every reward. A reward that fails names its record, and never counts as zero."""

import asyncio
import copy
import inspect
import math
import traceback
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from core_hooks import ChosenReward, MegaplugError
from megaplug_rl.rewards.bundled import ComparingReward
from megaplug_rl.rewards.deadline import DeadlineError, deadline
from megaplug_rl.rewards.metrics import log_metric
from megaplug_rl.rewards.signature import OWN_ARGUMENTS, signature_advice
from megaplug_rl.wording import counted

if TYPE_CHECKING:
    from megaplug_parquet_blend import Prompt

DEFAULT_TIMEOUT = 300.0
"""One reward may take this many seconds for one prompt's answers."""


@dataclass(frozen=True)
class Grades:
    """The scores of one prompt's answers. Each list has an entry for each answer."""

    totals: list[float] = field(default_factory=list)
    """These are the weighted sums of the rewards."""

    by_reward: dict[str, list[float | None]] = field(default_factory=dict)
    """A reward gives None where it does not apply."""

    metrics: dict[str, list[float]] = field(default_factory=dict)
    """The rewards reported these numbers through `log_metric`."""

    extras: dict[str, list[Any]] = field(default_factory=dict)
    """The rewards reported these columns through `log_extra`."""


class Grader:
    def __init__(self, rewards: Sequence[ChosenReward], timeout: float = DEFAULT_TIMEOUT) -> None:
        if not 0 < timeout < math.inf:
            raise MegaplugError(f"A reward's timeout must be a positive number of seconds, not {timeout}.")
        self._rewards = rewards
        self._functions = {reward.name: reward.build() for reward in rewards}
        self._timeout = timeout
        self._columns: dict[str, None] = {}

    def check_records(self, prompts: Iterable["Prompt"]) -> None:
        """Note the records' fields, and refuse a reward that cannot take them or that refuses a record."""
        for prompt in prompts:
            self._columns |= dict.fromkeys(prompt.fields)
            for name, function in self._functions.items():
                try:
                    if hasattr(function, "check_record"):
                        function.check_record(prompt.fields)
                except MegaplugError as error:
                    raise MegaplugError(f"{prompt.where}: the reward {name} cannot score it. {error}") from None
        arguments = [*OWN_ARGUMENTS, *(name for name in self._columns if name != "prompt")]
        for name, function in self._functions.items():
            if advice := signature_advice(function, arguments):
                raise MegaplugError(f"The reward {name} cannot be called. {advice}")

    def grade(
        self,
        prompt: "Prompt",
        texts: Sequence[str],
        token_ids: Sequence[Sequence[int]],
        steps: tuple[int, int] = (0, 0),
        cut_thoughts: Collection[int] = (),
    ) -> Grades:
        """`steps` are the run's completed and planned steps. Outside a run, a reward is at step 0 of 1.

        The answers in `cut_thoughts` were cut off, and began inside a <think> that the prompt had opened.
        """
        if not self._rewards:
            return Grades()
        metrics: dict[str, list[float]] = {}
        extras: dict[str, list[Any]] = {}
        helpers = {
            "trainer_state": SimpleNamespace(global_step=steps[0], max_steps=max(steps[1], 1)),
            "log_metric": partial(log_metric, metrics, self._functions),
            "log_extra": lambda name, values: extras.update({name: list(values)}),
        }
        by_reward = {}
        opened = [f"<think>{text}" if index in cut_thoughts else text for index, text in enumerate(texts)]
        for name, function in self._functions.items():
            # A user's reward gets only what the model wrote, as in trl.
            shown = opened if isinstance(function, ComparingReward) else texts
            arguments = self._arguments(prompt, shown, token_ids) | helpers
            by_reward[name] = self._call(name, prompt, len(texts), arguments)

        totals = []
        for scores in zip(*by_reward.values(), strict=True):
            terms = [
                each.weight * score for each, score in zip(self._rewards, scores, strict=True) if score is not None
            ]
            if not terms:
                raise MegaplugError(
                    f"{prompt.where}: every reward returned None, so an answer has no score. "
                    "Remove the record, or add a reward that applies to it."
                )
            totals.append(sum(terms))
        return Grades(totals, by_reward, metrics, extras)

    def _arguments(self, prompt: "Prompt", texts: Sequence[str], token_ids: Sequence[Sequence[int]]) -> dict[str, Any]:
        """As in a table, a field that only other records have is None. They are copies, which a reward may change."""
        fields = self._columns | prompt.fields
        fields["prompts"] = prompt.messages[-1]["content"] if prompt.is_plain_text else prompt.messages
        arguments = {name: [value] * len(texts) for name, value in copy.deepcopy(fields).items() if name != "prompt"}
        completions = [text if prompt.is_plain_text else [{"role": "assistant", "content": text}] for text in texts]
        return arguments | {"completions": completions, "completion_ids": [list(ids) for ids in token_ids]}

    def _call(self, name: str, prompt: "Prompt", count: int, arguments: dict[str, Any]) -> list[float | None]:
        heading = f"{prompt.where}: the reward {name}"
        try:
            with deadline(self._timeout):
                result = self._functions[name](**arguments)
                if inspect.isawaitable(result):
                    result = self._event_loop.run_until_complete(result)
        except DeadlineError:
            raise MegaplugError(
                f"{heading} gave no score within {self._timeout:g} s. Mend it, or raise the reward's timeout, "
                "which is --reward-timeout in `eval` and the setting reward_timeout in a run."
            ) from None
        except MegaplugError as error:
            raise MegaplugError(f"{heading} cannot score it. {error}") from error
        except (Exception, SystemExit) as error:  # The user's code can raise anything.
            cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
            # The first frame that is neither this one nor asyncio's is the reward's own.
            frames = traceback.extract_tb(error.__traceback__)[1:]
            frames = [frame for frame in frames if Path(frame.filename).parent.name != "asyncio"]
            place = f" at {frames[0].filename}, line {frames[0].lineno}" if frames else ""
            raise MegaplugError(f"{heading} failed ({cause}){place}. Mend that cause.") from error

        scores = _as_scores(result)
        if scores is None or len(scores) != count:
            raise MegaplugError(
                f"{heading} returned {repr(result)[:80]} for {counted(count, 'answer')}. "
                "It must return a list with a finite number, or None, for each."
            )
        return scores

    @cached_property
    def _event_loop(self) -> asyncio.AbstractEventLoop:
        """All calls share one loop, since an asynchronous client belongs to the loop in which it was first used."""
        return asyncio.new_event_loop()


def _as_scores(result: Any) -> list[float | None] | None:
    """Return None unless each entry is None or a finite number."""
    try:
        entries = list(result)
        scores = [None if entry is None else float(entry) for entry in entries]
    except (TypeError, ValueError, OverflowError):
        return None
    is_valid = not any(isinstance(entry, str) for entry in entries) and all(math.isfinite(each or 0) for each in scores)
    return scores if is_valid else None
