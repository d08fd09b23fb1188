"""Open a possibly compressed file as bytes or as text."""

import bz2
import codecs
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any

import filetype
import pyarrow as pa

from core_hooks import MegaplugError

COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zstd", ".zip")
READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowException)
_HEAD = 1 << 20


@contextmanager
def _only_member(file: IO[bytes]) -> Iterator[IO[bytes]]:
    with zipfile.ZipFile(file) as archive:
        members = [each for each in archive.infolist() if not each.is_dir() and "__MACOSX" not in each.filename]
        if len(members) != 1:
            raise MegaplugError(f"{file.name} is an archive of {len(members)} files. Unpack it.")
        try:
            content = archive.open(members[0].filename)
        except RuntimeError as error:  # It needs a password, or a method that Python lacks.
            raise MegaplugError(f"Cannot open the archive {file.name} ({error}). Unpack it.") from error
        with content:
            yield content


_OPENERS: dict[str, Callable[[Any], Any]] = {
    "gz": gzip.open,
    "bz2": bz2.open,
    "xz": lzma.open,
    "zst": lambda file: io.BufferedReader(pa.CompressedInputStream(file, "zstd")),
    "zip": _only_member,
}


@contextmanager
def unpacked(path: Path) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    """The content, and the file beneath it, whose position measures progress."""
    kind = filetype.archive_match(path)
    with path.open("rb") as file, _OPENERS.get(kind and kind.extension, nullcontext)(file) as content:
        yield content, file


def read_head(path: Path) -> bytes:
    with unpacked(path) as (content, _):
        return content.read(_HEAD)


def encoding_of(head: bytes) -> str:
    """UTF-8, unless most of what is not ASCII says otherwise: a damaged byte must not garble the rest."""
    text = codecs.getincrementaldecoder("utf-8")("replace").decode(head)
    beyond_ascii = len(text) - len(text.encode("ascii", "ignore"))
    if "\0" not in text[:100] and 2 * text.count("\ufffd") <= beyond_ascii + head.count("\ufffd".encode()):
        return "utf-8"
    from charset_normalizer import from_bytes

    # Guesses among the other code pages are too often wrong; those need --encoding.
    candidates = ["utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
    match = from_bytes(head, cp_isolation=candidates, preemptive_behaviour=False).best()
    return match.encoding if match else "utf-8"


def undecodable_line(path: Path, encoding: str) -> int:
    """The number of the first line that is not in `encoding`."""
    with unpacked(path) as (content, _), io.TextIOWrapper(content, encoding, "replace") as text:
        line = 1
        while block := text.read(_HEAD):
            before, damage, _ = block.partition("\ufffd")
            line += before.count("\n")
            if damage:
                break
        return line
