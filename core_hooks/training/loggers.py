"""What Bridge's experiment loggers need beyond their config fields."""

import os
from typing import Any

from megatron.bridge.training.callbacks import Callback, CallbackContext

from core_hooks.training.collectives import gather


def continue_wandb(logger: Any, earlier: dict[str, Any]) -> None:
    """Bridge starts a new W&B run every time. Have a resumed run continue the one in its `earlier` manifest."""
    if logger.wandb_project and (name := logger.wandb_run_id or earlier.get("wandb_run_id")):
        os.environ.setdefault("WANDB_RUN_ID", name)
        os.environ.setdefault("WANDB_RESUME", "allow")


class WandbRun(Callback):
    """Notes the W&B run, which only the last rank knows, in the manifest."""

    def __init__(self, manifest: dict[str, Any]) -> None:
        self._manifest = manifest

    def on_train_start(self, context: CallbackContext) -> None:
        if self._manifest["config"]["logger"]["wandb_project"]:
            wandb = context.state.wandb_logger
            self._manifest["wandb_run_id"] = gather(wandb and wandb.run.id)[-1]
