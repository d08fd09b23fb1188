"""The speedup `cuda_graphs`: send each training micro-batch through a recording, in place of Megatron's decoder."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from core_hooks import Chunk, MicroBatch, ModelInputs
from megaplug_fast.graphs import upstream
from megaplug_fast.graphs.layers import FusedLayers
from megaplug_fast.graphs.recording import Recording
from megaplug_fast.graphs.tape import Pool, differs
from megaplug_fast.install.forward import is_only_for_megatron, layer_inputs
from megaplug_fast.step import rerouting


@dataclass
class _Slot:
    """The memory of one micro-batch in flight. Its recordings never overlap in time, so they share a pool."""

    pool: Pool = field(default_factory=Pool)
    recordings: dict[int, tuple[Recording, list[Any]]] = field(default_factory=dict)
    """Each number of merged rows has a recording, with all that it takes for granted."""
    is_taken: bool = False


class Graphs:
    """The recordings of one model chunk."""

    def __init__(self, chunk: Chunk, in_flight: int) -> None:
        self._chunk = chunk
        self._megatron_forward = chunk.decoder.forward
        self._slots = [_Slot() for _ in range(in_flight)]
        self._rows_seen = 0
        self._warm_shapes: set[int] = set()
        self._merged_rows: int | None = None
        """This is None unless the pass that is running now may use graphs."""

    def forward(self, merged_rows: int, rows_in_step: int, run_model: Callable[[], Tensor]) -> Tensor:
        """The rows have one length, so a pass's shapes depend only on `merged_rows`. All ranks agree on that."""
        # The first step is eager. It compiles the kernels and fills the caches, while no pool takes its memory.
        is_warm = self._rows_seen >= rows_in_step and merged_rows in self._warm_shapes
        self._rows_seen += merged_rows
        self._warm_shapes.add(merged_rows)
        self._merged_rows = merged_rows if is_warm and not self.obstacle else None
        try:
            return run_model()
        finally:
            self._merged_rows = None

    def run_decoder(self, hidden_states: Any, *others: Any, **keywords: Any) -> Any:
        """Stand in for the decoder's `forward`."""
        slot = next((slot for slot in self._slots if not slot.is_taken), None)
        if self._merged_rows is None or slot is None or others or is_only_for_megatron(keywords):
            return self._megatron_forward(hidden_states, *others, **keywords)
        decoder = self._chunk.decoder
        if upstream.has_foreign_hooks(decoder):
            raise differs("a layer has got a forward hook, which they would skip")
        x = upstream.decoder_input(decoder, hidden_states)
        assumptions = [x.shape, x.dtype, self._layers.assumptions()]
        if self._merged_rows not in slot.recordings:
            self._layers.prepare()
            slot.recordings[self._merged_rows] = (Recording(slot.pool, self._layers), assumptions)
        recording, assumed = slot.recordings[self._merged_rows]
        if assumptions != assumed:
            raise differs("the rows' shape or the enabled adapters have changed, or a parameter was moved or frozen")
        slot.is_taken = True
        inputs = layer_inputs(self._chunk, x, keywords)
        output = recording(x.flatten(0, 1), inputs, partial(setattr, slot, "is_taken", False))
        return upstream.decoder_output(decoder, output.view_as(x))

    def release(self) -> None:
        """NCCL can neither destroy nor abort a communicator while a graph holds one of its collectives."""
        for slot in self._slots:
            for graph in slot.pool.graphs:
                graph.reset()
        self._slots = [_Slot() for _ in self._slots]

    @cached_property
    def obstacle(self) -> str | None:
        """Why this chunk runs without graphs, as the first pass has shown."""
        if upstream.has_foreign_hooks(self._chunk.decoder):
            return "a layer has a forward hook, which a replay would skip"
        return None if self._layers.is_whole else "it needs every branch of the layers to be fused"

    @cached_property
    def _layers(self) -> FusedLayers:
        return FusedLayers(self._chunk)


_INSTALLED: WeakKeyDictionary[Chunk, Graphs] = WeakKeyDictionary()


def install(chunk: Chunk) -> None:
    upstream.check()
    # CUDA cannot capture the default stream, and autograd ties each parameter to the stream on which DDP wraps it.
    # So the whole run moves to another stream now, before that.
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    torch.cuda.set_stream(stream)
    pipeline = chunk.pg_collection.pp
    graphs = _INSTALLED[chunk] = Graphs(chunk, in_flight=pipeline.size() - pipeline.rank())
    upstream.replace_decoder_forward(chunk, graphs.run_decoder)
    upstream.before_teardown(_release_all)
    if chunk.config.sequence_packing_scheduler:
        rerouting.install()


def notices(chunk: Chunk) -> list[str]:
    obstacle = _INSTALLED[chunk].obstacle
    return [f"Running without cuda_graphs: {obstacle}."] if obstacle and len(chunk.decoder.layers) else []


def _release_all() -> None:
    for graphs in _INSTALLED.values():
        graphs.release()


def forward(batch: MicroBatch, run_model: Callable[[ModelInputs], Tensor]) -> Tensor:
    """Validation, and every other pass that does not train, is eager."""
    inputs = batch.inputs
    assert inputs
    if not (batch.chunk.training and torch.is_grad_enabled()):
        return run_model(inputs)
    merged_rows = len(batch.rows.merged_lengths) if batch.rows else 1
    # Core's packing scheduler makes fewer rows than `micro_batches`, and perhaps only one. Those are never merged.
    rows_in_step = 1 if batch.config.model.sequence_packing_scheduler else batch.micro_batches
    return _INSTALLED[batch.chunk].forward(merged_rows, rows_in_step, partial(run_model, inputs))
