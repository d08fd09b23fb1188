"""Python values between ranks."""

import torch


def gather[T](value: T) -> list[T]:
    """Every rank's `value`, on every rank."""
    values = [value] * torch.distributed.get_world_size()
    if len(values) > 1:
        torch.distributed.all_gather_object(values, value)
    return values
