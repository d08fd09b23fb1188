"""Read the tensors of a Hugging Face folder as its unquantised release has them."""

import contextlib
import json
import math
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from core_hooks.api.errors import MegaplugError, one_line
from core_hooks.weights.background import in_background
from core_hooks.weights.headers import Header, read_headers
from core_hooks.weights.quantization import find_quantization

if TYPE_CHECKING:
    import torch

type OnRead = Callable[[str, torch.Tensor], None]
"""This is called with the name and value of each tensor that is read, exactly as its file stores it."""

_SHARED_ELEMENTS = 2**25


def read_config(folder: str | Path) -> dict[str, Any]:
    file = Path(folder, "config.json")
    try:
        return {**json.loads(file.read_bytes())}
    except (OSError, ValueError, TypeError) as error:
        raise MegaplugError(
            f"Cannot read {file} ({one_line(error)[:200]}). Give a model as transformers saved it."
        ) from error


class WeightFolder:
    """Opening one reads only the headers, and refuses a damaged folder or an unsupported quantisation."""

    def __init__(self, path: str | Path, dtype: "torch.dtype | None" = None, on_read: OnRead | None = None) -> None:
        """`dtype` is that of dequantised weights, FP32 by default. Other tensors keep their own."""
        self.path = Path(path)
        self._dtype = dtype
        self._on_read = on_read
        self._open: Callable[[Path], Any] | None = None
        self._small_tensors = _SmallTensors()
        self.stored = read_headers(self.path)
        self.quantization = find_quantization(self.path, read_config(path), self.stored)
        self.headers = {name: each for name, each in self.stored.items() if name not in self.quantization.helpers}
        """These describe the tensors as `read` returns them. A quantised one has its encoding's name as its dtype."""

        for name, each in self.quantization.weights.items():
            self.headers[name] = Header(self.stored[each.codes].file, each.kind.upper(), each.shape)

    @property
    def names(self) -> list[str]:
        return sorted(self.headers)

    def read(self, name: str) -> "torch.Tensor":
        """A plain tensor maps its file, so it takes memory only where it is used, and only while its mapping lives."""
        import torch

        from core_hooks.weights.dequantize import dequantize

        stored = self.quantization.weights.get(name)
        if stored is None:
            return self.read_stored(name)
        codes = self.read_stored(stored.codes)
        scales = self.read_stored(stored.scales)
        return dequantize(stored, codes, scales, self._dtype or torch.float32)

    def read_stored(self, name: str) -> "torch.Tensor":
        header = self.stored[name]
        file = self._open(header.file) if self._open else self._small_tensors.open_for(name, header)
        tensor = file.get_tensor(name)
        if self._on_read:
            self._on_read(name, tensor)
        return tensor

    @contextlib.contextmanager
    def opening_files_once(self) -> Iterator[None]:
        """The tensors that the block reads from a file share one mapping, and take memory until the last is freed."""
        outer_open = self._open
        self._open = outer_open or cache(_open_file)
        try:
            yield
        finally:
            self._open = outer_open

    @contextlib.contextmanager
    def checking_in_background(self) -> Iterator[None]:
        """Call `on_read` on another thread, which the block's end waits for.

        That thread maps the files for itself, since the block may write into the tensors that it has read.
        """
        on_read = self._on_read
        files = _SmallTensors()

        def check(name: str) -> None:
            assert on_read
            on_read(name, files.open_for(name, self.stored[name]).get_tensor(name))

        with in_background() as submit:
            if on_read:
                self._on_read = lambda name, tensor: submit(partial(check, name), tensor.nbytes)
            try:
                yield
            finally:
                self._on_read = on_read


class _SmallTensors:
    """Opening a file parses its whole header, which takes longer than reading a small expert. So those share a mapping.

    What was read through a mapping stays in memory with it, so each serves a limited number of elements.
    """

    def __init__(self) -> None:
        self._path: Path | None = None
        self._file: Any = None
        self._names: set[str] = set()
        self._elements = 0

    def open_for(self, name: str, header: Header) -> Any:
        elements = math.prod(header.shape)
        if elements > _SHARED_ELEMENTS // 8:
            return _open_file(header.file)
        # A second reader of a tensor must not see what the first has written into it.
        if header.file != self._path or name in self._names or self._elements + elements > _SHARED_ELEMENTS:
            self._path = header.file
            self._file = _open_file(header.file)
            self._names.clear()
            self._elements = 0
        self._names.add(name)
        self._elements += elements
        return self._file


def _open_file(file: Path) -> Any:
    from safetensors import safe_open

    return safe_open(file, "pt")
