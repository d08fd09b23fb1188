"""Notice on a resume that the teacher's folder holds other weights, as after it was trained further."""

import hashlib
from pathlib import Path

_BLOCKS_PER_FILE = 512
_BLOCK_BYTES = 4096


def sampled_checksum(folder: str) -> str:
    """Read evenly spaced blocks. Training changes whole matrices, and a whole teacher may take minutes to read."""
    checksum = hashlib.blake2b(digest_size=8)
    for file in sorted([*Path(folder).glob("*.safetensors"), *Path(folder).glob("*model*.bin")]):
        size = file.stat().st_size
        with file.open("rb", buffering=0) as stream:
            for start in range(0, size, max(_BLOCK_BYTES, size // _BLOCKS_PER_FILE)):
                stream.seek(start)
                checksum.update(stream.read(_BLOCK_BYTES))
    return checksum.hexdigest()
