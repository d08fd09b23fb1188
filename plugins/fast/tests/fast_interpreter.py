"""Mends Triton 3.6's interpreter. This is also a plugin, so that `--plugin` brings it into a run's ranks.

It makes loop bounds with int() of a one-element array, which NumPy now refuses, and it patches the language anew
at every call of a helper function, which takes most of its time. It also computes a test for overflow beside each
integer operation, and never looks at the result.
"""

from dataclasses import replace

from triton.runtime import interpreter

from core_hooks import hookimpl

patch_tensor, launch = interpreter._patch_lang_tensor, interpreter.GridExecutor.__call__
patched = set()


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


interpreter._patch_lang_tensor = patch_tensor_for_numpy
interpreter.GridExecutor.__call__ = launch_afresh
interpreter.InterpretedFunction.__call__ = call_patching_once
interpreter.interpreter_builder.options = replace(interpreter.interpreter_builder.options, sanitize_overflow=False)


@hookimpl
def megaplug_speedups():
    return ()
