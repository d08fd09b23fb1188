"""A plugin with a small recipe, which brings real faults on its run at chosen moments.

FAULT is JSON: {"at": REGEX, "count": N, "do": ACTION}. A moment is "step", or a change to a file, as
"open PATH", "os.rename PATH" and so on. The action comes at the N-th moment that matches.
"""

import json
import multiprocessing
import os
import re
import signal
import sys
import time
import types
from pathlib import Path
from unittest import mock

from core_hooks import Callback, CallbackProvider, Recipe, hookimpl

LAUNCHER = int(os.environ.setdefault("FAULT_LAUNCHER", str(os.getpid())))
FAULT = json.loads(os.environ.get("FAULT", "null"))


def act(action, path):
    if action in ("die", "truncate and die"):
        if action != "die":  # as if the file had been opened, and not yet written
            Path(path).write_bytes(b"")
        os.kill(os.getpid(), signal.SIGKILL)
    elif action == "kill launcher":
        os.kill(LAUNCHER, signal.SIGKILL)
        time.sleep(120)
    elif action == "kill parent":
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(120)
    elif action == "stop":
        os.kill(os.getpid(), signal.SIGSTOP)
    elif action in ("stop and term", "hang and term"):
        if not os.fork():
            time.sleep(0.3)
            os.kill(LAUNCHER, signal.SIGTERM)
            os._exit(0)
        act(action.split()[0], path)
    elif action == "hang":
        time.sleep(120)
    elif action == "hang and abort":  # as NCCL ends a rank that waits too long
        time.sleep(1.5)
        (other,) = {int(file.name) for file in Path(os.environ["FAULT_PIDS"]).iterdir()} - {os.getpid()}
        os.kill(other, signal.SIGABRT)
        time.sleep(120)
    elif action == "term parent":
        os.kill(os.getppid(), signal.SIGTERM)
        time.sleep(1)
    elif action == "term group":  # as Slurm and torchrun do: the data loader's workers get it too
        if not (sender := os.fork()):
            if not os.fork():
                os.killpg(0, signal.SIGTERM)
            os._exit(0)
        os.waitpid(sender, 0)
        time.sleep(1)
    else:
        for name in action.split():
            os.kill(LAUNCHER, signal.Signals[name])
            time.sleep(0.3)


def moment(name, path=None):
    if FAULT and os.environ.get("RANK") == str(FAULT.get("rank", 0)) and re.search(FAULT["at"], name):
        FAULT["count"] = FAULT.get("count", 1) - 1
        if FAULT["count"] == 0:
            print(f"FAULT at {name}", flush=True)
            return FAULT["do"] if FAULT["do"] == "nan" else act(FAULT["do"], path)
    return None


def audit(event, arguments):
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if writes or event in ("os.rename", "os.remove", "os.mkdir", "os.rmdir"):
        moment(f"{event} {arguments[0]}", arguments[0])


def spawn_writer(file):
    """Spawn a process as `checkpoint.async_save` does, and note in `file` whether it is alive at each save."""
    writer = multiprocessing.get_context("spawn").Process(target=time.sleep, args=(60,), daemon=True)
    with mock.patch.dict(sys.modules, __main__=types.ModuleType("main")):  # or it would import the test server
        writer.start()
    Path(os.environ["FAULT_PIDS"], str(writer.pid)).touch()

    def note(event, arguments):
        if event == "open" and str(arguments[0]).endswith("distcp") and arguments[2] & os.O_WRONLY:
            Path(file).write_text(str(writer.is_alive()))

    sys.addaudithook(note)


def watch(chunks):
    def forward(layer, inputs, output):
        if layer.training and moment("step") == "nan":
            return output[0] * float("nan"), *output[1:]
        return None

    if tick := os.environ.get("FAULT_TICK"):
        sys.modules["core_hooks.training.watchdog"].TICK = float(tick)
    if file := os.environ.get("FAULT_WRITER"):
        spawn_writer(file)
    if folder := os.environ.get("FAULT_PIDS"):
        Path(folder, str(os.getpid())).touch()
    sys.addaudithook(audit)
    if hasattr(chunks[0], "output_layer"):
        chunks[0].output_layer.register_forward_hook(forward)
    return chunks


def model(folder):
    from megatron.bridge import AutoBridge
    from transformers import LlamaConfig

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=384, architectures=["LlamaForCausalLM"], **sizes)
    return AutoBridge.from_hf_config(config).get_model_config()


def build(config):
    from megaplug_qwen35.recipes.workloads import SAMPLE, tiny

    config.model = model(None)
    tiny(config)
    config.model.seq_length = config.dataset.seq_length = 128
    config.model.hidden_dropout = 0.1  # so that a resume needs the random state too
    config.model.pre_wrap_hooks.append(watch)
    config.dataset.raw_train_data_blend[0] = [str(SAMPLE / name) for name in ("sums.jsonl", "words.jsonl")]
    config.dataset.validation_proportion = 0.2
    config.train.train_iters, config.train.global_batch_size, config.train.micro_batch_size = 9, 2, 1
    config.validation.eval_interval, config.validation.eval_iters = 2, 1
    config.validation.start_eval_at_iter = 0
    config.checkpoint.save_interval = 2


class Faults(Callback):
    """Brings those at a change to a file into any recipe."""

    def on_start(self, run):
        sys.addaudithook(audit)


@hookimpl
def megaplug_callbacks():
    yield CallbackProvider(name="faults", build=Faults)


@hookimpl
def megaplug_recipes():
    yield Recipe(name="small", dataset="parquet_blend", build=build, components={"attention.softmax": "reference"})
