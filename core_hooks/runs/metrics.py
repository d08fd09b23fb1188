"""metrics.jsonl: one line a step, and one of step 0 for the validation before the first."""

import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from core_hooks.api.errors import MegaplugError

type Row = dict[str, Any]


class MetricsFile:
    def __init__(self, path: Path, resumed_step: int) -> None:
        """Open for appending, dropping the lines of steps that the resumed checkpoint does not hold."""
        self._path = path
        self._last: dict[str, Any] = {}
        self._last_start = self._end = 0
        path.touch()
        with path.open("r+b") as file:
            for line in file:
                row = _parse(line)
                if row and resumed_step and row["step"] <= resumed_step and line.endswith(b"\n"):
                    self._last, self._last_start, self._end = row, file.tell() - len(line), file.tell()
            file.truncate(self._end)

    def record(self, step: int, /, **values: Any) -> None:
        """Start the line of `step`, or add to it: validation comes after the step itself."""
        if self._last.get("step") != step:
            self._last, self._last_start = {"step": step}, self._end
        if (
            line := self._last | {name: _finite(value) for name, value in values.items()}
        ) == self._last and self._last_start < self._end:
            return
        self._last = line
        with self._path.open("r+b") as file:
            file.seek(self._last_start)
            file.write(json.dumps(self._last, allow_nan=False).encode() + b"\n")
            self._end = file.truncate()


def read_metrics(path: Path) -> list[Row]:
    """Every step's values. The last line may be half written, by a run that is going or was killed."""
    lines = path.read_bytes().split(b"\n") if path.exists() else []
    rows = [_parse(line) for line in lines]
    for number, (line, row) in enumerate(zip(lines[:-1], rows, strict=False), 1):
        if row is None and line.strip():
            raise MegaplugError(f"{path}, line {number}, is not a step's JSON object. Mend or delete that line.")
    return [row for row in rows if row]


def read_steps(path: Path) -> list[Row]:
    """Without the validation before the first step."""
    return [row for row in read_metrics(path) if row["step"]]


def validation_losses(rows: Iterable[Row]) -> dict[int, float]:
    return {row["step"]: loss for row in rows if (loss := row.get("validation", {}).get("loss")) is not None}


def unsaved_best(losses: Mapping[int, float], best_saved: int | None) -> str | None:
    """What to tell the user if the lowest validation loss belongs to no checkpoint. Step 0 cannot have one."""
    best = min(filter(None, losses), key=losses.__getitem__, default=None)
    if best is None or best_saved is None or losses[best] >= losses[best_saved]:
        return None
    return (
        f"step {best} had the best validation loss, {losses[best]:.4f}, but has no checkpoint (--keep N saves the "
        f"best step); of those saved, step {best_saved} is best, with {losses[best_saved]:.4f}"
    )


def _parse(line: bytes) -> Row | None:
    try:
        row = json.loads(line)
    except ValueError:
        return None
    if not (isinstance(row, dict) and isinstance(row.get("step"), int)):
        return None
    return row if all(isinstance(row.get(name), int | float | None) for name in ("loss", "tokens", "seconds")) else None


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity; they are written as null."""
    if isinstance(value, dict):
        return {name: _finite(item) for name, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
