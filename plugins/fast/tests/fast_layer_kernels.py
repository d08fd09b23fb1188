"""The operations of dense layers and mixers, each beside plain FP32 torch."""

import torch
from fast_bench import SCALE, act, adapted, compare, merged, plain_attention, rms
from torch.nn import functional

from megaplug_fast.ops.attention_inputs import AttentionHeads, attention_inputs
from megaplug_fast.ops.banded_attention import banded_attention
from megaplug_fast.ops.delta_inputs import GdnHeads, delta_inputs
from megaplug_fast.ops.feed_forward import FeedForward
from megaplug_fast.ops.gradients import SharedGradient
from megaplug_fast.ops.linear import linear
from megaplug_fast.ops.mamba import Mixer
from megaplug_fast.ops.norm import Norm, norm_and_residual, post_norm
from megaplug_fast.ops.output_gate import gate_heads
from megaplug_fast.ops.projection import Adapter, Output, Projection
from megaplug_fast.ops.sharing import Sharing
from megaplug_fast.ops.weights import Dense
from megaplug_nemotron.mamba.reference import convolve, scan


def projection(bench, inputs, outputs, rank):
    def fast(x, residual, weight, *factors):
        return [linear(x, adapted(Dense(weight), factors), residual)]

    def plain(x, residual, weight, *factors):
        return [residual + x @ merged(weight, factors).T]

    weights = [bench.weight(outputs, inputs, std=inputs**-0.5), *bench.adapters(rank, (outputs, inputs))]
    return compare(fast, plain, [bench.tokens(inputs), bench.tokens(outputs)], weights)


def mlp(bench, hidden, inner, function, rank=0, in_gemms=False):
    gated = function.gated

    def fast(x, gain, first, second, *factors):
        normed, residual = norm_and_residual(x.clone(), Norm(gain, 1e-6, float(gated)))
        block = FeedForward(adapted(Dense(first), factors[:2]), adapted(Dense(second), factors[2:]), function)
        if in_gemms:
            from megaplug_fast.ops.swiglu import swiglu_in_gemms

            return [swiglu_in_gemms(block, normed, residual, Output.IN_PLACE)]
        return [block(normed, None, residual, Output.IN_PLACE)]

    def plain(x, gain, first, second, *factors):
        return [x + act(rms(x, gain + gated) @ merged(first, factors[:2]).T, function) @ merged(second, factors[2:]).T]

    first = bench.weight(inner * (1 + gated), hidden, std=hidden**-0.5)
    weights = [bench.weight(hidden, std=0.5), first, bench.weight(hidden, inner, std=inner**-0.5)]
    weights[0][3] = -gated  # a gain of zero
    first[5] = 0  # and a gate of zero, whose gradient is not
    return compare(fast, plain, [bench.tokens(hidden)], weights + bench.adapters(rank, first.shape, (hidden, inner)))


def mlp_with_dropout_and_bias(bench, hidden, inner, function, rank):
    """The reference draws the same two masks, since it starts from the same state of the generator."""
    dropout = torch.nn.Dropout(0.25)

    def fast(x, bias, first, second, *factors):
        torch.manual_seed(1)
        fc1 = Projection(Dense(first), Adapter(*factors[:2], SCALE, dropout))
        fc2 = Projection(Dense(second), Adapter(*factors[2:], SCALE, dropout))
        return [FeedForward(fc1, fc2, function, bias)(x)]

    def plain(x, bias, first, second, *factors):
        def layer(x, weight, lora_a, lora_b):
            _, kept = torch.native_dropout(x.to(bench.dtype), dropout.p, True)
            return x @ weight.T + SCALE * (x * kept / 0.75) @ lora_a.T @ lora_b.T

        torch.manual_seed(1)
        return [layer(act(layer(x, first, *factors[:2]) + bias, function), second, *factors[2:])]

    shapes = [(inner * (1 + function.gated), hidden), (hidden, inner)]
    weights = [bench.weight(*shape, std=shape[1] ** -0.5) for shape in shapes]
    inputs = [bench.tokens(hidden), bench.weight(shapes[0][0], std=0.5)]
    return compare(fast, plain, inputs, weights + bench.adapters(rank, *shapes))


def normed_result(bench, hidden):
    def fast(x, residual, gain):
        return [post_norm(x, residual, Norm(gain, 1e-6, 1.0))]

    def plain(x, residual, gain):
        return [residual + rms(x, gain + 1)]

    return compare(fast, plain, [bench.tokens(hidden), bench.tokens(hidden)], [bench.weight(hidden, std=0.5)])


def gdn(bench, keys, values, size):
    """Everything around the delta rule. The gate acts on the values, since it must come after them."""
    heads, width = GdnHeads(keys, values, size), (2 * keys + values) * size

    def fast(projected, kernel, a_log, dt_bias, gain):
        shared = SharedGradient(projected)
        parts = delta_inputs(projected, shared, (kernel, a_log, dt_bias), bench.row.positions, heads)
        gated = gate_heads(parts[2], projected, shared, heads.gate, Norm(gain, 1e-6, 1.0))
        return [*parts, gated]

    def plain(projected, kernel, a_log, dt_bias, gain):
        def convolve(x):
            return sum(functional.pad(x, (0, 0, 3, 0))[lag : lag + len(x)] * kernel[:, 0, lag] for lag in range(4))

        mixed, gate, beta, alpha = projected.split([width, values * size, values, values], dim=1)
        q, k, v = (
            functional.silu(bench.each_sample(convolve, mixed)).unflatten(1, (-1, size)).split([keys, keys, values], 1)
        )
        q, k = ((x * (x.square().sum(-1, True) + 1e-6).rsqrt()).repeat_interleave(values // keys, 1) for x in (q, k))
        decay = -a_log.exp() * functional.softplus(alpha + dt_bias)
        decay = bench.each_sample(lambda x: functional.pad(x[1:], (0, 0, 1, 0), value=-60), decay)
        return [q, k, v, decay, beta.sigmoid(), rms(v, gain + 1) * functional.silu(gate.view_as(v))]

    weights = [bench.weight(width, 1, 4, std=0.5), bench.weight(values, std=1), bench.weight(values, std=5)]
    projected = bench.tokens(width + values * (size + 2))
    return compare(fast, plain, [projected], [*weights, bench.weight(size, std=0.5)])


def mamba(bench, heads, size, groups, state):
    """The rates are slow enough for a state to outlast several chunks. The reference is in FP64: in FP32 its own
    gradient of the rates cancels. Its scan gets inputs of the bench's precision, as mamba_ssm's does: that rounding
    alone can move the gradient of the steps' bias by 1%."""
    width, row = heads * size, bench.row
    channels = width + 2 * groups * state

    def fast(projected, *weights):
        return [Mixer(*weights, 1e-6, groups)(projected, row.positions)]

    def plain(*tensors):
        projected, taps, bias, step_bias, a_log, skip, gain = (each.double() for each in tensors)
        gate, mixed, step = projected[None].split([width, channels, heads], -1)
        mixed = functional.silu(convolve(mixed, taps[:, 0], row.sample_ids[None]) + bias)
        mixed = mixed + (mixed.to(bench.dtype) - mixed).detach()
        x, step = mixed[..., :width].unflatten(-1, (heads, size)), functional.softplus(step + step_bias)
        write, read = mixed[..., width:].unflatten(-1, (2, groups, state)).unbind(-3)
        y = scan(x * step[..., None], -step * a_log.exp(), write, read, row.sample_ids[None], 128) + x * skip[:, None]
        gated = y.flatten(-2) * functional.silu(gate)
        return [(rms(gated.view(len(projected), groups, -1), 1).flatten(1) * gain).float()]

    weights = [bench.weight(channels, 1, 4, std=0.5), bench.weight(channels, std=0.5), bench.weight(heads, std=1) - 2]
    weights += [bench.weight(heads, std=2) - 1, bench.weight(heads, std=1), bench.weight(width, std=1)]
    return compare(fast, plain, [bench.tokens(width + channels + heads)], weights)


def attention(bench, count, queries, size, gated=True, qk_norm=True, rotated=0.25):
    """`rotated` is the share of a head that RoPE turns, here with a factor as under YaRN."""
    heads = AttentionHeads(count, queries, size, gated)
    pairs = int(size * rotated / 2)
    rates = 1e7 ** -(torch.arange(pairs, device=bench.device) / pairs)
    angles = (torch.arange(max(bench.lengths), device=bench.device)[:, None] * rates).repeat(1, 2)

    def fast(projected, *gains):
        shared = SharedGradient(projected)
        cos_sin = bench.batch.cos_sin(angles[:, None, None], True, 1.25) if pairs else None
        norms = tuple(Norm(gain, 1e-6, 1.0) for gain in gains) or None
        parts = attention_inputs(projected, shared, norms, cos_sin, heads)
        return [*parts, gate_heads(parts[0], projected, shared, heads.gate)] if gated else parts

    def plain(projected, *gains):
        def rotate(x):
            low, high, rest = x.split([pairs, pairs, size - 2 * pairs], -1)
            cos, sin = (1.25 * turn(angles[: len(x), None, :pairs]) for turn in (torch.cos, torch.sin))
            return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], -1)

        parts = projected.view(len(projected), count, -1, size).split([queries, queries * gated, 1, 1], 2)
        q, gate, k, v = (part.flatten(1, 2) for part in parts)
        if gains:
            q, k = rms(q, gains[0] + 1), rms(k, gains[1] + 1)
        q, k = (bench.each_sample(rotate, x) for x in (q, k))
        return [q, k, v, q * gate.sigmoid()] if gated else [q, k, v]

    projected = bench.tokens(count * ((1 + gated) * queries + 2) * size)
    return compare(fast, plain, [projected], [bench.weight(size, std=0.5) for _ in range(2 * qk_norm)])


def softmax_attention(bench, heads, kv_heads, size, window=None, has_sinks=False):
    def fast(q, k, v, sinks=None):
        return [banded_attention(q, k, v, sinks, bench.row.bands(window), 0.1)]

    def plain(q, k, v, sinks=None):
        return [bench.each_sample(lambda *sample: plain_attention(*sample, sinks, 0.1, window), q, k, v)]

    inputs = [bench.tokens(count * size).unflatten(1, (count, size)) for count in (heads, kv_heads, kv_heads)]
    return compare(fast, plain, inputs + [bench.weight(heads, std=2)] * has_sinks)


def shared_rows(bench, width):
    """Half of the tokens are copies, of which the first token has the most."""
    positions = torch.arange(sum(bench.lengths))
    representatives = torch.where(
        positions % 2 == 0, positions, (torch.rand(len(positions)) ** 4 * positions).long() // 2 * 2
    )
    sharing = Sharing.of(representatives.numpy(), torch.device(bench.device))
    return compare(lambda x: sharing.expand(*sharing.compact(x)), lambda x: [x[representatives]], [bench.tokens(width)])
