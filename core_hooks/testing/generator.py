"""Find what is wrong with a generator, by comparing it with transformers on a toy. This runs in the kit's server."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from core_hooks.api.generator import Answer, Engine, Generator, Sampling, Workload
from core_hooks.request.request import Request
from core_hooks.testing.compare import LOSS_ATOL

_PROMPTS = [[5, 9, 2, 7, 11, 3], [8], [4, 4, 6]]
_SEEDS = [1, 2, 3]
_SAMPLING = Sampling(max_tokens=8, temperature=0.7, end_token_ids=[])
_TOP_K = 3


def generator(request: Request, folder: Path, name: str) -> list[str]:
    """Return the first problem, since the later checks build on the earlier ones."""
    stored = _toy(seed=0)
    # A trainer computes plain probabilities, so an engine must ignore these settings of the folder.
    stored.generation_config.update(do_sample=True, top_k=2, repetition_penalty=1.5)
    stored.save_pretrained(folder / "toy")
    # Every call below is larger than this workload, which an engine must not take for a limit.
    workload = Workload(prompt_tokens=1, answer_tokens=1)
    engine = request.catalog.find(Generator, name, "generator").record.build(str(folder / "toy"), "cpu", workload)
    try:
        problem = next(_problems(engine, stored), None)
    finally:
        engine.close()
    return [problem] if problem else []


def _problems(engine: Engine, stored: Any) -> Iterator[str]:
    answers = engine.generate(_PROMPTS, _SEEDS, _SAMPLING)
    if [len(answer.tokens) for answer in answers] != [_SAMPLING.max_tokens] * len(_PROMPTS):
        yield "without an end token, it must give each prompt an answer of max_tokens tokens"
    if not _has_log_probs_of(stored, answers):
        yield "its log-probabilities are not the model's at the sampling temperature"

    alone = engine.generate(_PROMPTS[-1:], _SEEDS[-1:], _SAMPLING)
    if _tokens(alone) != _tokens(answers[-1:]):
        yield "an answer depends on more than its prompt and its seed"
    if _tokens(engine.generate(_PROMPTS, [seed + 10 for seed in _SEEDS], _SAMPLING)) == _tokens(answers):
        yield "other seeds give the same answers"

    greedy = engine.generate(_PROMPTS, _SEEDS, replace(_SAMPLING, temperature=0))
    for prompt, tokens in zip(_PROMPTS, _tokens(greedy), strict=True):
        if _distributions(stored, prompt, tokens).argmax(-1).tolist() != tokens:
            yield "at a temperature of 0, it does not take the most likely token"

    yield from _stopping_problems(engine, answers)
    yield from _scoring_problems(engine, stored, answers)
    for seed in (1, 2):
        trained = _toy(seed)
        engine.sleep()
        engine.load_weights(iter(trained.state_dict().items()))
        if not _has_log_probs_of(trained, engine.generate(_PROMPTS, _SEEDS, _SAMPLING)):
            yield "it does not generate with the weights that load_weights gave it"


def _stopping_problems(engine: Engine, unstopped: Sequence[Answer]) -> Iterator[str]:
    end_token = unstopped[0].tokens[3]
    answers = engine.generate(_PROMPTS, _SEEDS, replace(_SAMPLING, end_token_ids=[end_token]))
    for answer, tokens in zip(answers, _tokens(unstopped), strict=True):
        stops = end_token in tokens
        expected = tokens[: tokens.index(end_token) + 1] if stops else tokens
        if (list(answer.tokens), len(answer.log_probs), answer.stopped) != (expected, len(expected), stops):
            yield "an answer must end with its first end token, and only such an answer has stopped"


def _scoring_problems(engine: Engine, model: Any, answers: Sequence[Answer]) -> Iterator[str]:
    all_scores = engine.score(_PROMPTS, _tokens(answers), _SAMPLING.temperature, _TOP_K)
    for prompt, answer, scores in zip(_PROMPTS, answers, all_scores, strict=True):
        top = _distributions(model, prompt, answer.tokens).topk(_TOP_K)
        has_top = np.array_equal(scores.top_ids, top.indices) and _is_close(scores.top_log_probs, top.values)
        if not (has_top and _is_close(scores.log_probs, answer.log_probs)):
            yield "score does not give the model's log-probabilities and its most likely tokens"


def _has_log_probs_of(model: Any, answers: Sequence[Answer]) -> bool:
    for prompt, answer in zip(_PROMPTS, answers, strict=True):
        expected = _distributions(model, prompt, answer.tokens)[range(len(answer.tokens)), list(answer.tokens)]
        if not _is_close(answer.log_probs, expected):
            return False
    return True


@torch.no_grad()
def _distributions(model: Any, prompt: Sequence[int], tokens: Sequence[int]) -> torch.Tensor:
    """Return the log-probabilities at each position of the answer, as [tokens, vocabulary]."""
    logits = model(torch.tensor([[*prompt, *tokens]])).logits[0, len(prompt) - 1 : -1]
    return (logits / _SAMPLING.temperature).log_softmax(-1)


def _is_close(actual: Any, expected: Any) -> bool:
    return np.shape(actual) == np.shape(expected) and np.allclose(actual, expected, rtol=0, atol=LOSS_ATOL)


def _tokens(answers: Sequence[Answer]) -> list[list[int]]:
    return [list(answer.tokens) for answer in answers]


def _toy(seed: int) -> Any:
    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=64, initializer_range=0.2, **sizes)).eval()
