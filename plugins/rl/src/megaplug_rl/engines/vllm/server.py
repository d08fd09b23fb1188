"""The program that holds a vLLM engine, and answers the calls of `ServerProcess`.

It runs in vLLM's environment, so it imports nothing of megaplug's. A reply is a pair of an error's text and a result.
"""

import ctypes
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from multiprocessing import current_process
from multiprocessing.connection import Connection
from typing import Any

_PR_SET_PDEATHSIG = 1


class Server:
    def __init__(self, connection: Connection) -> None:
        import torch
        import vllm

        self._torch = torch
        self._vllm = vllm
        self._connection = connection
        self._asleep: list[str] = []
        """These parts of the engine's memory are freed."""

    def start(self, options: dict[str, Any], device: str, staging_bytes: int) -> Any:
        """Build the engine. Return what torch needs to open, in the caller, the buffer through which weights come."""
        from torch.multiprocessing.reductions import reduce_tensor

        distributed = self._torch.distributed
        # vLLM would otherwise open a TCP store, which listens on every interface.
        backend = "nccl" if device == "cuda" else "gloo"
        distributed.init_process_group(backend, store=distributed.HashStore(), rank=0, world_size=1)
        self._llm = self._vllm.LLM(**options)
        # The trainer's allocator may have expandable segments, which many containers cannot share. This one has none.
        self._staging = self._torch.empty(staging_bytes, dtype=self._torch.uint8, device=device)
        return reduce_tensor(self._staging)

    def generate(
        self, prompts: Sequence[list[int]], seeds: Sequence[int], sampling: dict[str, Any]
    ) -> list[tuple[list[int], list[float]]]:
        """Return each answer's tokens and their log-probabilities."""
        parameters = [self._parameters(seed=seed, logprobs=0, **sampling) for seed in seeds]
        answers = [result.outputs[0] for result in self._run(prompts, parameters)]
        return [
            (list(answer.token_ids), [answer.logprobs.logprobs[start] for start in answer.logprobs.start_indices])
            for answer in answers
        ]

    def score(
        self, rows: Sequence[list[int]], lengths: Sequence[int], temperature: float, top_k: int
    ) -> list[tuple[list[int], list[float]]]:
        """Score the last `lengths` tokens of each row. A position has its own token first, and then the top ones."""
        (model,) = self._llm.apply_model(lambda model: model)
        compute_logits = model.compute_logits

        def with_temperature(*args: Any, **kwargs: Any) -> Any:
            return compute_logits(*args, **kwargs).float() / temperature

        # vLLM applies no temperature to a prompt's log-probabilities.
        model.compute_logits = with_temperature
        try:
            results = self._run(rows, self._parameters(max_tokens=1, temperature=0, prompt_logprobs=top_k))
        finally:
            del model.compute_logits
        scores = []
        for result, length in zip(results, lengths, strict=True):
            flat = result.prompt_logprobs
            start = flat.start_indices[-length]
            scores.append((flat.token_ids[start:], flat.logprobs[start:]))
        return scores

    def load_weights(self) -> list[str]:
        """Take the weights that the caller now sends. Return the names of the parameters that got none."""
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload

        self._wake("weights")
        config = self._llm.llm_engine.vllm_config
        (model,) = self._llm.apply_model(lambda model: model)
        names = {name for name, _ in model.named_parameters()}
        # These two repeat what vLLM does to a layer after loading it, and keep the addresses that CUDA graphs hold.
        with self._torch.no_grad(), set_current_vllm_config(config):
            initialize_layerwise_reload(model)
            loaded = model.load_weights(self._received_weights())
            finalize_layerwise_reload(model, config.model_config)
        self._llm.reset_prefix_cache()
        # Release the memory of the received tensors, since the KV cache needs it when it wakes.
        self._torch.cuda.empty_cache()
        if loaded is None:
            return []
        # A loader reports the experts' weights without the name of the module that holds them.
        return sorted(name for name in names if not {name, name.replace(".routed_experts.", ".")} & loaded)

    def sleep(self, keeps_weights: bool) -> None:
        if "weights" not in self._asleep:
            # A rank without prompts has woken only the weights, and vLLM does not sleep while it is half asleep.
            self._wake("kv_cache")
            # vLLM fails if the GPU has less free memory afterwards, which any other process on it can cause.
            accelerator: Any = self._torch.accelerator
            get_memory_info = accelerator.get_memory_info
            accelerator.get_memory_info = lambda: (0, 0)
            try:
                self._llm.sleep(level=1 if keeps_weights else 2)
            finally:
                accelerator.get_memory_info = get_memory_info
            self._asleep = ["weights", "kv_cache"]

    def _wake(self, *parts: str) -> None:
        if waking := [part for part in parts if part in self._asleep]:
            self._llm.wake_up(waking)
            self._asleep = [part for part in self._asleep if part not in waking]

    def _parameters(self, **settings: Any) -> Any:
        return self._vllm.SamplingParams(ignore_eos=True, detokenize=False, flat_logprobs=True, **settings)

    def _run(self, prompts: Sequence[list[int]], parameters: Any) -> Any:
        self._wake("weights", "kv_cache")
        return self._llm.generate([{"prompt_token_ids": ids} for ids in prompts], parameters, use_tqdm=False)

    def _received_weights(self) -> Iterator[tuple[str, Any]]:
        """Each message lists the pieces that the buffer now holds, and None ends them. See `handover.py`."""
        torch = self._torch
        self._connection.send((None, None))
        while (pieces := self._connection.recv()) is not None:
            complete = []
            position = 0
            for name, dtype, shape, start, size in pieces:
                if start == 0:
                    tensor = torch.empty(shape, dtype=dtype, device=self._staging.device)
                raw = tensor.view(-1).view(torch.uint8)
                raw[start : start + size] = self._staging[position : position + size]
                position += size
                if start + size == len(raw):
                    complete.append((name, tensor))
            if self._staging.is_cuda:
                torch.cuda.synchronize()
            # The caller fills the buffer again while vLLM loads these.
            self._connection.send((None, None))
            yield from complete


def main() -> None:
    descriptor, parent = map(int, sys.argv[1:])
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        return
    # Slurm signals every process of a job, and the trainer still needs the engine to finish its step.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # A process that vLLM starts must not hold the connection open after this one has died.
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    current_process().authkey = connection.recv()
    server = Server(connection)
    while True:
        method, arguments = connection.recv()
        try:
            connection.send((None, getattr(server, method)(*arguments)))
        except Exception as error:  # noqa: BLE001 - The caller words every failure of vLLM's for the user.
            connection.send((" ".join(f"{type(error).__name__}: {error}".split()), None))


if __name__ == "__main__":
    main()
