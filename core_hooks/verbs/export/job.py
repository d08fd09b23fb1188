"""Check an export's arguments, and resolve them against the run folder, without importing Megatron."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from core_hooks.api.errors import MegaplugError
from core_hooks.runs.best import best_by_callback, passes_over_unvalidated
from core_hooks.runs.checkpoints import Checkpoints
from core_hooks.runs.folder import RunFolder
from core_hooks.runs.metrics import describe_unsaved_best, read_metrics, validation_losses
from core_hooks.verbs.export import ruin
from core_hooks.verbs.export.source import FoundSource, adapted_checkpoint, resolve_run_path

DTYPES = ("bfloat16", "float16", "float32")
SHARD_GIB = 4


@dataclass(frozen=True)
class ExportJob:
    """This says what to export and how. It is sent to the worker as JSON."""

    run: str
    out: str
    step: int
    checkpoint: str
    source: str | None
    """The run's weights came from this Hugging Face folder, perhaps through earlier runs."""

    pinned_by: str
    """This run folder holds the pin of `source`, that is, the checksums of its config and tensors."""

    base_checkpoint: str | None
    """LoRA adapted this Megatron checkpoint. It is None if LoRA adapted `source`, or if the run had no LoRA."""

    adapter: bool | Literal["vllm"]
    vllm: bool
    """If true, a whole model is written in the layout that vLLM loads, where that differs from the usual one."""

    dtype: str
    shard_gib: float
    allow_ruined: bool
    allow_mismatch: bool
    notes: list[str]
    """These sentences warn the user about the chosen step."""

    @classmethod
    def create(
        cls,
        run: Path,
        out: Path,
        step: int | str,
        *,
        adapter: bool | Literal["vllm"] = False,
        vllm: bool = False,
        dtype: str | None = None,
        base: str | None = None,
        shard_gib: float = SHARD_GIB,
        allow_ruined: bool = False,
        allow_mismatch: bool,
    ) -> Self:
        folder = RunFolder(run)
        manifest = folder.require_manifest()
        config = manifest["config"]
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise MegaplugError(f"{out} is not empty, and export overwrites nothing. Choose a new or empty --out.")
        if dtype not in (None, *DTYPES):
            raise MegaplugError(f"--dtype must be one of {', '.join(DTYPES)}, not {dtype}.")
        if not shard_gib > 0:
            raise MegaplugError(f"--shard-gib must be above 0, not {shard_gib}.")
        if isinstance(adapter, str) and adapter != "vllm":
            raise MegaplugError(f"adapter takes True, False or 'vllm', not {adapter!r}.")
        if adapter and vllm:
            adapter = "vllm"
        if adapter and not config["peft"]:
            raise MegaplugError(f"{run} trained every weight, so it has no adapter. Drop --adapter.")
        checkpoints = checkpoints_of(folder, manifest)
        step_number, notes = _choose_step(step, checkpoints, folder)
        if cause := ruin.find_divergence(read_metrics(folder.metrics_file), step_number, manifest):
            if not allow_ruined:
                raise ruin.ruined_error(str(run), step_number, cause)
            notes.append(f"This model is ruined: {cause}.")
        base_checkpoint = adapted_checkpoint(folder, manifest)
        if adapter and base_checkpoint and not base:
            raise MegaplugError(
                f"The adapter belongs to the Megatron checkpoint {base_checkpoint}, which PEFT cannot load. "
                "Export that run first and name the result with --base, or drop --adapter."
            )
        source = FoundSource.of(folder, manifest, base)
        return cls(
            run=str(run),
            out=str(out),
            step=step_number,
            checkpoint=str(checkpoints.folder(step_number)),
            source=source.folder,
            pinned_by=str(source.run.path),
            base_checkpoint=base_checkpoint,
            adapter=adapter,
            vllm=vllm,
            dtype=dtype or config["model"]["params_dtype"],
            shard_gib=shard_gib,
            allow_ruined=allow_ruined,
            allow_mismatch=allow_mismatch,
            notes=notes,
        )


def checkpoints_of(folder: RunFolder, manifest: dict[str, Any]) -> Checkpoints:
    """Find a run's checkpoints, even if the run folder has moved since it was trained."""
    recorded = resolve_run_path(manifest, manifest["config"]["checkpoint"]["save"])
    save = Path(recorded or folder.path / "checkpoints")
    if "out" in manifest and save.is_relative_to(manifest["out"]):
        save = folder.path / save.relative_to(manifest["out"])
    return Checkpoints(save)


def _choose_step(step: int | str, checkpoints: Checkpoints, folder: RunFolder) -> tuple[int, list[str]]:
    """Turn the value of --step into the number of a saved step, and return it with any notes for the user."""
    steps = checkpoints.steps()
    if not steps:
        raise MegaplugError(f"{checkpoints.path} holds no complete checkpoint. Train until the run has saved one.")
    if step == "latest":
        # This is not max(steps): if the latest step's folder is gone, an earlier one must not be exported instead.
        return checkpoints.latest(), []
    if step == "best":
        return _best_step(folder, checkpoints)
    if not str(step).isdecimal() or int(step) not in steps:
        raise MegaplugError(f"--step takes latest, best or a saved step ({', '.join(map(str, steps))}), not {step}.")
    return int(step), []


def _best_step(folder: RunFolder, checkpoints: Checkpoints) -> tuple[int, list[str]]:
    metrics = read_metrics(folder.metrics_file)
    losses = validation_losses(metrics)
    if judged := best_by_callback(folder, checkpoints, metrics):
        best, why = judged
        notes = [f"Step {best} is {why}."]
    elif (lowest := checkpoints.best(losses)) is not None:
        best = lowest
        note = describe_unsaved_best(losses, best)
        notes = [f"{note[0].upper()}{note[1:]}."] if note else []
    else:
        raise MegaplugError(f"No checkpoint of {folder.path} has a validation loss, so none is best. Drop --step.")
    last = checkpoints.latest()
    if last and passes_over_unvalidated(best, last, losses):
        notes.append(f"The last step was never validated, so it may be better. --step {last} writes it.")
    return best, notes
