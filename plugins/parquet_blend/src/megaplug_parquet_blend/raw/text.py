"""Open a possibly compressed file as bytes or as text."""

import bz2
import codecs
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from core_hooks import MegaplugError

COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zstd", ".zip")
READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowException)
_HEAD = 1 << 20


@contextmanager
def unpacked(path: Path) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    """The content, and the file beneath it, whose position measures progress."""
    with ExitStack() as stack:
        file = stack.enter_context(path.open("rb"))
        magic = file.read(6)
        file.seek(0)
        content: Any = file
        if magic.startswith(b"\x1f\x8b"):
            content = stack.enter_context(gzip.open(file))
        elif magic.startswith(b"BZh"):
            content = stack.enter_context(bz2.open(file))
        elif magic.startswith(b"\xfd7zXZ"):
            content = stack.enter_context(lzma.open(file))
        elif magic.startswith(b"\x28\xb5\x2f\xfd"):
            content = io.BufferedReader(pa.CompressedInputStream(file, "zstd"))
        elif magic.startswith(b"PK\x03\x04"):
            archive = stack.enter_context(zipfile.ZipFile(file))
            names = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX" not in name]
            if len(names) != 1:
                raise MegaplugError(
                    f"{path} is an archive of {len(names)} files. Unpack it or, if it is a workbook, save it as CSV."
                )
            content = stack.enter_context(archive.open(names[0]))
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
