"""Triton 3.6's interpreter turns one-element arrays into loop bounds with int(), which NumPy now refuses.

Importing this mends that. It is also a plugin, so that `--plugin` brings it into a run's ranks.
"""

from triton.runtime import interpreter

from core_hooks import hookimpl

stock = interpreter._patch_lang_tensor


def patch(tensor, scope):
    stock(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


interpreter._patch_lang_tensor = patch


@hookimpl
def megaplug_speedups():
    return ()
