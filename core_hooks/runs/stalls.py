"""Work out which rank the others wait for, from a file that each rank writes while its step is overdue."""

import json
import time
from dataclasses import asdict, dataclass
from pathlib import Path

RESUME = "Every complete checkpoint is kept, and the same command resumes."
_FRESH_SECONDS = 50
"""Several times the interval between a rank's writes, and more than the clocks of a cluster differ."""


@dataclass(frozen=True)
class Status:
    place: str
    """Where the main thread is."""

    still: int
    """Seconds for which it has not moved."""

    collectives: dict[str, int]
    """How many this rank has entered, in each of its process groups."""


@dataclass(frozen=True)
class Stuck:
    text: str
    still: float
    """Seconds for which none of those ranks has moved."""


class Stalls:
    def __init__(self, run_folder: Path, world_size: int) -> None:
        self._files = [run_folder / ".stalls" / str(rank) for rank in range(world_size)]

    def write(self, rank: int, status: Status) -> None:
        file = self._files[rank]
        file.parent.mkdir(exist_ok=True)
        scratch = file.with_suffix(".tmp")
        scratch.write_text(json.dumps([time.time(), asdict(status)]))
        scratch.replace(file)

    def clear(self, rank: int) -> None:
        self._files[rank].unlink(missing_ok=True)

    def stuck(self) -> Stuck | None:
        """The ranks that write nothing, or else those that hold up a collective and wait in none."""
        statuses = {rank: status for rank, file in enumerate(self._files) if (status := _read(file))}
        if not statuses:
            return None
        if silent := [rank for rank in range(len(self._files)) if rank not in statuses]:
            return Stuck(f"{_named(silent)} stuck, and gave no sign of life.", float("inf"))
        counts: dict[str, set[int]] = {}
        for status in statuses.values():
            for group, count in status.collectives.items():
                counts.setdefault(group, set()).add(count)
        late = {
            rank: status
            for rank, status in statuses.items()
            if any(count < max(counts[group]) for group, count in status.collectives.items())
            and not any(count > min(counts[group]) for group, count in status.collectives.items())
        }
        if late:
            text = f"{_named(list(late))} stuck in {late[min(late)].place}, while the others wait."
            return Stuck(text, min(status.still for status in late.values()))
        # Sends and receives are not counted, so a pipeline shows only where its ranks stand.
        places: dict[str, list[int]] = {}
        for rank, status in statuses.items():
            places.setdefault(status.place, []).append(rank)
        text = " ".join(f"{_named(ranks)} in {place}." for place, ranks in list(places.items())[:8])
        return Stuck(f"No rank moves. {text}", min(status.still for status in statuses.values()))


def _read(file: Path) -> Status | None:
    try:
        written, fields = json.loads(file.read_bytes())
    except (OSError, ValueError):
        return None
    return Status(**fields) if time.time() - written < _FRESH_SECONDS else None


def _named(ranks: list[int]) -> str:
    if len(ranks) == 1:
        return f"Rank {ranks[0]} is"
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"Ranks {', '.join(map(str, ranks[:8]))}{more} are"
