"""What the kernels need to know of the GPU, to choose their tiles."""

from functools import cache
from typing import NamedTuple

import torch


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    shared_bytes: int
    """The shared memory that one program of a kernel can have."""

    @property
    def has_little_shared_memory(self) -> bool:
        """This is true of sm_86, sm_89 and sm_120, which have 99 KiB. The A100 has 163, and the H100 and B200 227."""
        return self.shared_bytes < 163 * 1024


_INTERPRETER = Card("Triton's interpreter", (9, 0), 227 * 1024)


@cache
def card_of(device: torch.device) -> Card:
    """Call it as `cards.card_of`, so that a test can replace it and pose as another card."""
    if device.type != "cuda":
        return _INTERPRETER
    gpu = torch.cuda.get_device_properties(device)
    return Card(gpu.name, (gpu.major, gpu.minor), gpu.shared_memory_per_block_optin)  # type: ignore[attr-defined]
