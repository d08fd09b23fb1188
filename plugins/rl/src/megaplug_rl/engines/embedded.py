"""The generator `transformers`: an engine around transformers' `generate`, in the calling process."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM, GenerationConfig
from transformers.utils.logging import disable_progress_bar

from core_hooks import Answer, AnswerScores, MegaplugError, Sampling, Workload
from core_hooks.inference import is_peft_folder
from megaplug_rl.engines.common import TokenIds, is_embedding, require_finite
from megaplug_rl.engines.memory import BATCH_ROWS, BATCH_TOKENS

_SCORED_TOGETHER = 256
"""The softmax of this many positions is held in FP32 at once."""


class TransformersEngine:
    def __init__(self, folder: str, device: str, workload: Workload) -> None:
        disable_progress_bar()
        self._folder = folder
        self._device = torch.device(device)
        self._model: Any = None
        self._has_own_weights = True

    @torch.no_grad()
    def generate(self, prompts: Sequence[TokenIds], seeds: Sequence[int], sampling: Sampling) -> list[Answer]:
        answers: dict[int, Answer] = {}
        for batch in _batches(prompts, sampling.max_tokens, BATCH_TOKENS[self._device.type]):
            generated = self._generate([prompts[index] for index in batch], [seeds[index] for index in batch], sampling)
            answers.update(zip(batch, generated, strict=True))
        return [answers[index] for index in range(len(prompts))]

    @torch.no_grad()
    def score(
        self, prompts: Sequence[TokenIds], answers: Sequence[TokenIds], temperature: float, top_k: int
    ) -> list[AnswerScores]:
        return [self._score(*sample, temperature, top_k) for sample in zip(prompts, answers, strict=True)]

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Build the model anew, since only `from_pretrained` maps a folder's names and experts to the model's own."""
        self._model = None
        self._has_own_weights = False
        state = dict(weights)
        stored = AutoConfig.from_pretrained(self._folder, trust_remote_code=False)
        config = stored.get_text_config()
        # A multimodal release says at its top whether the head is tied, and its text model's config may disagree.
        config.tie_word_embeddings = getattr(stored, "tie_word_embeddings", False)
        embedding = next(value for name, value in state.items() if is_embedding(name))
        config.vocab_size = len(embedding)
        model, report = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained(
            None,
            config=config,
            state_dict=state,
            dtype=embedding.dtype,
            device_map=self._device_map,
            output_loading_info=True,
        )
        self._adopt(model, report["missing_keys"], "The trainer")

    def sleep(self) -> None:
        if not self._has_own_weights:
            self._model = None
        elif self._model is not None:
            self._model.to("cpu")
        if self._device.type == "cuda":
            torch.cuda.empty_cache()

    def close(self) -> None:
        self._model = None

    @property
    def _device_map(self) -> torch.device | None:
        return self._device if self._device.type == "cuda" else None

    def _wake(self) -> Any:
        if self._model is None:
            assert self._has_own_weights, "The weights of load_weights last only until sleep."
            self._load_folder()
        return self._model.to(self._device)

    def _load_folder(self) -> None:
        dtype = "auto" if self._device.type == "cuda" else torch.float32
        options = {"dtype": dtype, "device_map": self._device_map, "trust_remote_code": False}
        try:
            if is_peft_folder(self._folder):
                from peft import AutoPeftModelForCausalLM

                model = AutoPeftModelForCausalLM.from_pretrained(self._folder, **options).get_base_model()
                missing = set()
            else:
                model, report = AutoModelForCausalLM.from_pretrained(self._folder, output_loading_info=True, **options)
                missing = report["missing_keys"]
        except Exception as error:  # The loaders raise exception classes of their own.
            cause = " ".join(str(error).split())[:300]
            raise MegaplugError(f"transformers cannot load {self._folder} ({cause}). Check its files.") from error
        self._adopt(model, missing, self._folder)

    def _adopt(self, model: Any, missing: set[str], source: str) -> None:
        if missing:
            raise MegaplugError(f"{source} has no {min(missing)}, which transformers would fill with random numbers.")
        # A folder's own settings, such as a repetition penalty, would change the distribution that is sampled.
        model.generation_config = GenerationConfig()
        # transformers' Nemotron-H clamps Mamba's time step at a value that is only meant for initialisation.
        # Megatron and the releases' own code keep to the config's limits.
        limits = getattr(model.config, "time_step_limit", None)
        for module in model.modules():
            if limits and hasattr(module, "time_step_limit"):
                module.time_step_limit = tuple(limits)
        self._model = model.eval()

    def _generate(self, prompts: Sequence[TokenIds], seeds: Sequence[int], sampling: Sampling) -> list[Answer]:
        width = max(map(len, prompts))
        input_ids = [[0] * (width - len(prompt)) + list(prompt) for prompt in prompts]
        attention_mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
        chooser = _TokenChooser(seeds, sampling, self._device)
        output = self._wake().generate(
            input_ids=torch.tensor(input_ids, device=self._device),
            attention_mask=torch.tensor(attention_mask, device=self._device),
            logits_processor=[chooser],
            do_sample=False,
            max_new_tokens=sampling.max_tokens,
            eos_token_id=list(sampling.end_token_ids) or None,
            pad_token_id=0,
        )
        all_log_probs = torch.stack(chooser.log_probs, dim=1).tolist()

        answers = []
        for tokens, log_probs in zip(output[:, width:].tolist(), all_log_probs, strict=True):
            # The length is None, which slices nothing off, if the answer has no end token.
            length = next((number for number, token in enumerate(tokens, 1) if token in sampling.end_token_ids), None)
            require_finite(log_probs[:length])
            answers.append(Answer(tokens=tokens[:length], log_probs=log_probs[:length], stopped=length is not None))
        return answers

    def _score(self, prompt: TokenIds, answer: TokenIds, temperature: float, top_k: int) -> AnswerScores:
        input_ids = torch.tensor([[*prompt, *answer[:-1]]], device=self._device)
        logits = self._wake()(input_ids, logits_to_keep=len(answer), use_cache=False).logits[0, -len(answer) :]
        targets = torch.tensor(answer, device=self._device)[:, None]
        parts = []
        for part, part_targets in zip(logits.split(_SCORED_TOGETHER), targets.split(_SCORED_TOGETHER), strict=True):
            log_probs = (part.float() / temperature).log_softmax(-1)
            parts.append((log_probs.gather(1, part_targets)[:, 0], *log_probs.topk(min(top_k, part.size(1)))))
        own, top_log_probs, top_ids = (torch.cat(column).cpu().numpy() for column in zip(*parts, strict=True))
        return AnswerScores(log_probs=own, top_ids=top_ids, top_log_probs=top_log_probs)


class _TokenChooser:
    """A logits processor that samples each row's next token, and leaves greedy decoding only that one to take.

    transformers' own sampling draws from one generator for the whole batch, so an answer would depend on its
    neighbours. It also reports log-probabilities only by keeping the whole logits of every position.
    """

    def __init__(self, seeds: Sequence[int], sampling: Sampling, device: torch.device) -> None:
        self._temperature = sampling.temperature
        self._randoms = [np.random.default_rng(seed) for seed in seeds]
        self._device = device
        self.log_probs: list[Tensor] = []

    def __call__(self, input_ids: Tensor, logits: Tensor) -> Tensor:
        """`logits` is [rows, vocabulary]. FP64 keeps the rare tokens' share in the cumulative sum."""
        log_probs = (logits.double() / (self._temperature or 1)).log_softmax(-1)
        if self._temperature:
            cumulative = log_probs.exp().cumsum(-1)
            draws = torch.tensor([[random.random()] for random in self._randoms], dtype=torch.float64)
            thresholds = draws.to(self._device) * cumulative[:, -1:]
            tokens = torch.searchsorted(cumulative, thresholds, right=True).clamp(max=logits.size(1) - 1)
        else:
            tokens = log_probs.argmax(-1, keepdim=True)
        self.log_probs.append(log_probs.gather(1, tokens)[:, 0].float())
        return torch.full_like(logits, -math.inf).scatter_(1, tokens, 0)


def _batches(prompts: Sequence[TokenIds], max_tokens: int, budget: int) -> Iterator[list[int]]:
    """Yield the indices of each batch's prompts. They have similar lengths, and the longest come first."""
    waiting = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
    start = 0
    while start < len(waiting):
        rows = min(max(budget // (len(prompts[waiting[start]]) + max_tokens), 1), BATCH_ROWS)
        yield waiting[start : start + rows]
        start += rows
