"""What Bridge's experiment loggers need beyond their config fields."""

import os
from typing import Any


def continue_wandb(logger: Any, earlier: dict[str, Any]) -> None:
    """Bridge starts a new W&B run every time. Have a resumed run continue the one in its `earlier` manifest."""
    if logger.wandb_project and (name := logger.wandb_run_id or earlier.get("wandb_run_id")):
        os.environ.setdefault("WANDB_RUN_ID", name)
        os.environ.setdefault("WANDB_RESUME", "allow")
