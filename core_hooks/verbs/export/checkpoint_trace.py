"""Run Megatron's model of a checkpoint in FP32 on the CPU, with the weights of only one layer in memory."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor, nn

from core_hooks.api.seams import Seam
from core_hooks.proof.recording import Key, Record, recording
from core_hooks.proof.sampling import choose_layers
from core_hooks.proof.streamed import StreamedMatrix
from core_hooks.proof.trace import Trace
from core_hooks.verbs.export.trace_feed import Send
from core_hooks.verbs.export.trained import TrainedModel

_LAYER_PREFIX = "decoder.layers."

_TRANSFORMER_LAYER_FORWARD = Seam(
    "megatron.core.transformer.transformer_layer:TransformerLayer.forward",
    "skipping the layers that an export's comparison does not sample",
)
_MAMBA_LAYER_FORWARD = Seam(
    "megatron.core.ssm.mamba_layer:MambaLayer.forward",
    "skipping the layers that an export's comparison does not sample",
)


def trace_checkpoint(
    trained: TrainedModel, layer_count: int, matrix_dtype: torch.dtype, seq_length: int, send: Send
) -> None:
    """Run one forward pass, and send its trace in the messages that `TraceFeed` describes.

    Layers are counted as in transformers' model, which has `layer_count` of them. `trained` must have an FP32 skeleton,
    and is of no other use afterwards. Its large matrices are held in `matrix_dtype`, the type in which they are stored.
    """
    chunk = trained.chunks[0].eval()
    layers = list(chunk.decoder.layers)
    # A hybrid model may split one layer of transformers' model into several of its own, such as a mixer and an MLP.
    group_size = max(len(layers) // layer_count, 1)
    groups = [nn.ModuleList(layers[start : start + group_size]) for start in range(0, len(layers), group_size)]
    sampled = choose_layers(groups)
    tokens = _random_tokens(seq_length, trained.vocabulary.size, trained.vocabulary.changed_tokens)

    with contextlib.ExitStack() as stack, contextlib.ExitStack() as loaded_layer:

        def load_layer(index: int, *hook_arguments: Any) -> None:
            loaded_layer.close()  # This frees the weights of the layer before.
            names = trained.tensor_names(f"{_LAYER_PREFIX}{index}.")
            loaded_layer.enter_context(_streaming(trained, names, matrix_dtype))

        for index, layer in enumerate(layers):
            if index // group_size in sampled:
                stack.enter_context(layer.register_forward_pre_hook(partial(load_layer, index)))
            else:
                stack.enter_context(_skipping(layer))
        outside_layers = [name for name in trained.tensor_names() if not name.startswith((_LAYER_PREFIX, "mtp."))]
        stack.enter_context(_streaming(trained, outside_layers, matrix_dtype))
        # transformers builds no multi-token prediction, so Megatron must not run it either.
        chunk.mtp_process = False
        chunk.config.mtp_num_layers = None
        with torch.no_grad(), recording([chunk], sampled, layer_count, seq_length) as record:
            is_real = torch.ones(seq_length, dtype=torch.bool)
            unknown_losses = torch.full((seq_length,), torch.nan)
            send((Trace([seq_length], tokens[:-1], tokens[1:], unknown_losses, is_real, states={}), sampled))
            # These hooks run after those that record a layer's output, since they are added later.
            for *_, last_of_group in groups:
                stack.enter_context(last_of_group.register_forward_hook(lambda *unused: send(_take_recorded(record))))
            chunk(
                input_ids=tokens[None, :-1],
                labels=tokens[None, 1:],
                position_ids=torch.arange(seq_length)[None],
                attention_mask=None,
            )
    send(_take_recorded(record))


def _take_recorded(record: Record) -> dict[Key, Tensor]:
    """Return what was recorded since the last call. There is one rank, so each piece is a whole tensor."""
    tensors = {key: piece.values for key, piece in record.pieces.items()}
    tensors |= {("router_biases", index): bias for index, bias in record.router_biases.items()}
    record.pieces.clear()
    record.router_biases.clear()
    return tensors


def _random_tokens(seq_length: int, vocab_size: int, changed_tokens: Sequence[int]) -> Tensor:
    """Draw fixed random tokens, since an export has no data. Up to half of them are taken from `changed_tokens`."""
    tokens = torch.randint(vocab_size, (seq_length + 1,), generator=torch.Generator().manual_seed(0))
    included = torch.tensor(changed_tokens[: seq_length // 2], dtype=torch.long)
    tokens[1 : 2 * len(included) + 1 : 2] = included
    return tokens


@contextlib.contextmanager
def _streaming(trained: TrainedModel, names: list[str], matrix_dtype: torch.dtype) -> Iterator[None]:
    """Load these tensors for the length of the block. A large matrix is upcast to FP32 a few rows at a time."""
    chunk = trained.chunks[0]
    matrices = [name for name in names if _is_large_matrix(chunk, name)]
    with trained.loaded(names, dict.fromkeys(matrices, matrix_dtype)), contextlib.ExitStack() as stack:
        for name in matrices:
            module_name, _, attribute = name.rpartition(".")
            # `setattr` accepts only a Parameter in a parameter's place, so this writes to the module's own dict.
            parameters: dict[str, Any] = chunk.get_submodule(module_name)._parameters
            original = parameters[attribute]
            stack.callback(parameters.update, {attribute: original})
            parameters[attribute] = StreamedMatrix.of(original, torch.device("cpu"))
        yield


def _is_large_matrix(chunk: nn.Module, name: str) -> bool:
    """Say whether this is a linear layer's, an expert's or an embedding's weight. Adapters and routers stay FP32."""
    module_name, _, attribute = name.rpartition(".")
    is_small = ".adapter." in name or module_name.endswith(("router", "router.to_wrap"))
    if is_small or not attribute.startswith("weight"):
        return False
    return getattr(chunk.get_submodule(module_name), attribute).ndim == 2


def _skipping(layer: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Make the layer return its input. A `TransformerLayer` also returns a context, and a `MambaLayer` does not."""
    if isinstance(layer, TransformerLayer):
        return _TRANSFORMER_LAYER_FORWARD.replaced(lambda hidden_states, *_, **__: (hidden_states, None), on=layer)
    return _MAMBA_LAYER_FORWARD.replaced(lambda hidden_states, *_, **__: hidden_states, on=layer)
