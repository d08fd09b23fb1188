"""Record the hidden states between Megatron's layers, for the first tokens of a micro-batch, in any parallel layout."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from core_hooks.api.batch import context_parallel_order
from core_hooks.api.seams import Seam
from core_hooks.api.types import Chunk
from core_hooks.proof.trace import Trace
from core_hooks.proof.verdict import UnverifiableError

_MAX_SAMPLES = 4
_MLP_BRANCH = Seam(
    "megatron.core.transformer.transformer_layer:TransformerLayer._forward_mlp", "recording a fused MoE's input"
)

type Key = tuple[str, int | None]
"""A key names a field of `Trace`, and the entry within it if that field is a dictionary."""


class Piece(NamedTuple):
    """This is one rank's shard of a recorded tensor."""

    positions: Tensor
    """These are the tokens' positions in the row, before context and sequence parallelism shard it."""

    values: Tensor


@dataclass
class Record:
    """This holds all that one rank saw: its own layers, and on the first or last stage, the tokens or the losses."""

    lengths: list[int] = field(default_factory=list)
    pieces: dict[Key, Piece] = field(default_factory=dict)

    router_biases: dict[int, Tensor] = field(default_factory=dict)


@contextlib.contextmanager
def recording(chunks: Sequence[Chunk], layers: Collection[int], layer_count: int, tokens: int) -> Iterator[Record]:
    """Record each chunk's next forward pass. `layers` and `layer_count` count layers as transformers does.

    A hybrid model of Core's counts the mixer and the MLP of such a layer as two.
    """
    per_layer, rest = divmod(chunks[0].config.num_layers, layer_count)
    if rest or not per_layer:
        raise UnverifiableError(f"it has {chunks[0].config.num_layers} layers, and transformers' has {layer_count}")
    wanted = {0, layer_count, *layers, *(index + 1 for index in layers)}
    record = Record()

    def watch_input(module: Any, watcher: _Watcher, key: Key) -> None:
        hooks.enter_context(module.register_forward_pre_hook(partial(watcher.before_module, key), with_kwargs=True))

    with contextlib.ExitStack() as hooks:
        for chunk in chunks:
            watcher = _Watcher(chunk, record, tokens)
            hooks.enter_context(chunk.register_forward_pre_hook(watcher.before_chunk, with_kwargs=True))
            hooks.enter_context(chunk.register_forward_hook(watcher.after_chunk))
            for layer in chunk.decoder.layers:
                index = (layer.layer_number - 1) // per_layer
                if layer.layer_number == 1:
                    watch_input(layer, watcher, ("states", 0))
                if index in layers and hasattr(getattr(layer, "mlp", None), "router"):
                    # A speedup may replace all that is inside the MoE branch, so that no hook in there would run.
                    if "_forward_mlp" in vars(layer):
                        watched = partial(watcher.before_branch, ("moe_inputs", index), layer._forward_mlp)
                        hooks.enter_context(_MLP_BRANCH.replaced(watched, on=layer))
                    watch_input(layer if per_layer > 1 else layer.pre_mlp_layernorm, watcher, ("moe_inputs", index))
                ends_layer = layer.layer_number % per_layer == 0 and index + 1 in wanted
                hooks.enter_context(layer.register_forward_hook(partial(watcher.after_layer, index, ends_layer)))
        yield record


class _Watcher:
    """Of a micro-batch with several rows, only the first row is recorded."""

    def __init__(self, chunk: Chunk, record: Record, tokens: int) -> None:
        self._chunk = chunk
        self._record = record
        self._tokens = tokens
        self._inputs: dict[str, Any] = {}
        self._is_done = False

    def before_chunk(self, chunk: Chunk, arguments: Any, inputs: dict[str, Any]) -> None:
        self._inputs = inputs

    def before_module(self, key: Key, module: Any, arguments: Any, inputs: dict[str, Any]) -> None:
        self._keep_states(key, arguments[0] if arguments else inputs["hidden_states"])

    def before_branch(self, key: Key, branch: Callable[..., Any], states: Tensor, *rest: Any, **inputs: Any) -> Any:
        self._keep_states(key, states)
        return branch(states, *rest, **inputs)

    def after_layer(self, index: int, ends_layer: bool, layer: Any, arguments: Any, output: Any) -> None:
        for name, buffer in layer.named_buffers():
            if name.endswith("router.expert_bias"):
                self._record.router_biases[index] = buffer.to("cpu", torch.float32, copy=True)
        if ends_layer:
            self._keep_states(("states", index + 1), output[0] if isinstance(output, tuple) else output)

    def after_chunk(self, chunk: Chunk, arguments: Any, output: Any) -> None:
        if chunk.pre_process:
            self._keep(("tokens", None), self._inputs["input_ids"][0])
        if chunk.post_process:
            labels = self._inputs["labels"]  # [rows, sequence]
            mask = self._inputs.get("loss_mask")
            losses = output[0] if isinstance(output, tuple) else output
            is_real = labels[0] >= 0 if mask is None else mask.view(labels.shape)[0] != 0
            self._keep(("labels", None), labels[0])
            self._keep(("losses", None), losses.view(labels.shape)[0])
            self._keep(("is_real", None), is_real)
        self._is_done = True

    def _keep_states(self, key: Key, states: Tensor) -> None:
        """`states` is [tokens, rows, hidden size]. Sequence parallelism gives each TP rank a slice of the tokens."""
        tp_group = self._chunk.pg_collection.tp
        if self._chunk.config.sequence_parallel:
            self._keep(key, states[:, 0], tp_group.rank(), tp_group.size())
        else:
            self._keep(key, states[:, 0])

    def _keep(self, key: Key, values: Tensor, shard: int = 0, shards: int = 1) -> None:
        if self._is_done:
            return
        cp_group = self._chunk.pg_collection.cp
        row_length = len(values) * shards * cp_group.size()
        bounds = _sample_bounds(self._inputs.get("packed_seq_params"), row_length)
        self._record.lengths = _first_samples(bounds, self._tokens)
        order = torch.from_numpy(context_parallel_order(bounds.numpy(), cp_group.size()))
        positions = order.chunk(cp_group.size())[cp_group.rank()].chunk(shards)[shard]
        is_wanted = positions < sum(self._record.lengths)
        self._record.pieces[key] = Piece(positions[is_wanted], values.detach()[is_wanted.to(values.device)].cpu())


def _sample_bounds(packing: Any, row_length: int) -> Tensor:
    """Return the padded offset of each sample in the row, and then the offset at which the row ends."""
    offsets = torch.zeros(1, dtype=torch.long)
    if packing is not None:
        padded = packing.cu_seqlens_q_padded
        offsets = (packing.cu_seqlens_q if padded is None else padded).flatten().long().cpu()
    return torch.cat([offsets, torch.tensor([row_length])]).unique()


def _first_samples(bounds: Tensor, tokens: int) -> list[int]:
    """Return the lengths of the samples to record.

    The first is cut to `tokens`. Others are added while the padded batch has no more tokens than that.
    """
    first, *others = bounds.diff().tolist()
    lengths = [min(first, tokens)]
    for length in others[: _MAX_SAMPLES - 1]:
        if (len(lengths) + 1) * max(length, *lengths) > tokens:
            break
        lengths.append(length)
    return lengths


def assemble(records: Iterable[Record]) -> Trace:
    """Join the records of all the ranks of one data-parallel replica."""
    lengths: list[int] = []
    pieces: dict[Key, list[Piece]] = defaultdict(list)
    biases: dict[int, Tensor] = {}
    for record in records:
        lengths = lengths or record.lengths
        biases |= record.router_biases
        for key, piece in record.pieces.items():
            pieces[key].append(piece)
    fields: dict[str, Any] = {}
    for (name, index), shards in pieces.items():
        if index is None:
            fields[name] = _join_shards(shards, sum(lengths))
        else:
            fields.setdefault(name, {})[index] = _join_shards(shards, sum(lengths))
    return Trace(lengths=lengths, router_biases=biases, **fields)


def _join_shards(shards: Sequence[Piece], length: int) -> Tensor:
    whole = shards[0].values.new_zeros(length, *shards[0].values.shape[1:])
    for positions, values in shards:
        whole[positions] = values
    return whole
