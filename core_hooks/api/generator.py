"""The record of a generator, and the interface of the inference engine that it builds. Nothing here imports torch."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from core_hooks.api.environment import Environment
from core_hooks.api.machine import Hardware, Machine
from core_hooks.api.records import Record, _nothing
from core_hooks.api.types import Config

if TYPE_CHECKING:
    from numpy import ndarray
    from torch import Tensor

type TokenIds = Sequence[int]


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How to sample. An engine applies nothing else, such as a model's own top-k or repetition penalty."""

    max_tokens: int
    temperature: float
    """At 0, decoding is greedy."""

    end_token_ids: Sequence[int]


@dataclass(frozen=True, kw_only=True)
class Answer:
    tokens: Sequence[int]
    """They include the end token, if there is one."""

    log_probs: Sequence[float]
    """Each token has this log-probability at the sampling temperature. Greedy decoding reports those at 1."""

    stopped: bool
    """It is False if the answer was cut off at `max_tokens`."""


@dataclass(frozen=True, kw_only=True)
class AnswerScores:
    """A model's log-probabilities at each position of an answer that it was given."""

    log_probs: "ndarray"
    """They belong to the answer's own tokens. The shape is [tokens]."""

    top_ids: "ndarray"
    """These are the most likely tokens, as [tokens, top_k]."""

    top_log_probs: "ndarray"


class Engine(Protocol):
    """An inference engine for one model. It uses its folder's weights, unless `load_weights` gives it others."""

    def generate(self, prompts: Sequence[TokenIds], seeds: Sequence[int], sampling: Sampling) -> Sequence[Answer]:
        """Return one answer for each prompt. Its randomness comes from that prompt's seed alone."""

    def score(
        self, prompts: Sequence[TokenIds], answers: Sequence[TokenIds], temperature: float, top_k: int
    ) -> Sequence[AnswerScores]:
        """Return the log-probabilities along each answer. `top_k` may be 0."""

    def load_weights(self, weights: "Iterable[tuple[str, Tensor]]") -> None:
        """Take all the weights, under their names in a Hugging Face folder. They need only last until `sleep`."""

    def sleep(self) -> None:
        """Free the device's memory. Any other call wakes the engine."""

    def close(self) -> None:
        """Release everything, and end any process that the engine has started."""


@dataclass(frozen=True, kw_only=True)
class Workload:
    """The size of a usual call of `generate`. An engine may size its cache by this, but must serve larger calls too."""

    prompts: int = 1
    answers_per_prompt: int = 1
    prompt_tokens: int = 0
    """This is the length of the longest prompt."""

    answer_tokens: int = 0
    room_gib: float = 0.0
    """While it is awake, the engine may hold this much more GPU memory than while it sleeps."""


@dataclass(frozen=True, kw_only=True)
class EngineMemory:
    """An engine holds this many GiB of its GPU while it generates, and while it sleeps."""

    awake: float = 0.0
    asleep: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Generator(Record):
    """A kind of inference engine, chosen with `generator=NAME` or `--generator NAME`."""

    build: Callable[[str, str, Workload], Engine]
    """Given a Hugging Face folder, a device such as "cpu" or "cuda:0", and its workload, return the engine."""

    unavailable: Callable[[Machine], str | None] = _nothing
    """Return why it cannot run on this machine, as "cause; remedy", or None if it can."""

    memory: Callable[[Config, int, Hardware], EngineMemory] | None = None
    """Given the model's number of parameters and a GPU, estimate an engine's memory."""

    environment: Environment | None = None
    """The engine runs in processes of this environment."""
