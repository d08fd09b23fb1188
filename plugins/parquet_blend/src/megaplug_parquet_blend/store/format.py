"""The packed Parquet format: Bridge's three columns, and a header of ours."""

import json
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa

from core_hooks import MegaplugError

VERSION = 1
HEADER_KEY = b"megaplug"
SUFFIXES = (".parquet", ".pq")
SCHEMA = pa.schema(
    [("input_ids", pa.list_(pa.int64())), ("loss_mask", pa.list_(pa.int8())), ("seq_start_id", pa.list_(pa.int64()))]
)

LEARNED = np.uint32(1 << 31)
"""In memory and in the index, a token's top bit is its mask entry: whether the next token is learned."""
ID = np.uint32((1 << 31) - 1)


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


@dataclass(frozen=True)
class Header:
    tokenizer: str
    tokenizer_digest: str
    vocab_size: int
    pad_id: int
    chat_template: str
    pack_size: int
    pad_multiple: int
    format_version: int = VERSION

    def metadata(self) -> dict[bytes, str]:
        return {HEADER_KEY: json.dumps(asdict(self))}

    @classmethod
    def read(cls, metadata: dict[bytes, bytes] | None, path: Path) -> Self | None:
        """None for a file that Bridge or another tool wrote."""
        if not metadata or HEADER_KEY not in metadata:
            return None
        try:
            values = json.loads(metadata[HEADER_KEY])
            if values["format_version"] > VERSION:
                raise MegaplugError(
                    f"{path} has format version {values['format_version']}, and this release reads up to {VERSION}. "
                    "Upgrade megaplug-parquet-blend, or pack the data again."
                )
            return cls(**{field.name: values[field.name] for field in fields(cls)})
        except (ValueError, KeyError, TypeError) as error:
            raise MegaplugError(f"{path} has a damaged header ({error!r}). Pack the data again.") from error


def round_up[T: (int, np.ndarray)](value: T, multiple: int) -> T:
    return -(-value // multiple) * multiple
