"""Mends Triton 3.6's interpreter. This is also a plugin, so that `--plugin` brings it into a run's ranks.

It makes loop bounds with int() of a one-element array, which NumPy now refuses, and it patches the language anew
at every call of a helper function, which takes most of its time. It also computes a test for overflow beside each
integer operation, and never looks at the result. And it works out every value's shape and NumPy type afresh.
Its conversions to and from FP8 round wrongly, so torch makes them.
"""

from dataclasses import replace
from functools import cache
from operator import index

import torch
from triton.language import core
from triton.runtime import interpreter

from core_hooks import hookimpl

patch_tensor, launch = interpreter._patch_lang_tensor, interpreter.GridExecutor.__call__
new_block, new_tensor, numpy_type = core.block_type.__init__, core.tensor.__init__, interpreter._get_np_dtype
patched, numpy_types, convert = set(), {}, interpreter._convert_float
TYPES = {"fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2, "fp16": torch.float16, "fp32": torch.float32}


def patch_tensor_for_numpy(tensor, scope):
    patch_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


def launch_afresh(executor, *arguments, **options):
    patched.clear()
    return launch(executor, *arguments, **options)


def call_patching_once(function, *arguments, **options):
    if function.fn.__module__ not in patched:
        patched.add(function.fn.__module__)
        interpreter._patch_lang(function.fn)
    return function.rewrite()(*arguments, **options)


@cache
def example(sizes):
    """A value of that shape, as Triton itself makes it."""
    kind, value = object.__new__(core.block_type), object.__new__(core.tensor)
    if sizes:
        new_block(kind, core.int32, list(sizes))
    new_tensor(value, None, kind if sizes else core.int32)
    return value


def block_like_the_example(kind, element_ty, shape):
    sizes = tuple(map(index, shape))
    vars(kind).update(vars(example(sizes).type), element_ty=element_ty, name=f"<{sizes}, {element_ty}>")


def tensor_like_the_example(value, handle, type):
    sizes = tuple(type.shape.values) if type.is_block() else ()
    vars(value).update(vars(example(sizes)), handle=handle, type=type, dtype=type.scalar)


def remembered_numpy_type(kind):
    if (name := kind.scalar.name) not in numpy_types:
        numpy_types[name] = numpy_type(kind)
    return numpy_types[name]


def convert_by_torch(data, source, target, rounding):
    if not (source.is_fp8() or target.is_fp8()):
        return convert(data, source, target, rounding)
    converted = torch.from_numpy(data.copy()).view(TYPES[source.name]).to(TYPES[target.name])
    return (converted.view(torch.uint8) if target.is_fp8() else converted).numpy()


interpreter._convert_float = convert_by_torch
core.block_type.__init__, core.tensor.__init__ = block_like_the_example, tensor_like_the_example
interpreter._get_np_dtype = remembered_numpy_type
interpreter._patch_lang_tensor = patch_tensor_for_numpy
interpreter.GridExecutor.__call__ = launch_afresh
interpreter.InterpretedFunction.__call__ = call_patching_once
interpreter.interpreter_builder.options = replace(interpreter.interpreter_builder.options, sanitize_overflow=False)


@hookimpl
def megaplug_speedups():
    return ()
