"""Softmax backends that make the last rank fail in its second step."""

import os
import signal
from functools import partial
from itertools import count

from core_hooks import AttentionBackend, hookimpl


def melt():
    raise RuntimeError("the kernel melted")


def install(fail, chunk):
    calls = count()

    def before(module, inputs):
        if next(calls) == 1 and int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:
            fail()

    chunk.decoder.register_forward_pre_hook(before)


@hookimpl
def megaplug_attention_backends():
    for name, fail in [("raising", melt), ("killed", partial(signal.raise_signal, signal.SIGKILL))]:
        yield AttentionBackend(kind="softmax", name=name, install=partial(install, fail))
