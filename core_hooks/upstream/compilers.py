"""Hear of each kernel that a compiler builds in this process. A release without the hook that is used stays silent."""

import contextlib
import importlib
import sys
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any
from unittest import mock

type Heard = Callable[[str, str, float], None]
"""Gets the compiler, the kernel and the seconds."""


@contextlib.contextmanager
def hearing_compiles(heard: Heard, expected: Collection[str]) -> Iterator[None]:
    """From the compilers that are imported by now, and from the `expected` ones."""
    with contextlib.ExitStack() as stack:
        for name, (package, module, hook) in _HOOKS.items():
            if name in expected or package in sys.modules:
                with contextlib.suppress(ImportError, AttributeError):
                    stack.enter_context(hook(importlib.import_module(module), heard))
        yield


@contextlib.contextmanager
def _triton(knobs: Any, heard: Heard) -> Iterator[None]:
    earlier = knobs.compilation.listener

    def listen(**event: Any) -> None:
        if not event["cache_hit"]:
            module = getattr(getattr(event["src"], "fn", None), "__module__", "")
            heard("triton", f"{module}.{event['src'].name}".lstrip("."), event["times"].total / 1e6)
        if earlier:
            earlier(**event)

    knobs.compilation.listener = listen
    try:
        yield
    finally:
        knobs.compilation.listener = earlier


def _tilelang(module: Any, heard: Heard) -> contextlib.AbstractContextManager[Any]:
    def done(seconds: float, kernel: Any, function: Any, *rest: Any) -> None:
        heard("tilelang", str(function.attrs.get("global_symbol")), seconds)

    return _timing(module.JITKernel, "_compile_and_create_adapter", done)


def _quack(module: Any, heard: Heard) -> contextlib.AbstractContextManager[Any]:
    return _timing(module, "compile_gemm_kernel", lambda seconds, kind, *rest: heard("quack", kind.__name__, seconds))


def _timing(owner: Any, name: str, done: Callable[..., None]) -> contextlib.AbstractContextManager[Any]:
    stock = getattr(owner, name)

    def timed(*arguments: Any, **options: Any) -> Any:
        began, result = time.perf_counter(), stock(*arguments, **options)
        with contextlib.suppress(AttributeError, TypeError):  # another release's arguments
            done(time.perf_counter() - began, *arguments)
        return result

    return mock.patch.object(owner, name, timed)


@contextlib.contextmanager
def _inductor(module: Any, heard: Heard) -> Iterator[None]:
    """torch.compile traces a function in every process, even where its kernels are cached."""
    handler, began = module.callback_handler, [0.0]

    def start(event: Any) -> None:
        began[0] = time.perf_counter()

    def end(event: Any) -> None:
        heard("inductor", f"torch.compile {event.compile_id}", time.perf_counter() - began[0])

    handler.register_start_callback(start)
    handler.register_end_callback(end)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # torch.compiler.reset has removed them
            handler.remove_start_callback(start)
            handler.remove_end_callback(end)


_HOOKS: dict[str, tuple[str, str, Callable[[Any, Heard], contextlib.AbstractContextManager[Any]]]] = {
    "triton": ("triton", "triton.knobs", _triton),
    "tilelang": ("tilelang", "tilelang.jit.kernel", _tilelang),
    "quack": ("quack", "quack.gemm_runtime.host", _quack),
    "inductor": ("torch._dynamo", "torch._dynamo.callback", _inductor),
}
