"""A plugin: the CPU platform with Bridge's FP8 precision, which Core turns on and off. Only fused layers use it."""

import contextlib
import sys
from dataclasses import replace
from unittest import mock

from core_hooks import hookimpl
from megaplug_cpu import plugin, refusals

ENABLED = []


@contextlib.contextmanager
def autocast(**options):
    ENABLED.append(True)
    yield
    ENABLED.pop()


def checkpoint(function, *inputs, **options):
    """Like Transformer Engine's, it raises a flag of its own and not Core's."""
    from torch.utils.checkpoint import checkpoint

    def flagged(*inputs):
        with mock.patch("transformer_engine.pytorch.distributed._IN_ACTIVATION_RECOMPUTE_REGION", True):
            return function(*inputs)

    return checkpoint(flagged, *inputs, use_reentrant=True)


def pretend():
    from megatron.core import fp8_utils
    from megatron.core.transformer.moe import experts

    engine = sys.modules["transformer_engine.pytorch"]
    engine.fp8_autocast, engine.fp8.FP8GlobalStateManager.is_fp8_enabled = autocast, lambda: bool(ENABLED)
    engine.distributed.checkpoint, engine.distributed._IN_ACTIVATION_RECOMPUTE_REGION = checkpoint, False
    fp8_utils.get_fp8_recipe = experts.Fp8Padding = experts.Fp8Unpadding = lambda *unused, **too: None


def adapt(config):
    pretend()
    config.mixed_precision = "bf16_with_fp8_current_scaling_mixed"
    with mock.patch.dict(refusals._PRECISIONS, clear=True):
        CPU.adapt(config)


(CPU,) = plugin.megaplug_platforms()


@hookimpl
def megaplug_platforms():
    yield replace(CPU, name="fp8_on_cpu", adapt=adapt)
