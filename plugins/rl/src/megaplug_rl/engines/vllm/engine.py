"""The engine that the trainer holds. It passes each call on to vLLM's process."""

import json
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig

from core_hooks import Answer, AnswerScores, Engine, MegaplugError, Sampling, Workload
from core_hooks.inference import is_peft_folder, stored_weights, vllm_config, vllm_weights
from megaplug_rl.engines.common import TokenIds, is_embedding, require_finite
from megaplug_rl.engines.memory import VLLM_STAGING_BYTES
from megaplug_rl.engines.vllm.cache import CPU_CACHE, gpu_cache
from megaplug_rl.engines.vllm.handover import hand_over, open_staging
from megaplug_rl.engines.vllm.options import llm_options
from megaplug_rl.engines.vllm.process import ServerProcess

type Weights = Iterable[tuple[str, Tensor]]

_SPARE_BYTES = 4 * 2**30
"""A later call may need more temporary memory than any earlier one did."""


def build(folder: str, device: str, workload: Workload) -> Engine:
    if not is_peft_folder(folder):
        return VllmEngine(folder, device, workload)
    from megaplug_rl.engines.embedded import TransformersEngine

    # vLLM silently skips the parts of a PEFT adapter that it does not know, and a merge would round it.
    print(f"{folder} is an adapter, so transformers runs it in the place of vLLM.", file=sys.stderr)
    return TransformersEngine(folder, device, workload)


class VllmEngine:
    """vLLM is built at the first call, since the trainer's weights may have another size or type than the folder's."""

    def __init__(self, folder: str, device: str, workload: Workload, staging_bytes: int = VLLM_STAGING_BYTES) -> None:
        self._workload = workload
        self._folder = folder
        self._device = torch.device(device)
        self._server = ServerProcess(self._device)
        self._staging_bytes = staging_bytes
        self._staging: Tensor | None = None
        self._has_own_weights = True
        self._has_lost_weights = False
        self._has_room: bool | None = None
        """Whether the GPU had room for the engine when it began to wake. It is None while the engine sleeps."""

        self._awake_bytes = 0
        """The most GPU memory that the engine has freed by going to sleep. It is unknown before the first sleep."""

    def generate(self, prompts: Sequence[TokenIds], seeds: Sequence[int], sampling: Sampling) -> list[Answer]:
        settings = {
            "max_tokens": sampling.max_tokens,
            "temperature": sampling.temperature,
            "stop_token_ids": list(sampling.end_token_ids),
        }
        answers = []
        for tokens, log_probs in self._call("generate", list(map(list, prompts)), list(seeds), settings):
            require_finite(log_probs)
            answers.append(Answer(tokens=tokens, log_probs=log_probs, stopped=tokens[-1] in sampling.end_token_ids))
        return answers

    def score(
        self, prompts: Sequence[TokenIds], answers: Sequence[TokenIds], temperature: float, top_k: int
    ) -> list[AnswerScores]:
        rows = [[*prompt, *answer] for prompt, answer in zip(prompts, answers, strict=True)]
        # The logits of a whole sample may take far more memory than any earlier call did.
        self._make_room(always=True)
        scores = []
        for flat_ids, flat_log_probs in self._call("score", rows, list(map(len, answers)), temperature, top_k):
            ids = np.array(flat_ids).reshape(-1, 1 + top_k)
            log_probs = np.array(flat_log_probs, np.float32).reshape(-1, 1 + top_k)
            scores.append(AnswerScores(log_probs=log_probs[:, 0], top_ids=ids[:, 1:], top_log_probs=log_probs[:, 1:]))
        return scores

    def load_weights(self, weights: Weights) -> None:
        self._has_own_weights = self._has_lost_weights = False
        self._hand_over(iter(weights), "The trainer")

    def sleep(self) -> None:
        if self._staging is not None:
            free_before = self._free_bytes()
            self._server.call("sleep", self._has_own_weights)
            self._awake_bytes = max(self._awake_bytes, self._free_bytes() - free_before)
            self._has_lost_weights = not self._has_own_weights
            self._has_room = None

    def close(self) -> None:
        self._staging = None
        self._server.close()

    def _call(self, method: str, *arguments: Any) -> Any:
        assert not self._has_lost_weights, "The weights of load_weights last only until sleep."
        self._make_room()
        if self._staging is None:
            self._start_from_folder()
        return self._server.call(method, *arguments)

    def _start_from_folder(self) -> None:
        """vLLM reads the folder itself, unless it knows the model only in another layout."""
        stored, _ = PreTrainedConfig.get_config_dict(self._folder)
        if vllm_config(self._folder)["model_type"] == stored["model_type"]:
            self._start(self._folder, dtype=torch.float32 if self._device.type == "cpu" else "auto")
        else:
            self._hand_over(stored_weights(self._folder), self._folder)

    def _hand_over(self, weights: Iterator[tuple[str, Tensor]], source: str) -> None:
        self._make_room()
        if self._staging is None:
            weights = self._start_empty(weights)
        assert self._staging is not None
        if missing := hand_over(vllm_weights(self._folder, weights), self._server, self._staging):
            raise MegaplugError(f"{source} has no weight for vLLM's {missing[0]}. Use the generator transformers.")

    def _start_empty(self, weights: Iterator[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Build a model whose vocabulary and type are those of the embedding in `weights`. Return all the weights."""
        read = []
        for name, weight in weights:
            read.append((name, weight))
            if is_embedding(name):
                break
        _, embedding = read[-1]
        config = vllm_config(self._folder)
        config.get("text_config", config)["vocab_size"] = len(embedding)
        with tempfile.TemporaryDirectory(prefix="megaplug-vllm-") as folder:
            Path(folder, "config.json").write_text(json.dumps(config))
            self._start(folder, load_format="dummy", dtype=embedding.dtype)
        # Free the KV cache until the engine generates, so that the handover has room for its temporary tensors.
        self._server.call("sleep", False)
        return chain(read, weights)

    def _start(self, folder: str, dtype: torch.dtype | str, **changes: Any) -> None:
        is_gpu = self._device.type == "cuda"
        # With "auto", vLLM takes a type of 16 bits on a GPU.
        itemsize = dtype.itemsize if isinstance(dtype, torch.dtype) else 2
        if is_gpu:
            free, total = torch.cuda.mem_get_info(self._device)
            cache = gpu_cache(self._folder, self._workload, itemsize, free=free, total=total)
            print(
                f"vLLM's cache has {cache.size / 2**30:.1f} GiB, for up to {cache.max_sequences} answers.",
                file=sys.stderr,
            )
        else:
            cache = CPU_CACHE
        options = llm_options(cache, is_gpu=is_gpu) | {"model": folder, "dtype": dtype} | changes
        reduced = self._server.call("start", options, self._device.type, self._staging_bytes)
        self._staging = open_staging(reduced, self._device)

    def _make_room(self, *, always: bool = False) -> None:
        """The engine wakes into the memory that this process's allocator has cached.

        Mapping that again slows the next training step, so the cache stays where the GPU has room for both.
        """
        if self._has_room is None:
            self._has_room = 0 < self._awake_bytes < self._free_bytes() - _SPARE_BYTES
        if self._device.type == "cuda" and (always or not self._has_room):
            torch.cuda.empty_cache()

    def _free_bytes(self) -> int:
        return torch.cuda.mem_get_info(self._device)[0] if self._device.type == "cuda" else 0
