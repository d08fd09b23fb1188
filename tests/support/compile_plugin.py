"""A plugin whose speedup has compile jobs, and has Triton compile a real kernel for Hopper in the second step."""

import itertools
import os
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from core_hooks import CompileJob, Speedup, hookimpl


@triton.jit
def ones(out):
    tl.store(out, 1.0)


def jobs(machine, config, components):
    arguments = {"word": f"{components['speedup.ahead']}{config.model.seq_length}", "seconds": 1}
    yield CompileJob(name="slow", target="compile_targets:work", arguments=arguments)
    yield CompileJob(name="broken", target="compile_targets:fail")


def wrap_step(step):
    calls = itertools.count(1)

    def noting(*arguments):
        with Path(os.environ["DIARY"]).open("a") as diary:
            diary.write("step\n")
        if next(calls) > 1:  # from the second time on, the cache has it
            triton.compile(triton.compiler.ASTSource(ones, {"out": "*fp32"}), target=GPUTarget("cuda", 90, 32))
        return step(*arguments)

    return noting


@hookimpl
def megaplug_speedups():
    yield Speedup(name="ahead", compile_jobs=jobs, wrap_step=wrap_step)
