"""Recognise a full disk."""

import errno
import os
import shutil
import traceback
from pathlib import Path


def full_disk(*folders: str | Path | None, error: BaseException | None = None) -> str | None:
    """The message for a run that ran out of space. torch's writers often hide the cause, so look as well."""
    disks = [each for each in folders if each and Path(each).is_dir()]
    full = [each for each in disks if (usage := shutil.disk_usage(each)).free < 2**16 and usage.total]
    text = "".join(traceback.format_exception(error)) if error else ""
    if not (full or (disks and any(os.strerror(code) in text for code in (errno.ENOSPC, errno.EDQUOT)))):
        return None
    where = full[0] if full else f"{disks[0]}, or another that the run writes to,"
    return (
        f"The disk of {where} is full. Every complete checkpoint is kept. Free some space and give the same "
        "command again; --keep N limits how many checkpoints a run holds."
    )
