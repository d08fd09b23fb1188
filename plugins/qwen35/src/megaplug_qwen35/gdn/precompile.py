"""Compile FlashQLA's kernels before the run, divided among several processes.

Every process makes the calls that a run can make, while TileLang only records the kernels that they ask for. All
therefore come to the same list, and each compiles its own share of it. No kernel is launched.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import z3
from torch import Tensor

from core_hooks import Seam

_TORCH_COMPILERS = (
    Seam("torch:compile", "importing FlashQLA without Dynamo", check_at_start=False),
    Seam("torch.compiler:disable", "importing FlashQLA without Dynamo", check_at_start=False),
)
_COMPILE_KERNEL = Seam("tilelang.jit:JITImpl.__call__", "listing FlashQLA's kernels", check_at_start=False)

_CHUNK_SIZE = 64
_HEAD_DIM = 128


def compile_share(share: int, shares: int, **shape: Any) -> None:
    """Compile one share of the kernels. They are assigned in zigzag order, so a slow one is paired with a fast one."""
    # TileLang proves its indices with Z3, whose Hermite normal form cuts cost a quarter of the time for no gain.
    z3.set_param("smt.arith.enable_hnf", False)
    _import_without_dynamo()
    for index, compile_kernel in enumerate(kernels_needed(**shape)):
        if index % (2 * shares) in (share, 2 * shares - 1 - share):
            compile_kernel()


def _import_without_dynamo() -> None:
    """FlashQLA's decorators import Dynamo and Inductor, which takes as long as all other imports. No job uses them."""
    with contextlib.ExitStack() as stack:
        for decorator in _TORCH_COMPILERS:
            stack.enter_context(decorator.replaced(lambda function: function))
        import flash_qla  # noqa: F401


def kernels_needed(heads: int, dtype: str, packed: bool, keeps_states: bool) -> list[partial[Any]]:
    """Return a call that compiles each kernel. Those with the longest source take longest, and come first."""
    with _recording_kernels() as requested:
        for sample_count in _sample_counts(heads):
            make_inputs = partial(_empty_inputs, sample_count, heads, getattr(torch, dtype))
            cu_seqlens = torch.arange(sample_count + 1, dtype=torch.int32, device="cuda") * _CHUNK_SIZE
            _call_every_variant(make_inputs, cu_seqlens, packed, keeps_states)
    return sorted(requested.values(), key=lambda kernel: -len(kernel.func.func_source))  # type: ignore[attr-defined]


def _sample_counts(heads: int) -> list[int]:
    """Return sample counts that reach every kernel. FlashQLA splits the heads while too few samples fill the GPU."""
    enough_samples = math.ceil(torch.cuda.get_device_properties().multi_processor_count / heads)
    return [2**power for power in range(enough_samples.bit_length(), -1, -1)]


def _call_every_variant(
    make_inputs: Callable[[], list[Tensor]], cu_seqlens: Tensor, packed: bool, keeps_states: bool
) -> None:
    from flash_qla import chunk_gated_delta_rule

    if keeps_states:
        from megaplug_qwen35.gdn.kept_states import gated_delta_rule, whole_heads

        q, k, v, g, beta = make_inputs()
        with whole_heads():
            gated_delta_rule(q, k, v, g, beta, cu_seqlens).sum().backward()
    rule = partial(chunk_gated_delta_rule, cu_seqlens=cu_seqlens)
    # FlashQLA splits long samples, with kernels of their own. The second call forces short samples down that path.
    calls = [(partial(rule, auto_cp=False), make_inputs()), (partial(rule, force_intra_cp=True), make_inputs())]
    if not packed:
        # A batch of several unpacked rows runs without `cu_seqlens`. FlashQLA makes some for a single row.
        rows = [tensor.view(-1, _CHUNK_SIZE, *tensor.shape[2:]) for tensor in make_inputs()]
        calls.append((partial(chunk_gated_delta_rule, auto_cp=False), rows))
    for call, inputs in calls:
        call(*inputs)[0].sum().backward()
        with torch.no_grad():
            call(*inputs)


def _empty_inputs(sample_count: int, heads: int, dtype: torch.dtype) -> list[Tensor]:
    """Return q, k, v, g and beta for samples of one chunk each, as both Core and the fused layer make them."""
    empty = partial(torch.empty, 1, sample_count * _CHUNK_SIZE, heads, device="cuda", requires_grad=True)
    qkv = [empty(_HEAD_DIM, dtype=dtype) for _ in range(3)]
    gates = [empty(dtype=torch.float32) for _ in range(2)]
    return [*qkv, *gates]


@contextlib.contextmanager
def _recording_kernels() -> Iterator[dict[Any, partial[Any]]]:
    """Have TileLang record each kernel that is asked for, and return a function that does nothing in its place."""
    requested: dict[Any, partial[Any]] = {}

    def record(factory: Any, *args: Any, **kwargs: Any) -> Callable[..., None]:
        requested.setdefault((id(factory), args, *kwargs.items()), partial(factory, *args, **kwargs))
        return lambda *tensors: None

    with _COMPILE_KERNEL.replaced(record):
        yield requested
