"""Add a file to each checkpoint, just before Bridge commits it."""

import contextlib
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

from core_hooks.api.seams import Seam

_TO_YAML = Seam("megatron.bridge.training.config:ConfigContainer.to_yaml", "adding a file to each checkpoint")


def before_committing(function: Callable[[Path], None]) -> contextlib.AbstractContextManager[None]:
    """Call `function` on rank 0 with each checkpoint's folder, unless that is in a remote store.

    Bridge writes run_config.yaml after the tensors and before the trackers, in an asynchronous save too.
    """
    original = _TO_YAML.get()

    @wraps(original)
    def to_yaml(config: Any, yaml_path: str, **options: Any) -> None:
        original(config, yaml_path, **options)
        file = Path(yaml_path)
        if file.name == "run_config.yaml" and "://" not in str(yaml_path):
            function(file.parent)

    return _TO_YAML.replaced(to_yaml)
