"""Each Triton operation beside plain FP32 torch. As a script: at toy sizes, for Triton's interpreter."""

import json
from itertools import accumulate
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch.nn import functional

from megaplug_fast.context import Layout, MicroBatch
from megaplug_fast.kernels.triton import adam, exponential_sums, softmax
from megaplug_fast.kernels.triton.schedule import Schedule
from megaplug_fast.kernels.triton.top_k import Scoring, Tallies
from megaplug_fast.ops import fp8
from megaplug_fast.ops.attention_inputs import Groups, attention_inputs
from megaplug_fast.ops.cross_entropy import Head, supervised_losses
from megaplug_fast.ops.delta_inputs import Heads, delta_inputs
from megaplug_fast.ops.feed_forward import FeedForward
from megaplug_fast.ops.gradients import SharedGradient
from megaplug_fast.ops.linear import linear
from megaplug_fast.ops.mamba import Mixer
from megaplug_fast.ops.norm import Norm, branch
from megaplug_fast.ops.output_gate import gate_heads
from megaplug_fast.ops.permutation import Copies, collect, spread
from megaplug_fast.ops.projection import Adapter, Output, Projection
from megaplug_fast.ops.routing import route
from megaplug_fast.ops.weights import Dense, ExpertMatrices, Experts, dense
from megaplug_nemotron.mamba.reference import convolve, scan

ALONE = SimpleNamespace(size=lambda: 1)
SCALE = 1.5


class Bench(NamedTuple):
    lengths: list
    device: str = "cpu"
    dtype: torch.dtype = torch.float32

    @property
    def batch(self):
        layout = Layout(torch.tensor([0, *accumulate(self.lengths)]), sum(self.lengths))
        return MicroBatch(layout, ALONE, torch.device(self.device))

    @property
    def row(self):
        return self.batch.row

    def adapters(self, rank, *shapes):
        """Two matrices for each weight of those shapes, or none at rank 0."""
        sizes = [size for outputs, inputs in shapes if rank for size in ((rank, inputs), (outputs, rank))]
        return [self.weight(*size, std=0.7 * size[1] ** -0.5) for size in sizes]

    def tokens(self, width):
        return self.weight(sum(self.lengths), width, std=1)

    def weight(self, *shape, std=0.02):
        return (torch.randn(shape, device=self.device) * std).to(self.dtype)

    def each_sample(self, function, *tensors):
        pieces = zip(*(tensor.split(self.lengths) for tensor in tensors), strict=True)
        return torch.cat([function(*piece) for piece in pieces if len(piece[0])])


def compare(fast, plain, inputs, weights=()):
    """Relative errors of the outputs, then of the inputs' gradients, then of the weights'."""
    ours = [tensor.clone().requires_grad_() for tensor in (*inputs, *weights)]
    theirs = [tensor.float().clone().requires_grad_() for tensor in (*inputs, *weights)]
    for weight in ours[len(inputs) :]:
        weight.main_grad = torch.ones_like(weight, dtype=torch.float32)  # they must add to what is there
    outputs, expected = fast(*ours), plain(*theirs)
    pulls = [torch.randn_like(output) for output in outputs]
    torch.autograd.backward(outputs, pulls)
    torch.autograd.backward(expected, [pull.float().view_as(each) for pull, each in zip(pulls, expected, strict=True)])
    found = [*outputs, *(x.grad for x in ours[: len(inputs)]), *(w.main_grad - 1 for w in ours[len(inputs) :])]
    wanted = [*expected, *(x.grad for x in theirs)]
    return [error(a.detach(), b.detach()) for a, b in zip(found, wanted, strict=True)]


def error(found, wanted):
    return float((found.float().flatten() - wanted.flatten()).norm() / wanted.norm().clamp(min=1e-9))


def rms(x, gain):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * gain


def act(x, gated):
    return functional.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1] if gated else x.relu().square()


def adapted(weights, factors):
    return Projection(weights, Adapter(*factors, SCALE) if factors else None)


def merged(weight, factors):
    return weight + SCALE * factors[1] @ factors[0] if factors else weight


def projection(bench, inputs, outputs, rank):
    def fast(x, residual, weight, *factors):
        return [linear(x, adapted(Dense(weight), factors), residual)]

    def plain(x, residual, weight, *factors):
        return [residual + x @ merged(weight, factors).T]

    weights = [bench.weight(outputs, inputs, std=inputs**-0.5), *bench.adapters(rank, (outputs, inputs))]
    return compare(fast, plain, [bench.tokens(inputs), bench.tokens(outputs)], weights)


def mlp(bench, hidden, inner, gated, rank=0, in_products=False):
    def fast(x, gain, first, second, *factors):
        normed, residual = branch(x.clone(), Norm(gain, 1e-6, float(gated)))
        block = FeedForward(adapted(Dense(first), factors[:2]), adapted(Dense(second), factors[2:]), gated)
        if in_products:
            from megaplug_fast.ops.swiglu import swiglu_in_products

            return [swiglu_in_products(block, normed, residual, Output.IN_PLACE)]
        return [block(normed, None, residual, Output.IN_PLACE)]

    def plain(x, gain, first, second, *factors):
        return [x + act(rms(x, gain + gated) @ merged(first, factors[:2]).T, gated) @ merged(second, factors[2:]).T]

    first = bench.weight(inner * (1 + gated), hidden, std=hidden**-0.5)
    weights = [bench.weight(hidden, std=0.5), first, bench.weight(hidden, inner, std=inner**-0.5)]
    weights[0][3] = -gated  # a gain of zero
    first[5] = 0  # and a gate of zero, whose gradient is not
    return compare(fast, plain, [bench.tokens(hidden)], weights + bench.adapters(rank, first.shape, (hidden, inner)))


def gdn(bench, keys, values, size):
    """Everything around the delta rule. The gate acts on the values, since it must come after them."""
    heads, width = Heads(keys, values, size), (2 * keys + values) * size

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


def mamba(bench, heads, size, groups, state, runs):
    """The rates are slow enough for a state to outlast several chunks. The reference is in FP64: in FP32 its own
    gradient of the rates cancels. Its scan gets inputs of the bench's precision, as mamba_ssm's does: that rounding
    alone can move the gradient of the steps' bias by 1%."""
    width, row = heads * size, bench.row
    channels = width + 2 * groups * state

    def fast(projected, *weights):
        return [Mixer(*weights, 1e-6, groups)(projected, row.positions, row.joined(runs).offsets)]

    def plain(*tensors):
        projected, taps, bias, step_bias, a_log, skip, gain = (each.double() for each in tensors)
        gate, mixed, step = projected[None].split([width, channels, heads], -1)
        mixed = functional.silu(convolve(mixed, taps[:, 0], row.samples[None]) + bias)
        mixed = mixed + (mixed.to(bench.dtype) - mixed).detach()
        x, step = mixed[..., :width].unflatten(-1, (heads, size)), functional.softplus(step + step_bias)
        write, read = mixed[..., width:].unflatten(-1, (2, groups, state)).unbind(-3)
        y = scan(x * step[..., None], -step * a_log.exp(), write, read, row.samples[None], 128) + x * skip[:, None]
        gated = y.flatten(-2) * functional.silu(gate)
        return [(rms(gated.view(len(projected), groups, -1), 1).flatten(1) * gain).float()]

    weights = [bench.weight(channels, 1, 4, std=0.5), bench.weight(channels, std=0.5), bench.weight(heads, std=1) - 2]
    weights += [bench.weight(heads, std=2) - 1, bench.weight(heads, std=1), bench.weight(width, std=1)]
    return compare(fast, plain, [bench.tokens(width + channels + heads)], weights)


def attention(bench, count, queries, size):
    groups, pairs = Groups(count, queries, size), size // 8
    rates = 1e7 ** -(torch.arange(pairs, device=bench.device) / pairs)
    angles = (torch.arange(max(bench.lengths), device=bench.device)[:, None] * rates).repeat(1, 2)

    def fast(projected, query_gain, key_gain):
        shared, cos_sin = SharedGradient(projected), bench.batch.cos_sin(angles[:, None, None], packed=True)
        parts = attention_inputs(
            projected, shared, (Norm(query_gain, 1e-6, 1.0), Norm(key_gain, 1e-6, 1.0)), cos_sin, groups
        )
        return [*parts, gate_heads(parts[0], projected, shared, lambda x: groups.split(x)[1])]

    def plain(projected, query_gain, key_gain):
        def rotate(x):
            low, high, rest = x.split([pairs, pairs, size - 2 * pairs], -1)
            cos, sin = (turn(angles[: len(x), None, :pairs]) for turn in (torch.cos, torch.sin))
            return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], -1)

        parts = projected.view(len(projected), count, -1, size).split([queries, queries, 1, 1], 2)
        q, gate, k, v = (part.flatten(1, 2) for part in parts)
        q, k = (bench.each_sample(rotate, rms(x, gain + 1)) for x, gain in [(q, query_gain), (k, key_gain)])
        return [q, k, v, q * gate.sigmoid()]

    projected = bench.tokens(count * (2 * queries + 2) * size)
    return compare(fast, plain, [projected], [bench.weight(size, std=0.5), bench.weight(size, std=0.5)])


def experts(bench, hidden, inner, gated, count, top_k, rank=0, senders=0):
    """The first expert gets every token, and the second none. With `senders`, rows lie as all-to-all leaves them."""
    scores = torch.rand(sum(bench.lengths), count, device=bench.device)
    scores[:, 0], scores[:, 1] = 2, -1
    chosen = scores.topk(top_k).indices
    sender = torch.arange(len(scores), device=bench.device)[:, None] * senders // len(scores)
    keys = (sender * count + chosen).flatten()
    order, counts = keys.sort(stable=True).indices, keys.bincount(minlength=count * max(senders, 1)).view(-1, count)

    def fast(x, probabilities, *weights):
        first, second = ExpertMatrices(weights[:count]), ExpertMatrices(weights[count : 2 * count])
        schedule, fan = Schedule.of(counts, len(keys), None if senders else order), 1 if senders else top_k
        layers = Experts(first, schedule, (fan, 1)), Experts(second, schedule, (1, fan))
        block = FeedForward(*map(adapted, layers, (weights[2 * count :][:2], weights[2 * count :][2:])), gated)
        if not senders:
            return [block(x, probabilities.flatten(), x)]
        copies = Copies.of(order, top_k)
        return [collect(block(spread(x, copies), probabilities.flatten()[order]), copies, x)]

    def plain(x, probabilities, *weights):
        total, factors = x, weights[2 * count :]
        for expert in range(count):
            first, second = merged(weights[expert], factors[:2]), merged(weights[count + expert], factors[2:])
            mine, slots = (chosen == expert).nonzero().unbind(1)
            total = total.index_add(
                0, mine, act(x[mine] @ first.T, gated) @ second.T * probabilities[mine, slots, None]
            )
        return [total]

    shapes = [(inner * (1 + gated), hidden), (hidden, inner)]
    weights = [bench.weight(*shape, std=shape[1] ** -0.5) for shape in shapes for _ in range(count)]
    probabilities = torch.rand(chosen.shape, device=bench.device)
    return compare(fast, plain, [bench.tokens(hidden), probabilities], weights + bench.adapters(rank, *shapes))


def on_fp8_weights(bench, hidden, inner, count, rank):
    """An adapted projection, and adapted experts of very different sizes. The weights have zero rows and outliers."""
    weights = [bench.weight(inner, hidden, std=hidden**-0.5) * 8.0 ** (expert % 3 - 1) for expert in range(count)]
    for weight in weights:
        weight[1], weight[2, 3] = 0, 1000 * weight.abs().median()
    weights[-1].zero_()
    wide = [(held.values.float() * held.scale) for held in map(fp8.store, weights)]
    chosen = torch.arange(sum(bench.lengths), device=bench.device) % count
    schedule = Schedule.of(chosen.bincount()[None], len(chosen), chosen.sort(stable=True).indices)

    def fast(x, *factors):
        layers = dense(weights[0]), Experts(ExpertMatrices(weights), schedule, (1, 1))
        return [linear(x, adapted(layers[0], factors[:2])), linear(x, adapted(layers[1], factors[2:]))]

    def plain(x, *factors):
        routed = sum((chosen == index)[:, None] * (x @ merged(each, factors[2:]).T) for index, each in enumerate(wide))
        return [x @ merged(wide[0], factors[:2]).T, routed]

    return compare(fast, plain, [bench.tokens(hidden)], bench.adapters(rank, *[(inner, hidden)] * 2))


def router(bench, hidden, count, top_k, sigmoid, normalized=True):
    """With three sequences, padding, and for the sigmoid a bias. Equal logits in BF16 would make the choice arbitrary,
    so the inputs are in steps that FP32 sums hold exactly, and the last feature breaks ties."""
    x, weight = (
        (bench.tokens(hidden) * 2).round() / 2,
        (bench.weight(count, hidden, std=hidden**-0.5) * 128).round() / 128,
    )
    x[:, -1], weight[:, -1] = 2**-8, torch.arange(count, device=bench.device) / 256
    bias = bench.weight(count, std=0.1).float() if sigmoid else None
    sequences = torch.arange(len(x), device=bench.device) * 3 // len(x)
    padding, pull = torch.rand(len(x), device=bench.device) < 0.2, bench.weight(3, count, std=1).float()
    counted = functional.one_hot(sequences, 3).T.float() * ~padding
    loads, seen = torch.zeros(count, dtype=torch.long, device=bench.device), []

    def fast(x, weight):
        def balance(*tallies):
            seen.extend(tallies)
            return lambda: pull

        tallies = Tallies(padding, loads, sequences.int(), 3)
        choice = route(x, Dense(weight), bias, Scoring(top_k, sigmoid, normalized, 2.5), tallies, balance)
        seen.extend([choice.counts, loads, choice.experts])
        return [choice.weights]

    def plain(x, weight):
        logits = x @ weight.T
        scores = logits.sigmoid() if sigmoid else logits.softmax(1)
        chosen = (scores + bias if sigmoid else logits).topk(top_k).indices
        weights, sums = scores.gather(1, chosen), counted @ (scores / scores.sum(1, keepdim=True))
        hits, unbiased = (
            functional.one_hot(each, count).sum(1).float() for each in (chosen, logits.topk(top_k).indices)
        )
        seen.extend([counted @ unbiased, sums.detach(), hits.sum(0), counted.sum(0) @ hits, chosen.float()])
        (sums * pull).sum().backward(retain_graph=True)
        return [2.5 * (weights / weights.sum(1, keepdim=True) if normalized else weights)]

    return compare(fast, plain, [x], [weight]) + list(map(error, seen[:5], seen[5:]))


def softmax_passes(bench, vocabulary):
    logits = bench.weight(5, vocabulary, std=4)
    targets = torch.tensor([0, vocabulary - 1, 7, -3, vocabulary + 2], device=bench.device)
    scales, normalizers = torch.rand(5, device=bench.device), softmax.log_sum_exp(logits)
    hit = torch.arange(vocabulary, device=bench.device) == targets[:, None]
    wanted = logits.float().logsumexp(1), (logits.float().softmax(1) - hit.float()) * scales[:, None]
    softmax.overwrite_with_gradient(logits, normalizers, targets, scales)
    return [error(normalizers, wanted[0]), error(logits, wanted[1])]


def exponentials_against_the_target(bench, vocabulary, size, width):
    """What follows QuACK's product. The last two tokens are so wrong that their exponentials are huge, and infinite."""
    hidden, weight = bench.weight(5, size, std=1), bench.weight(vocabulary, size, std=size**-0.5)
    hidden[3:] *= 70 / (hidden[3].float() @ weight.float().T).max()
    hidden[4] *= 3
    logits = hidden.float() @ weight.float().T
    targets = torch.tensor([0, vocabulary - 1, logits[2].argmax(), logits[3].median(0)[1], logits[4].argmin()])
    hit = torch.arange(vocabulary, device=bench.device) == (targets := targets.to(bench.device))[:, None]
    exact = (logits - logits[hit][:, None] + 0.1).exp()
    sums = functional.pad(exact, (0, -vocabulary % width), value=7).unflatten(1, (-1, width)).sum(2)
    stored = exact.to(bench.dtype, copy=True)
    losses, totals = exponential_sums.finish(stored, sums, width, exact[hit], hidden, weight, targets)
    wanted = functional.cross_entropy(logits, targets, reduction="none")
    assert 60 < wanted[3] < wanted[4] and exact[4].isinf().any()
    return [error(losses / wanted, wanted / wanted), error(stored / totals[:, None], logits.softmax(1) * ~hit)]


def loss_by_exponentials(bench, vocabulary, size):
    """What surrounds that product, with many tokens for each target."""
    labels = torch.arange(sum(bench.lengths), device=bench.device) % 3
    rows, scales = torch.arange(len(labels), device=bench.device), torch.rand(len(labels), device=bench.device)

    def fill_exponentials(space, hidden, weight, targets):
        logits = hidden.float() @ weight.float().T
        space.copy_(logits.softmax(1).scatter(1, targets[:, None], 0) * 7)
        return functional.cross_entropy(logits, targets, reduction="none"), torch.full_like(scales, 7)

    ours, weight = bench.tokens(size).requires_grad_(), bench.weight(vocabulary, size, std=0.3).requires_grad_()
    x, w = (each.detach().float().requires_grad_() for each in (ours, weight))
    weight.main_grad = torch.ones_like(w)
    supervised_losses(ours, labels, Head(weight, None, fill_exponentials), rows, scales).backward(scales)
    functional.cross_entropy(x @ w.T, labels, reduction="none").backward(scales)
    return [error(ours.grad, x.grad), error(weight.main_grad - 1, w.grad)]


def adam_steps(bench, count):
    """Tensors whose sizes and places suit wide loads, and some whose do not; with a narrower copy, and without."""
    mine = [bench.weight(size).float() for size in (count, 48, 4096, 5, 4112)] + [bench.weight(35).float()[3:]]
    theirs = [torch.nn.Parameter(each.clone()) for each in mine]
    group = {"lr": 1e-2, "betas": (0.9, 0.95), "eps": 1e-3, "weight_decay": 0.1}
    plain, copies = torch.optim.AdamW(theirs, **group), [bench.weight(len(each)) for each in mine]
    copies[2] = None
    entries = [
        adam.Entry(each, *(torch.zeros_like(each) for _ in "gms"), copy)
        for each, copy in zip(mine, copies, strict=True)
    ]
    for step in (1, 2, 3):
        scale = torch.rand(1, device=bench.device) / 100
        for entry, weight in zip(entries, theirs, strict=True):
            weight.grad = entry.grad.normal_() * scale
        adam.update(entries, group | {"step": step, "bias_correction": True}, scale)
        plain.step()
    errors = []
    for entry, weight in zip(entries, theirs, strict=True):
        assert entry.copy is None or torch.equal(entry.copy, entry.weight.to(bench.dtype))
        wanted = (weight.detach(), plain.state[weight]["exp_avg"], plain.state[weight]["exp_avg_sq"])
        errors += map(error, (entry.weight, entry.mean, entry.square), wanted)
    assert max(errors) < 1e-5, errors
    return errors


if __name__ == "__main__":
    import fast_interpreter  # noqa: F401

    torch.manual_seed(0)
    ragged, full = Bench([0, 1, 3, 0, 0, 27, 2, 32, 4, 0]), Bench([64])
    results = {
        "swiglu": mlp(ragged, 48, 600, True),
        "squared relu": mlp(full, 64, 24, False),
        "gdn": gdn(ragged, 2, 4, 16),
        "gdn, one sample": gdn(full, 2, 2, 16),
        "mamba": mamba(Bench([1, 3, 0, 140, 48, 2, 70]), 4, 16, 2, 16, 2),
        "attention": attention(ragged, 2, 3, 32),
        "adapted projection": projection(ragged, 40, 24, 4),
        "adapted swiglu": mlp(ragged, 48, 1100, True, rank=20),
        "adapted squared relu": mlp(full, 64, 24, False, rank=4),
        "swiglu experts": experts(Bench([150]), 80, 24, True, 4, 2),
        "adapted experts": experts(Bench([150]), 80, 24, True, 4, 2, rank=4),
        "experts, sorted": experts(ragged, 64, 64, False, 4, 2, senders=1),
        "adapted experts, from three ranks": experts(Bench([150]), 64, 64, False, 4, 2, rank=4, senders=3),
        "FP8 weights": on_fp8_weights(Bench([150]), 80, 24, 4, 4),
        "FP8 weights, in whole tiles": on_fp8_weights(ragged, 64, 64, 3, 4),
        "softmax router": router(ragged, 32, 12, 3, False),
        "softmax router, not normalized": router(full, 32, 8, 2, False, normalized=False),
        "sigmoid router": router(ragged, 32, 12, 3, True),
        "exponentials": exponentials_against_the_target(full, 301, 272, 48),
        "loss by exponentials": loss_by_exponentials(full, 50, 16),
        "adam": adam_steps(full, 3001),
        "softmax": softmax_passes(ragged, 10_000),
    }
    print(json.dumps(results))
