"""What a pack did, and what it left out."""

from collections.abc import Mapping
from dataclasses import dataclass

_LOSSES = {
    "overlong_dropped": "Dropped as longer than the sequence length",
    "truncated": "Truncated to the sequence length",
    "without_target": "Dropped for having no assistant text to learn",
    "reasoning_dropped": "Turns whose reasoning the chat template leaves out",
    "tool_calls_dropped": "Tool calls that the chat template leaves out",
}


def describe_losses(counts: Mapping[str, int], first: Mapping[str, str]) -> list[str]:
    return [f"{text}: {counts[key]:,} (first at {first[key]})." for key, text in _LOSSES.items() if counts.get(key)]


@dataclass(frozen=True, kw_only=True)
class PackReport:
    """`tokens` counts the positions that the model sees, and `efficiency` is their share of all rows' positions."""

    out: str
    seq_length: int
    rows: int
    efficiency: float
    records: int
    conversations: int
    tokens: int
    supervised_tokens: int
    overlong_dropped: int = 0
    truncated: int = 0
    without_target: int = 0
    reasoning_dropped: int = 0
    tool_calls_dropped: int = 0
    notes: list[str]

    def __str__(self) -> str:
        summary = (
            f"Packed {self.conversations:,} of {self.records:,} conversations into {self.rows:,} rows of "
            f"{self.seq_length:,} tokens in {self.out}: {self.efficiency:.1%} full, "
            f"{self.supervised_tokens:,} of {self.tokens:,} tokens supervised."
        )
        return "\n".join([summary, *self.notes])
