"""A plugin that runs the real vLLM on a CPU. See `vllm_on_cpu`."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

from core_hooks import Callback, CallbackProvider, Generator, Sampling, Workload, hookimpl, inference
from megaplug_rl.engines.vllm.environment import ENVIRONMENT

GREEDY = Sampling(max_tokens=1, temperature=0, end_token_ids=[])


def vllm_on_cpu(folder, device, workload, **variables):
    """The buffer is smaller than some tensors, and its size is odd, so that values are split between two fillings."""
    from megaplug_rl.engines.vllm.engine import VllmEngine

    wrapper = Path(__file__).with_name("vllm_on_cpu") / "python"
    variables |= {"MEGAPLUG_VLLM_PYTHON": str(wrapper), "INSTALLED_PYTHON": ENVIRONMENT.python()}
    with mock.patch.dict(os.environ, variables):
        return VllmEngine(folder, device, workload, staging_bytes=10_001)


def start_without_vllm(folder):
    from megaplug_rl.engines.vllm.engine import VllmEngine

    with mock.patch.dict(os.environ, MEGAPLUG_VLLM_PYTHON=sys.executable):
        VllmEngine(str(folder), "cpu", Workload()).generate([[1]], [0], GREEDY)


class CompareLoads(Callback):
    """Before step 1, hand vLLM the trainer's weights. They must equal those that its own loader reads from a folder."""

    def on_start(self, run):
        import torch
        from safetensors.torch import save_file

        base, served = os.environ["BASE"], run.folder / "served"
        served.mkdir()
        (served / "config.json").write_text(json.dumps(inference.vllm_config(base)))
        text_model = [each for each in inference.stored_weights(base) if "visual" not in each[0]]
        save_file(dict(inference.vllm_weights(base, text_model)), served / "model.safetensors")
        files = [str(run.folder / name) for name in ("read.pt", "handed.pt")]
        reading = vllm_on_cpu(str(served), "cpu", Workload(), SAVE_PARAMETERS=files[0])
        handed = vllm_on_cpu(base, "cpu", Workload(), SAVE_PARAMETERS=files[1])
        reading.generate([], [], GREEDY)
        reading.sleep()
        # The second load starts from weights that sleep has lost. Like a rank without prompts, it never generates.
        for _ in range(2):
            Path(files[1]).unlink(missing_ok=True)
            handed.load_weights(run.hf_weights())
            handed.sleep()
        expected, actual = map(torch.load, files)
        assert expected
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-6)


class ListListeners(Callback):
    def on_step(self, run):
        import psutil

        (engine,) = (each for each in psutil.Process().children() if "server.py" in " ".join(each.cmdline()))
        addresses = [each.laddr.ip for each in engine.net_connections() if each.status == "LISTEN"]
        (run.folder / f"engine-{run.rank}.json").write_text(json.dumps([engine.pid, addresses]))


@hookimpl
def megaplug_generators():
    return [Generator(name="vllm_on_cpu", build=vllm_on_cpu)]


@hookimpl
def megaplug_callbacks():
    return [
        CallbackProvider(name="compare", build=CompareLoads),
        CallbackProvider(name="listeners", build=ListListeners),
    ]
