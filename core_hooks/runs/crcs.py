"""Verify a checkpoint that has no checksums. torch stores each tensor as a ZIP archive, and those have CRC-32s."""

import json
import mmap
import os
import zipfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

from core_hooks.api.errors import one_line
from core_hooks.runs.checkpoints import PROVENANCE, READER_THREADS, Checkpoints, writer_rank
from core_hooks.upstream.pickles import read_metadata


def find_crc_damage(folder: Path, rank: int, world_size: int) -> str | None:
    """Return what is wrong with this rank's shard of the checkpoint's files, or None."""
    is_torch_dist = (folder / ".metadata").exists() or any(folder.glob("*.distcp"))
    if not is_torch_dist:
        # Megatron's other checkpoint formats cannot be verified here.
        return None if any(folder.iterdir()) else "its folder is empty"

    # `name` is always the file that is being read, so that an error can name it.
    name = ".metadata"
    try:
        all_archives = read_metadata(folder / name).storage_data.values()
        archives = [each for each in all_archives if writer_rank(each.relative_path) % world_size == rank]
        with ThreadPoolExecutor(READER_THREADS) as pool:
            futures = [
                pool.submit(_verify_archive, folder / each.relative_path, each.offset, each.length) for each in archives
            ]
            for archive, future in zip(archives, futures, strict=True):
                name = archive.relative_path
                future.result()
        name = "train_state.pt"
        if (folder / name).exists():
            _verify_archive(folder / name)
        for name in ("metadata.json", PROVENANCE):
            if (folder / name).exists():
                json.loads((folder / name).read_bytes())
        name = "run_config.yaml"
        if (folder / name).exists() and _is_truncated(Checkpoints.config_in(folder)):
            return f"{name} is cut off"
    except OSError:
        raise
    except Exception as error:  # noqa: BLE001 - A damaged pickle or archive can raise any exception.
        return f"{name} is corrupt ({one_line(error)[:100]})"
    return None


def _is_truncated(config: Mapping[str, object]) -> bool:
    """Truncated YAML often still parses. Bridge sorts the sections, and `train` follows all those that a load reads."""
    return "model" not in config or ("checkpoint" in config and "train" not in config)


class _FileSlice(mmap.mmap):
    """Present a range of a file to zipfile as a whole file.

    A memory map must start on a page boundary, which is `lead_in` bytes before the range. Those bytes stay hidden,
    because they hold the end of the previous archive, which zipfile would take for the end of this one.
    """

    lead_in = 0

    def seekable(self) -> Literal[True]:
        return True

    def seek(self, position: int, whence: int = os.SEEK_SET, /) -> None:
        if whence == os.SEEK_SET:
            position += self.lead_in
        super().seek(position, whence)  # type: ignore[arg-type]

    def tell(self) -> int:
        return super().tell() - self.lead_in


def _verify_archive(path: Path, offset: int = 0, length: int = 0) -> None:
    """Raise if the archive at `offset` is damaged. By default the archive is the whole file."""
    lead_in = offset % mmap.ALLOCATIONGRANULARITY
    with (
        path.open("rb") as file,
        _FileSlice(file.fileno(), lead_in + length, offset=offset - lead_in, access=mmap.ACCESS_READ) as file_slice,
    ):
        file_slice.lead_in = lead_in
        archive = zipfile.ZipFile(file_slice)  # type: ignore[call-overload]
        if min(member.header_offset for member in archive.infolist()):
            raise zipfile.BadZipFile(f"no archive starts at byte {offset}")
        for member in archive.infolist():
            if not member.CRC:  # torch can be told to save without CRCs.
                continue
            with archive.open(member) as content:
                while content.read(2**18):  # zipfile compares the CRC on the last read.
                    pass
