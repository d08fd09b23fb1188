"""A plugin for the tests' runs: generators that record or go wrong, a reward, and callbacks."""

import json
import math
import os
import signal
import time
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from core_hooks import Callback, CallbackProvider, Generator, hookimpl


def arbitrary(completion_ids, **others):
    return [sum(ids) % 5 / 4 for ids in completion_ids]


def low_tokens(completion_ids, **others):
    """A toy can learn this in a few steps."""
    return [sum(token < 96 for token in ids) / len(ids) for ids in completion_ids]


def unreachable(completion_ids, trainer_state, **others):
    """It fails on one rank, once the run has done the steps in FAIL_AFTER."""
    if (os.environ["RANK"], str(trainer_state.global_step)) == ("1", os.environ.get("FAIL_AFTER")):
        raise ConnectionError("the judge is down")
    return low_tokens(completion_ids)


@cache
def _signal_and_wait():
    from core_hooks.training import watchdog  # noqa: TID251

    watchdog.TICK = 0.02
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(4)


def slow_and_signalled(completion_ids, **others):
    """Its first call gets SIGTERM, and then takes what the watchdog counts as over two minutes."""
    _signal_and_wait()
    return arbitrary(completion_ids)


def recording(folder, device, workload):
    """Its log-probabilities are off by up to 0.6, so that importance weights matter. Each call is a line of a file."""
    from megaplug_rl.engines.embedded import TransformersEngine

    class Recording(TransformersEngine):
        def generate(self, prompts, seeds, sampling):
            answers = []
            for answer in super().generate(prompts, seeds, sampling):
                noise = [float(os.environ.get("NOISE", 0)) * math.sin(token) for token in answer.tokens]
                answers.append(replace(answer, log_probs=list(map(sum, zip(answer.log_probs, noise, strict=True)))))
            rows = [[prompt, each.tokens, each.log_probs] for prompt, each in zip(prompts, answers, strict=True)]
            with Path(os.environ["RECORDS"], f"answers-{os.environ['RANK']}.jsonl").open("a") as file:
                print(json.dumps(rows), file=file)
            return answers

    return Recording(folder, device, workload)


def stale(folder, device, workload):
    from megaplug_rl.engines.embedded import TransformersEngine

    class Stale(TransformersEngine):
        def load_weights(self, weights):
            list(weights)

    return Stale(folder, device, workload)


class KeepWeights(Callback):
    def on_step(self, run):
        if run.step == run.config.train.train_iters:
            from safetensors.numpy import save_file

            weights = {name: weight.contiguous().numpy() for name, weight in run.hf_weights()}
            if run.rank == 0:
                save_file(weights, run.folder / "model.safetensors")


@dataclass
class Kill(Callback):
    step: int = 0

    def on_step(self, run):
        if run.step == self.step:
            os.kill(os.getpid(), signal.SIGKILL)


@hookimpl
def megaplug_generators():
    return [Generator(name=build.__name__, build=build) for build in (recording, stale)]


@hookimpl
def megaplug_callbacks():
    return [CallbackProvider(name="keep_weights", build=KeepWeights), CallbackProvider(name="kill", build=Kill)]
