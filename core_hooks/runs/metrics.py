"""metrics.jsonl: one line a step."""

import json
import math
from pathlib import Path
from typing import Any


class MetricsFile:
    def __init__(self, path: Path, resumed_step: int) -> None:
        """Open for appending, dropping the lines of steps that the resumed checkpoint does not hold."""
        self._path = path
        self._last: dict[str, Any] = {}
        self._last_start = self._end = 0
        path.touch()
        with path.open("r+b") as file:
            for line in file:
                if not line.endswith(b"\n") or (row := json.loads(line))["step"] > resumed_step:
                    break
                self._last, self._last_start, self._end = row, self._end, self._end + len(line)
            file.truncate(self._end)

    def record(self, step: int, **values: Any) -> None:
        """Start the line of `step`, or add to it: validation comes after the step itself."""
        if self._last.get("step") != step:
            self._last, self._last_start = {"step": step}, self._end
        self._last |= {name: _finite(value) for name, value in values.items()}
        with self._path.open("r+b") as file:
            file.seek(self._last_start)
            file.write(json.dumps(self._last, allow_nan=False).encode() + b"\n")
            self._end = file.truncate()


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity; they are written as null."""
    if isinstance(value, dict):
        return {name: _finite(item) for name, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
