"""A plugin with objectives, callbacks, a GPU and a kind of layer, as an outsider would write them."""

import json
import os
from dataclasses import dataclass, replace
from pathlib import Path

from core_hooks import (
    AttentionBackend,
    Callback,
    CallbackProvider,
    Gpu,
    Mixer,
    ModelProvider,
    Objective,
    Recipe,
    Rule,
    hookimpl,
    lazy,
)


@dataclass
class Scaled:
    factor: float = 1.0

    def __call__(self, batch, log_probs):
        return -self.factor * log_probs.sum(), {"plain": -log_probs.sum(), "half": (1.0, 2.0)}


def by_sample(batch, log_probs):
    """It depends on every token's sample and on its neighbour, so a wrong order or a cut sample shows."""
    import torch

    ids, mask = batch["sample_ids"].flatten(), batch["loss_mask"].flatten()
    follows = (ids == ids.roll(1)) * mask * mask.roll(1)
    weights = mask * (1 + follows * (batch["labels"].flatten().roll(1) % 3))
    sums, counts = (
        torch.zeros(len(ids), device=ids.device).index_add(0, ids, x) for x in (weights * log_probs.flatten(), mask)
    )
    return (sums.square() / counts.clamp(min=1)).sum() / 20, {"length": (counts.sum(), counts.count_nonzero())}


WRONG = {
    "mean": lambda batch, log_probs: (-log_probs.sum() / batch["loss_mask"].sum(), {}),
    "bare": lambda batch, log_probs: -log_probs.sum(),
    "detached": lambda batch, log_probs: (-log_probs.detach().sum(), {}),
    "clashing": lambda batch, log_probs: (-log_probs.sum(), {"lr": 1.0}),
}


@hookimpl
def megaplug_objectives():
    yield Objective(name="scaled", build=Scaled)
    for name, loss in {"by_sample": by_sample, **WRONG}.items():
        yield Objective(name=name, build=lambda loss=loss: loss)


@dataclass
class Diary(Callback):
    """Only the last rank asks for the save and the stop."""

    save_at: int | None = None
    stop_at: int | None = None
    _steps: int = 0

    def note(self, run, *event):
        with Path(run.folder, f"diary{run.rank}").open("a") as file:
            print(json.dumps(event), file=file)

    def on_start(self, run):
        self.note(run, "start", run.step)

    def on_step(self, run):
        self._steps += 1
        run.log(steps_seen=self._steps, twice=2 * run.metrics["loss"])
        self.note(run, "step", run.step)
        if run.rank == int(os.environ["WORLD_SIZE"]) - 1:
            if run.step == self.save_at:
                run.save()
            if run.step == self.stop_at:
                run.stop("the diary is full")

    def on_validation(self, run):
        self.note(run, "validation", run.step, run.metrics["validation"]["loss"] > 0)

    def on_save(self, run, step):
        self.note(run, "save", step)

    def on_end(self, run):
        self.note(run, "end", run.step)

    def state_dict(self):
        return {"steps": self._steps}

    def load_state_dict(self, state):
        self._steps = state["steps"]


class Forgetful(Callback):
    steps = 0

    def on_step(self, run):
        self.steps += 1
        run.log(steps_seen=self.steps)


@hookimpl
def megaplug_callbacks():
    yield CallbackProvider(name="diary", build=Diary)
    yield CallbackProvider(name="forgetful", build=Forgetful)


@hookimpl
def megaplug_hardware():
    yield Gpu(name="t1000", capability=(8, 6), memory_gib=1.0)


KDA = Mixer(
    symbol="G",
    part="kda",
    sizes=["linear_num_key_heads"],
    widths=lambda model: (4096, 1024),
    parameters=lambda model: (1000, 10),
    rules=lambda model, now: [Rule.divides("KDA's heads", 3, now, "tp", "cp")],
    memory=lambda model, parallel, given: replace(given, kept={**given.kept, "state": float(os.environ["KDA_STATE"])}),
)


@hookimpl
def megaplug_attention_backends():
    yield AttentionBackend(kind="kda", name="chunked")


@hookimpl
def megaplug_model_providers():
    yield ModelProvider(
        name="kda",
        build=lazy("megaplug_qwen35.model:model_config", "qwen35_tiny"),
        attention={"softmax": ("fused",), "kda": ("chunked",)},
        mixers=[KDA],
        rules=lambda config, now: [Rule(lambda p: p.pp == 1, "Its layers share a state", ["pp"])],
    )


def build(config):
    config.tokenizer.tokenizer_type, config.tokenizer.vocab_size = "NullTokenizer", 256
    config.model.seq_length, config.model.mtp_num_layers = 64, None


@hookimpl
def megaplug_recipes():
    for name, hardware in [("kda", "t1000:2"), ("on_l40s", "l40s:4"), ("on_nothing", "l41s:4")]:
        yield Recipe(name=name, task="pretrain", model="kda", dataset="mock", hardware=hardware, build=build)
