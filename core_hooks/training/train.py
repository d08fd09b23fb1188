"""One rank: put the components into the model, and hand over to Bridge's loop."""

from collections.abc import Callable
from functools import partial
from typing import Any, TextIO

import torch
from megatron.bridge.training.gpt_step import forward_step

from core_hooks import upstream
from core_hooks.api.errors import MegaplugError
from core_hooks.api.records import Dispatcher
from core_hooks.config.tree import plain
from core_hooks.training.meter import Meter
from core_hooks.training.preflight import Ready
from core_hooks.training.recorder import Recorder, gather


def train(
    ready: Ready, terminal: TextIO, failed: Callable[[BaseException], None], step: Callable[..., Any] | None
) -> None:
    meter = Meter(step or forward_step)
    recorder = Recorder(ready, meter, terminal)
    upstream.before_wrapping(ready.config, partial(_install, ready))
    try:
        upstream.train(ready.config, meter, [recorder], failed)
    except SystemExit as stop:  # Bridge's way to end early, on a time limit for one
        if stop.code:
            raise
    finally:
        recorder.close()
    recorder.finish()


def _install(ready: Ready, chunks: list[Any]) -> None:
    _require_ranks_alike(ready)
    for slot, choice in ready.draft.backends.items():
        backend = choice.record
        for chunk in chunks:
            names = [name for name, _ in chunk.named_parameters()]
            if isinstance(backend, Dispatcher) and backend.factory:
                upstream.replace_dispatchers(chunk, backend.factory)
            backend.install(chunk)
            if changed := {name for name, _ in chunk.named_parameters()}.symmetric_difference(names):
                raise MegaplugError(
                    f"{slot}={backend.name} changed the model's parameters ({min(changed)}), so plain Bridge could "
                    "not read the checkpoints. Its install function must keep them as they are."
                )


def _require_ranks_alike(ready: Ready) -> None:
    """Nodes can differ in what is installed, and would then train different models without a sign."""
    plugins = ready.plan.catalog.plugins
    mine = {
        "plugins": [plugin.label for plugin in plugins if plugin.records],
        "components": {slot: each["name"] for slot, each in ready.draft.components.items()},
        "data": plain(ready.data.fingerprint),
    }
    everyone = gather(mine)
    for rank in range(1, torch.distributed.get_world_size()):
        for what, first in everyone[0].items():
            if everyone[rank][what] != first:
                raise MegaplugError(
                    f"Ranks 0 and {rank} differ in their {what}: {first} against {everyone[rank][what]}. "
                    "Give every node the same packages, files and MEGAPLUG_DISABLE."
                )
