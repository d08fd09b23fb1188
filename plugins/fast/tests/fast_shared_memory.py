"""A script that compiles the fused layers' Triton kernels for GPUs that are not there, and prints what they need.

It reads JSON: a list of [capability, is_whole, target, arguments]. The last two are a compile job of
`megaplug_fast.precompile`, which runs on meta tensors. Unless `is_whole`, a compilation stops once shared memory has
been allocated. That spares LLVM and ptxas, which take most of the time.
"""

import json
import pkgutil
import sys
from types import SimpleNamespace

import torch
import triton
from fast_cards import pose_as
from triton._C.libtriton import ir, nvidia, passes
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptx_version_from_options
from triton.runtime import JITFunction, driver

from megaplug_fast.precompile.dummies import Dummies

compile_whole, launch = triton.compiler.compile, JITFunction.run
job = SimpleNamespace(capability=None, is_whole=False, needs=None)


def allocate(source, target, options):
    """Run Triton's stages up to the passes that lay out shared memory, and Blackwell's tensor memory."""
    backend, context = triton.compiler.make_backend(target), ir.context()
    options = backend.parse_options(options)
    ir.load_dialects(context)
    backend.load_dialects(context)
    module = source.make_ir(
        target, options, backend.get_codegen_implementation(options), backend.get_module_map(), context
    )
    for stage in (backend.make_ttir, backend.make_ttgir):
        module = stage(module, {}, options, target.arch)
    manager = ir.pass_manager(context)
    passes.ttgpuir.add_combine_tensor_select_and_if(manager)
    passes.ttgpuir.add_allocate_warp_groups(manager)
    passes.convert.add_scf_to_cf(manager)
    passes.gluon.add_inliner(manager)
    ptx_version = get_ptx_version_from_options(options, target.arch)
    nvidia.passes.ttgpuir.add_allocate_shared_memory_nv(manager, target.arch, ptx_version)
    nvidia.passes.ttnvgpuir.add_allocate_tensor_memory(manager)
    manager.run(module, "allocate")
    return module.get_int_attr("ttg.shared"), module.get_int_attr("ttg.tensor_memory_size")


def compile_kernel(source, target, options):
    shared, tensor_columns = allocate(source, target, options)
    if job.is_whole:
        assert compile_whole(source, target, options).metadata.shared == shared, "`allocate` no longer mirrors Triton"
    assert (tensor_columns or 0) <= 512, f"{source.name} needs more tensor memory than Blackwell has"
    return SimpleNamespace(shared=shared)


def note_launch(kernel, *arguments, grid, warmup, **options):
    compiled = launch(kernel, *arguments, grid=grid, warmup=True, **options)
    name = f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}"
    job.needs[name] = max(job.needs.get(name, 0), compiled.shared)


def on_meta(dummies, *shape, dtype=None):
    return torch.zeros(shape, dtype=getattr(torch, dtype or dummies.dtype), device="meta")


def shared_bytes(capability, is_whole, target, arguments):
    """The most that any variant of each of the job's kernels needs."""
    vars(job).update(capability=capability, is_whole=is_whole, needs={})
    pose_as(capability)
    pkgutil.resolve_name(f"megaplug_fast.precompile.{target}")(**arguments)
    return job.needs


# Triton keeps a kernel's variants by device, so each capability is a device of its own.
driver.set_active(
    SimpleNamespace(
        get_current_device=lambda: job.capability,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", job.capability, 32),
    )
)
triton.compiler.compile, JITFunction.run, Dummies.zeros = compile_kernel, note_launch, on_meta

if __name__ == "__main__":
    print(json.dumps([shared_bytes(*each) for each in json.load(sys.stdin)]))
