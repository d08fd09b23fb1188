"""Keep a folder of Bridge's checkpoints usable, whenever the run is killed.

Bridge writes a step's folder, and then rewrites two tracker files in place: a copy of the step's train state, and the
step's number. Writing the number commits the checkpoint. Before any of that, we create an empty marker file beside the
step's folder, so that a repair deletes only what one of our own saves left unfinished.
"""

import os
import re
import shutil
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from core_hooks.runs.disk import reporting_full_disk

CHECKSUMS = "checksums.json"
PROVENANCE = "provenance.json"

READER_THREADS = 8
"""A rank verifies a checkpoint's files in this many threads."""

_TRAIN_STATE = "train_state.pt"
_STATE_TRACKER = f"latest_{_TRAIN_STATE}"
_STEP_TRACKER = "latest_checkpointed_iteration.txt"
_SAVING_PREFIX = ".saving-"
_DELETING_PREFIX = ".deleting-"


def saved_step(checkpoints: str | None) -> int:
    """Return the step of the latest complete checkpoint in that folder, or 0."""
    return Checkpoints(Path(checkpoints)).latest() if checkpoints else 0


def saved_steps(checkpoints: str | None) -> list[int]:
    """Return the steps of all the complete checkpoints in that folder."""
    return Checkpoints(Path(checkpoints)).steps() if checkpoints else []


def checkpoint_in(path: str | None, step: int | None = None) -> Path | None:
    """Return the Megatron checkpoint that `path` stands for, or None.

    That is `path` itself if it is one checkpoint. In a folder of checkpoints it is `step`, or else the latest.
    """
    if not path or "://" in path:
        return None
    if any(Path(path, name).is_file() for name in ("metadata.json", ".metadata", _TRAIN_STATE)):
        return Path(path)
    step = step or saved_step(path)
    return Checkpoints(Path(path)).folder(step) if step else None


def step_of(checkpoint: Path) -> int:
    """Return the step of one checkpoint, which the user may have renamed. A converter's checkpoint has step 0."""
    if named := re.fullmatch(r"iter_(\d+)", checkpoint.name):
        return int(named[1])
    import torch

    try:
        return int(torch.load(checkpoint / _TRAIN_STATE, map_location="cpu", weights_only=True)["step"])
    except Exception:  # noqa: BLE001 - A pickle can raise any exception. The checkpoint's verification reports it.
        return 0


def writer_rank(file_name: str) -> int:
    """Return the rank that wrote a checkpoint's file. Its node may still have the file in the page cache."""
    shard = re.match(r"__(\d+)_", file_name)
    return int(shard[1]) if shard else 0


@dataclass(frozen=True)
class Checkpoints:
    """Any process may read the folder. Only rank 0 of the run that holds its lock may change it."""

    path: Path

    def folder(self, step: int) -> Path:
        return self.path / f"iter_{step:07d}"

    def latest(self) -> int:
        """Return the latest complete step, or 0.

        The trackers decide. If both are lost, the highest step does, so that a checkpoint is never taken for absent.
        """
        # A repair in another process rewrites the trackers and then removes the markers, so read the markers first.
        saving_steps = self._steps_with_prefix(_SAVING_PREFIX)
        tracked_step = self._read_step_tracker()
        if saving_steps and tracked_step:
            return tracked_step
        steps = self._steps_with_prefix("iter_")
        state_step = next((step for step in reversed(steps) if self._state_tracker_matches(step)), 0)
        complete = (step for step in steps if step not in saving_steps or (self.folder(step) / CHECKSUMS).exists())
        return state_step or tracked_step or max(complete, default=0)

    def has_tracker(self) -> bool:
        """Return whether Bridge would find a checkpoint here."""
        return bool(self._read_step_tracker() or _read_or_empty(self.path / _STATE_TRACKER))

    def steps(self) -> list[int]:
        """Return the steps of the complete checkpoints, oldest first."""
        latest = self.latest()
        return [step for step in self._steps_with_prefix("iter_") if step <= latest]

    @staticmethod
    def config_in(folder: Path) -> dict[str, Any]:
        """Return the config that Bridge saved with one checkpoint. It is empty if the checkpoint has none."""
        import yaml

        file = folder / "run_config.yaml"
        return yaml.safe_load(file.read_bytes()) if file.is_file() else {}

    def best(self, losses: Mapping[int, float]) -> int | None:
        """Return the saved step that has the lowest of these validation losses."""
        return min((step for step in self.steps() if step in losses), key=losses.__getitem__, default=None)

    def begin(self, step: int) -> None:
        """Mark `step` as being saved, and clear its folder. Call this before any rank writes it."""
        self.path.mkdir(parents=True, exist_ok=True)
        if self.latest() >= step:
            # The user went back to an earlier checkpoint. The trackers must not name a step that is overwritten.
            self._write_trackers(max((each for each in self.steps() if each < step), default=0))
        self._saving_marker(step).touch()
        self._delete(step)

    def sync_committed(self) -> int:
        """Flush what Bridge has committed to disk, so that it survives a power cut. Return the latest step."""
        latest = self.latest()
        for step in self._steps_with_prefix(_SAVING_PREFIX):
            if step <= latest:
                for file in [*self.folder(step).rglob("*"), self.path / _STATE_TRACKER, self.path / _STEP_TRACKER]:
                    fsync_file(file)
                self._saving_marker(step).unlink()
        return latest

    def repair(self) -> None:
        """Remove what a killed run left unfinished. If this is killed too, the next repair finishes the job."""
        for half_deleted in self.path.glob(f"{_DELETING_PREFIX}*"):
            shutil.rmtree(half_deleted)
        latest = self.latest()
        saving_steps = self._steps_with_prefix(_SAVING_PREFIX)
        if not saving_steps:
            return
        for step in saving_steps:
            if step > latest:
                self._delete(step)
        if not latest or (self.folder(latest) / _TRAIN_STATE).exists():
            self._write_trackers(latest)
        for step in saving_steps:
            self._saving_marker(step).unlink()

    def restore_trackers(self, step: int) -> None:
        """If a tracker is lost or damaged, point both to `step`, which the caller has verified."""
        latest = self.latest()
        are_intact = self._read_step_tracker() == latest and self._state_tracker_matches(latest)
        if not are_intact and (self.folder(step) / _TRAIN_STATE).exists():
            self._write_trackers(step)

    def prune(self, count: int, spared: Collection[int | None]) -> None:
        """Keep the `spared` steps and the latest `count`. The latest one always stays."""
        self.discard([step for step in self.steps()[: -max(1, count)] if step not in spared])

    def discard(self, steps: Collection[int]) -> None:
        """Delete these steps. A symbolic link stays, because the user made it."""
        for step in steps:
            if not self.folder(step).is_symlink():
                self._delete(step)

    def _saving_marker(self, step: int) -> Path:
        return self.path / f"{_SAVING_PREFIX}{step}"

    def _delete(self, step: int) -> None:
        if self.folder(step).exists():
            # The folder is renamed first, so that half a checkpoint never has a checkpoint's name.
            shutil.rmtree(self.folder(step).rename(self.path / f"{_DELETING_PREFIX}{step}"))

    def _write_trackers(self, step: int) -> None:
        """Point both trackers to `step`. Step 0 removes them."""
        state_tracker = self.path / _STATE_TRACKER
        step_tracker = self.path / _STEP_TRACKER
        if step:
            write_atomically(state_tracker, (self.folder(step) / _TRAIN_STATE).read_bytes())
            write_atomically(step_tracker, str(step).encode())
        else:
            state_tracker.unlink(missing_ok=True)
            step_tracker.unlink(missing_ok=True)

    def _read_step_tracker(self) -> int:
        """Return the step that the tracker names, or 0 if it is missing or damaged."""
        text = _read_or_empty(self.path / _STEP_TRACKER).strip()[:18]
        return int(text) if text.isdigit() else 0

    def _state_tracker_matches(self, step: int) -> bool:
        """Bridge copies a step's train state to the tracker only once the step's folder is complete."""
        state = _read_or_empty(self.path / _STATE_TRACKER)
        return bool(state) and state == _read_or_empty(self.folder(step) / _TRAIN_STATE)

    def _steps_with_prefix(self, prefix: str) -> list[int]:
        numbers = (path.name.removeprefix(prefix) for path in self.path.glob(f"{prefix}*"))
        return sorted(int(number) for number in numbers if number.isdecimal())


def _read_or_empty(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return b""


def write_atomically(file: Path, content: bytes) -> None:
    """Replace a file atomically, so that a reader finds either the old content or the new."""
    temporary = file.with_name(f"{file.name}.tmp")
    with reporting_full_disk(file.parent):
        temporary.write_bytes(content)
        fsync_file(temporary)
        temporary.replace(file)


def fsync_file(file: Path) -> None:
    if file.is_file():
        with file.open("rb") as opened:
            os.fsync(opened.fileno())
