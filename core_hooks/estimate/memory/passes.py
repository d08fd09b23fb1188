"""Add up the activations of one micro-batch at the embedding, in a model chunk, in the MTP layers and at the loss."""

from collections.abc import Sequence
from itertools import accumulate

from core_hooks.api.footprint import FP32, Footprint
from core_hooks.estimate.memory.activations import ActivationBytes, Activations
from core_hooks.shape.linears import Layer, mtp_layers
from core_hooks.shape.norms import Norm

SEGMENT_INPUTS = "segment_inputs"
"""This part of the estimate holds what full recompute keeps in the decoder. No plugin revises it."""


def embedding_bytes(activations: Activations) -> float:
    """Size the inputs that a small Gemma 4 computes for all its layers at once. No recompute frees them."""
    shape = activations.shape
    if not shape.per_layer_width:
        return 0
    norm = Norm("input", shape.per_layer_width, is_eager=True, rows=len(shape.layers))
    inputs = activations.norm_elements(norm) * activations.element_size
    if activations.peft is not None:
        return inputs
    return inputs + activations.hidden_bytes + activations.norm_bytes(norm)


def chunk_activations(activations: Activations, layers: Sequence[Layer], *, is_mtp: bool = False) -> ActivationBytes:
    """Size a chunk. Full recompute keeps only the input of each segment, and recomputes one segment at a time."""
    model = activations.shape.model
    count = model.recompute_num_layers if model.recompute_granularity == "full" else 0
    segments: list[Sequence[Layer]] = []
    other_layers = layers
    if count and model.recompute_method == "uniform":
        segments = [layers[start : start + count] for start in range(0, len(layers), count)]
        other_layers = []
    elif count:
        segments = [[layer] for layer in layers[:count]]
        other_layers = layers[count:]

    others = _without_full_recompute(activations, other_layers)
    working = others.working
    for segment in segments:
        # By the time that a segment is recomputed, the later layers have freed their activations.
        working = max(working, _segment_peak(activations, segment) - others.kept)
    inputs = len(segments) * activations.hidden_bytes
    stays_on_gpu = activations.revise(Footprint(SEGMENT_INPUTS, activations.tokens, {"inputs": inputs})).kept
    if is_mtp or stays_on_gpu or not segments:
        return ActivationBytes(others.kept + inputs, working)
    # The next segment's input returns while one is recomputed.
    return ActivationBytes(others.kept, working + activations.hidden_bytes, offloaded=inputs)


def head_activations(activations: Activations) -> ActivationBytes:
    """Size the final norm and the MTP layers, which follow the decoder on the last stage. This omits the logits."""
    shape = activations.shape
    hidden_bytes = activations.hidden_bytes
    depths = [chunk_activations(activations, mtp_layers(shape, depth), is_mtp=True) for depth in range(shape.mtp_depth)]
    # The decoder and every MTP depth keep the input and the output of their final norm.
    final_norms = 2 * hidden_bytes * (1 + len(depths))
    # An MTP depth also normalizes two inputs, and projects their concatenation.
    mtp = sum(4 * hidden_bytes + depth.kept for depth in depths)
    return ActivationBytes(final_norms + mtp, max((depth.working for depth in depths), default=0))


def logit_bytes(activations: Activations, vocab_size: int) -> float:
    """Return the bytes per token at the loss. Each MTP depth has its own logits, which stay until the backward pass."""
    shape = activations.shape
    model = shape.model
    heads = 1 if model.mtp_loss_early_backward else 1 + shape.mtp_depth
    logit_size = model.logit_dtype.itemsize if model.logit_dtype else activations.element_size
    if model.cross_entropy_loss_fusion and model.cross_entropy_fusion_impl != "native":
        # This kernel overwrites the logits with their gradient.
        per_logit = heads * logit_size
    else:
        # Core's own loss keeps an FP32 softmax, fused or not. 16-bit logits, and later their gradient, come on top.
        per_logit = heads * FP32 + (logit_size if logit_size < FP32 else 0)
    if getattr(model, "final_logit_softcapping", None):
        # The soft cap saves its tanh. While it runs, it holds three tensors of that size.
        per_logit = max(per_logit + heads * logit_size, 3 * logit_size)
    return per_logit * vocab_size / activations.parallel.tp


def _segment_peak(activations: Activations, layers: Sequence[Layer]) -> float:
    """Size a segment's backward pass. When it reaches a block, the later blocks have freed what they kept."""
    blocks = [activations.block_bytes(block) for layer in layers for block in layer]
    kept_so_far = accumulate(block.kept for block in blocks)
    return max(kept + block.working for kept, block in zip(kept_so_far, blocks, strict=True))


def _without_full_recompute(activations: Activations, layers: Sequence[Layer]) -> ActivationBytes:
    blocks = [activations.block_bytes(block) for layer in layers for block in layer]
    return ActivationBytes(sum(block.kept for block in blocks), max((block.working for block in blocks), default=0))
