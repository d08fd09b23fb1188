"""A plugin: CUDA graphs on a CPU, with the rules that make them hard to use.

A capture runs no kernel, so reading a value fails. A replay runs no Python: it repeats each operation on the same
addresses. A pool gives memory that was freed to the next allocation of that size. Each rank writes to PROBE_OUT
how many graphs it has captured, and how many replays there were.
"""

import contextlib
import os
from collections import defaultdict
from functools import partial
from pathlib import Path

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from core_hooks import Speedup, hookimpl

CAPTURING, REPLAYED = [], []
aten = torch.ops.aten
ALLOCATIONS = {aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten.new_empty_strided}


def at(address, size, like):
    storage = torch._C._construct_storage_from_data_pointer(address, torch.device("cpu"), size)
    return torch.empty(0, dtype=like.dtype).set_(storage, like.storage_offset(), like.size(), like.stride())


class Pool:
    def __init__(self):
        self.blocks, self.users, self.free = {}, {}, defaultdict(list)

    def allocate(self, like):
        for address in [address for address, user in self.users.items() if user.expired()]:
            del self.users[address]
            self.free[len(self.blocks[address])].append(address)
        size = max(like.untyped_storage().nbytes(), 1)
        if not self.free[size]:
            block = torch.full([size], 255, dtype=torch.uint8)  # NaN, as a float
            self.blocks[block.data_ptr()] = block
            self.free[size].append(block.data_ptr())
        tensor = at(address := self.free[size].pop(), size, like)
        self.users[address] = StorageWeakRef(tensor.untyped_storage())
        return tensor


class Graph:
    def __init__(self):
        self.pool, self.operations, self.outside = None, [], []

    def record(self, function, arguments, options, results=()):
        with _disable_current_modes():
            self.operations.append(
                (function, *tree_map_only(torch.Tensor, self.address, (arguments, options, results)))
            )

    def reset(self):
        self.operations = None

    def address(self, tensor):
        if tensor._is_zerotensor():
            return tensor
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in self.pool.blocks:
            self.outside.append((StorageWeakRef(storage), len(self.operations)))
        return at(storage.data_ptr(), storage.nbytes(), tensor)

    def call(self, function, arguments, options, examples):
        """Record a function that returns new tensors like these."""
        with _disable_current_modes():
            results = tree_map_only(torch.Tensor, self.pool.allocate, examples)
        if getattr(function, "overloadpacket", None) not in ALLOCATIONS:
            self.record(function, arguments, options, results)
        return results

    @torch.no_grad()
    def replay(self):
        for storage, index in self.outside:
            assert not storage.expired(), f"{self.operations[index][0]} reads memory that has been freed"
        for function, arguments, options, results in self.operations:
            found = tree_leaves(finished(function(*arguments, **options)))
            for target, value in zip(tree_leaves(results), found, strict=False):
                target.copy_(value)
        REPLAYED.append(self)
        if folder := os.environ.get("PROBE_OUT"):
            Path(folder, f"graphs-{torch.distributed.get_rank()}").write_text(f"{len(set(REPLAYED))} {len(REPLAYED)}")


def finished(results):
    """Wait for a collective, and return its results with a handle that does nothing more."""

    def wait(work):
        torch.distributed.Work.unbox(work).wait()
        future = torch.futures.Future()
        future.set_result(None)
        return torch._C._distributed_c10d._create_work_from_future(future).boxed()

    return tree_map_only(torch.ScriptObject, wait, results)


def on_meta(tensor):
    return torch.empty_strided(tensor.size(), tensor.stride(), dtype=tensor.dtype, device="meta")


class Capture(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        (graph,), options = CAPTURING, options or {}
        if function.is_view or function.overloadpacket in (aten._efficientzerotensor, aten._unsafe_view):
            return function(*arguments, **options)
        if function.namespace == "c10d":
            # It runs now too, on what its buffers happen to hold. So a rank that captures alone hangs, as with NCCL.
            graph.record(function, arguments, options)
            return finished(function(*arguments, **options))
        if function._schema.is_mutable:
            graph.record(function, arguments, options)
            return options["out"] if "out" in options else arguments[0]
        meta_options = options | {"device": "meta"} if "device" in options else options
        examples = function(*tree_map_only(torch.Tensor, on_meta, arguments), **meta_options)
        return graph.call(function, arguments, options, examples)


@contextlib.contextmanager
def capture(graph, pool, stream, mode):
    graph.pool = pool
    CAPTURING.append(graph)
    with Capture():
        yield
    CAPTURING.pop()


def triton_launch(launch):
    def launch_or_record(executor, *arguments, **options):
        if not CAPTURING:
            return launch(executor, *arguments, **options)
        return CAPTURING[0].record(partial(launch, executor), arguments, options)

    return launch_or_record


def as_kernel(function, *arguments):
    """For a stand-in of a kernel, which reads values as the kernel would."""
    if not CAPTURING:
        return function(*arguments)
    with _disable_current_modes():
        examples = function(*tree_map_only(torch.Tensor, torch.zeros_like, arguments))
    return CAPTURING[0].call(function, arguments, {}, examples)


def destroy_groups(destroy, *group):
    assert not any(graph.operations is not None for graph in REPLAYED), "NCCL would wait for the graphs for ever"
    destroy(*group)


STAND_INS = {"CUDAGraph": Graph, "graph": capture, "graph_pool_handle": Pool}


def install(chunk):
    from triton.runtime.interpreter import GridExecutor

    from megaplug_fast.kernels.triton import convolution
    from megaplug_fast.ops import delta_inputs, mamba

    vars(torch.cuda).update(STAND_INS)
    torch.distributed.destroy_process_group = partial(destroy_groups, torch.distributed.destroy_process_group)
    GridExecutor.__call__ = triton_launch(GridExecutor.__call__)
    for module, forward in [(delta_inputs, "convolve"), (mamba, "convolve_channels")]:
        for name in (forward, f"{forward}_backward"):
            function = getattr(module, name)
            # The probe replaces these by plain torch. The real ones launch Triton kernels, which are recorded already.
            if function is not getattr(convolution, name):
                setattr(module, name, partial(as_kernel, function))


@hookimpl
def megaplug_speedups():
    yield Speedup(name="graphs_on_cpu", install=install)
