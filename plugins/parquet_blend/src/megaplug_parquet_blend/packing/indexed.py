"""Write documents as Megatron's .bin and .idx files, holding none of them in memory.

The index is a header, then each sequence's length (int32), then each one's byte offset (int64), and then the number
of sequences before each document and after the last (int64).
"""

import struct
from collections.abc import Iterable
from shutil import copyfileobj
from tempfile import TemporaryFile
from typing import IO

from megaplug_parquet_blend.packing.documents import Part, cut
from megaplug_parquet_blend.packing.tally import Tally

PREFIX = "text"
_MAGIC, _VERSION = b"MMIDIDX\0\0", 1
_CODES = {"<u2": 8, "<i4": 4}
_LONGEST = 1 << 20


def sequence_size(seq_length: int, input_bytes: int | None) -> int:
    """Megatron shuffles and holds out whole sequences, so even a corpus of one document needs a thousand or so."""
    return max(seq_length, min(_LONGEST, input_bytes // 4096) if input_bytes else _LONGEST)


def write_indexed(
    data: IO[bytes], index: IO[bytes], parts: Iterable[Part], size: int, vocab_size: int, tally: Tally
) -> int:
    """Return the number of sequences."""
    dtype = "<u2" if vocab_size <= 1 << 16 else "<i4"
    sequences, goes_on = 0, False
    with TemporaryFile() as lengths, TemporaryFile() as offsets, TemporaryFile() as ends:
        ends.write(struct.pack("<q", 0))
        for piece, is_last in cut(parts, size, overlap=0):
            lengths.write(struct.pack("<i", len(piece)))
            offsets.write(struct.pack("<q", data.tell()))
            data.write(piece.astype(dtype).tobytes())
            sequences += 1
            if is_last:
                ends.write(struct.pack("<q", sequences))
            tally.counts.update(tokens=len(piece), supervised_tokens=len(piece), documents_split=goes_on and is_last)
            goes_on = not is_last
        index.write(_MAGIC + struct.pack("<QBQQ", _VERSION, _CODES[dtype], sequences, ends.tell() // 8))
        for column in (lengths, offsets, ends):
            column.seek(0)
            copyfileobj(column, index)
    return sequences
