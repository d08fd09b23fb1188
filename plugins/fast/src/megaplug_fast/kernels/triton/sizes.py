"""Arithmetic for launches. Triton's own functions cost the host microseconds a call, since kernels may use them too."""


def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(count: int) -> int:
    """The smallest that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()
