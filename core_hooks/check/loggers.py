"""The packages that Bridge's experiment loggers need."""

from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

_PACKAGES = {
    "tensorboard_dir": "tensorboard",
    "wandb_project": "wandb",
    "mlflow_experiment": "mlflow",
    "comet_project": "comet_ml",
}


def logger_problems(logger: Any) -> Iterator[str]:
    """Bridge would find these out on the last rank, after building the model."""
    for field, package in _PACKAGES.items():
        if getattr(logger, field) and not find_spec(package):
            yield f"logger.{field} needs {package}. Run `python -m pip install {package}`, or set it to null."
