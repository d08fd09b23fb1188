"""The base class of callbacks, and the run as they see it."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, SupportsFloat

from core_hooks.api.errors import MegaplugError
from core_hooks.api.types import Chunk, Config, Loss, Optimizer

if TYPE_CHECKING:
    from torch import Tensor

    from core_hooks.api.generator import Generator
    from core_hooks.api.reward import ChosenReward

HOST_METRICS = (
    "step",
    "loss",
    "grad_norm",
    "lr",
    "tokens",
    "supervised_tokens",
    "seconds",
    "validation",
    "sources",
    "peak_memory_gib",
)
"""The run writes these names to metrics.jsonl itself, so no plugin's metric may take one."""


def require_free_name(name: str) -> None:
    """Refuse a plugin's metric that would overwrite one of the run's own. Bridge calls its loss "lm loss"."""
    if name in HOST_METRICS or name == "lm loss":
        raise MegaplugError(f"A plugin's metric is named {name!r}, as one of the run's own is. Rename it.")


@dataclass(frozen=True, kw_only=True)
class RunParts:
    """The components of a run that a callback may work with."""

    objective: Loss | None
    """This is the objective's function, with the user's settings. None stands for Bridge's own cross entropy."""

    rewards: Sequence["ChosenReward"]
    generator: "Generator | None"
    """It is None unless a callback or the dataset source lists `generators`."""


def _before_start() -> Iterator[tuple[str, "Tensor"]]:
    raise MegaplugError("The run has no weights before on_start.")


@dataclass(kw_only=True)
class Run:
    """The state of a training run, which each method of a `Callback` gets."""

    config: Config
    folder: Path
    rank: int
    step: int
    """The number of completed optimizer steps."""

    model: Sequence[Chunk] = ()
    optimizer: Optimizer | None = None
    metrics: dict[str, Any] = field(default_factory=dict)
    """The values so far in this step's line of metrics.jsonl. Every rank has them."""

    wants_save: bool = False
    stop_reason: str | None = None
    best_step: int | None = None
    """Set this to `step` on rank 0 to save that step, and to keep its checkpoint until another step is the best."""

    hf_weights: Callable[[], Iterator[tuple[str, "Tensor"]]] = _before_start
    """Yield the whole model's current weights under their Hugging Face names, with LoRA merged. Every rank must call
    this. The tensors may be the model's own, so they are valid only until the next optimizer step."""

    engine_room_gib: float = 0.0
    """By the memory estimate, this much of the rank's GPU is unused between two steps, while all engines sleep."""

    examples: list[Mapping[str, Any]] = field(default_factory=list)
    """Append JSON objects, such as a prompt with its answer, for the report to show. Only rank 0's are written."""

    def log(self, **metrics: SupportsFloat) -> None:
        """Add numbers to this step's line of metrics.jsonl. Only rank 0's values are written."""
        for name, value in metrics.items():
            require_free_name(name)
            try:
                self.metrics[name] = float(value)
            except (TypeError, ValueError, RuntimeError):
                raise MegaplugError(f"The metric {name} is {repr(value)[:40]}. Log a single number.") from None

    def save(self) -> None:
        """Save a checkpoint after this step. It is enough that one rank calls this."""
        if not self.config.checkpoint.save:
            raise MegaplugError("A callback asks for a checkpoint, but checkpoint.save is null. Set it.")
        self.wants_save = True

    def stop(self, reason: str) -> None:
        """Save after this step, and end all ranks with status 0. It is enough that one rank calls this."""
        self.stop_reason = self.stop_reason or reason or "a callback asked for it"


class Callback:
    """The base class of callbacks. Every rank has its own instance, and all ranks call it at the same points.

    If a subclass is a dataclass, users can set its fields with `callbacks.NAME.FIELD=VALUE`.
    """

    def on_plan(self, parts: RunParts) -> None:
        """This is called before any other method, once the run's components are chosen. It must be quick."""

    def check(self, config: Config) -> None:
        """Raise `MegaplugError` for unusable settings or config. This runs before training and in `megaplug check`."""

    def check_data(self, config: Config) -> None:
        """Raise `MegaplugError` for unusable files. This runs once the dataset is prepared, if `check` has passed.

        It may be slow, since the search for a layout, which tries many configs, does not call it.
        """

    def metric_names(self) -> Collection[str]:
        """Name the metrics that are logged by the end of each `on_validation`, so that `early_stop` can monitor one."""
        return ()

    def on_start(self, run: Run) -> None:
        """This is called before the first step. In a resumed run, it follows `load_state_dict`."""

    def on_step_start(self, run: Run) -> None:
        """This is called before each optimizer step reads its rows. `run.step` does not count that step yet."""

    def on_step(self, run: Run) -> None:
        """This is called after each optimizer step."""

    def on_validation_start(self, run: Run) -> Mapping[str, SupportsFloat] | None:
        """This is called before each validation, also at step 0. The metrics that it returns join the results."""
        return None

    def on_validation(self, run: Run) -> None:
        """This is called after each validation, with the results in `run.metrics["validation"]`."""

    def on_save(self, run: Run, step: int) -> None:
        """This is called once the checkpoint of `step` is complete. After an asynchronous save, `run.step` is later."""

    def on_end(self, run: Run) -> None:
        """This is called once the run has finished or stopped, and has saved. It is not called after a failure."""

    def state_dict(self) -> Mapping[str, Any]:
        """Return JSON values to store with each checkpoint. Only rank 0's are stored."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned for the checkpoint that the run resumes from."""
