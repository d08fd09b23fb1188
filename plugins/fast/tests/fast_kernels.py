"""Each Triton operation beside plain FP32 torch. As a script: at toy sizes, for Triton's interpreter."""

import json
from itertools import accumulate
from typing import NamedTuple

import torch
from torch.nn import functional

from megaplug_fast.kernels import adam, odds, softmax
from megaplug_fast.kernels.activation import activate
from megaplug_fast.kernels.attention_inputs import Groups, attention_inputs
from megaplug_fast.kernels.delta_inputs import Heads, delta_inputs
from megaplug_fast.kernels.gradients import Projection
from megaplug_fast.kernels.grouped import grouped_linear
from megaplug_fast.kernels.linear import linear
from megaplug_fast.kernels.norm import branch
from megaplug_fast.kernels.output_gate import gate_heads
from megaplug_fast.kernels.routing import Route, collect, spread
from megaplug_fast.rows import Row


class Bench(NamedTuple):
    lengths: list
    device: str = "cpu"
    dtype: torch.dtype = torch.float32

    @property
    def row(self):
        return Row(torch.tensor([0, *accumulate(self.lengths)]), sum(self.lengths), torch.device(self.device))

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


def mlp(bench, hidden, inner, gated, in_products=False):
    def fast(x, gain, first, second):
        normed, residual = branch(x.clone(), gain, 1e-6, gated)
        if in_products:
            from megaplug_fast.kernels.swiglu import swiglu_block

            return [swiglu_block(normed, first, second, residual)]
        return [linear(activate(linear(normed, first), gated), second, residual)]

    def plain(x, gain, first, second):
        return [x + act(rms(x, gain + gated) @ first.T, gated) @ second.T]

    first = bench.weight(inner * (1 + gated), hidden, std=hidden**-0.5)
    weights = [bench.weight(hidden, std=0.5), first, bench.weight(hidden, inner, std=inner**-0.5)]
    weights[0][3] = -gated  # a gain of zero
    first[5] = 0  # and a gate of zero, whose gradient is not
    return compare(fast, plain, [bench.tokens(hidden)], weights)


def gdn(bench, keys, values, size):
    """Everything around the delta rule. The gate acts on the values, since it must come after them."""
    heads, width = Heads(keys, values, size), (2 * keys + values) * size

    def fast(projected, kernel, a_log, dt_bias, gain):
        shared = Projection(projected)
        parts = delta_inputs(projected, shared, (kernel, a_log, dt_bias), bench.row.positions, heads)
        gated = gate_heads(parts[2], projected, shared, lambda x: heads.split(x)[1][:, None], (gain, 1e-6, True))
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


def attention(bench, count, queries, size):
    groups, pairs = Groups(count, queries, size), size // 8
    rates = 1e7 ** -(torch.arange(pairs, device=bench.device) / pairs)
    angles = (torch.arange(max(bench.lengths), device=bench.device)[:, None] * rates).repeat(1, 2)

    def fast(projected, query_gain, key_gain):
        shared, turns = Projection(projected), bench.row.turns(angles[:, None, None])
        parts = attention_inputs(projected, shared, (query_gain, key_gain, 1e-6, True), turns, groups)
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


def experts(bench, hidden, inner, gated, count, top_k):
    """The first expert gets every token but one, the second gets none, and the first token goes nowhere."""
    scores = torch.rand(sum(bench.lengths), count, device=bench.device)
    scores[:, 0], scores[:, 1] = 2, -1
    chosen = torch.zeros_like(scores, dtype=torch.bool).scatter(1, scores.topk(top_k).indices, True)
    chosen[0] = False

    def fast(x, chances, *weights):
        route = Route.plan(chances, chosen, top_k)
        inside = activate(grouped_linear(spread(x, route), weights[:count], route), gated, route.weights)
        return [collect(grouped_linear(inside, weights[count:], route), route, x)]

    def plain(x, chances, *weights):
        total = x
        for expert, (first, second) in enumerate(zip(weights[:count], weights[count:], strict=True)):
            mine = chosen[:, expert].nonzero()[:, 0]
            total = total.index_add(0, mine, act(x[mine] @ first.T, gated) @ second.T * chances[mine, expert, None])
        return [total]

    weights = [bench.weight(inner * (1 + gated), hidden, std=hidden**-0.5) for _ in range(count)]
    weights += [bench.weight(hidden, inner, std=inner**-0.5) for _ in range(count)]
    return compare(fast, plain, [bench.tokens(hidden), torch.rand_like(scores)], weights)


def softmax_passes(bench, vocabulary):
    logits = bench.weight(5, vocabulary, std=4)
    targets = torch.tensor([0, vocabulary - 1, 7, -3, vocabulary + 2], device=bench.device)
    scales, normalizers = torch.rand(5, device=bench.device), softmax.log_sum_exp(logits)
    hit = torch.arange(vocabulary, device=bench.device) == targets[:, None]
    wanted = logits.float().logsumexp(1), (logits.float().softmax(1) - hit.float()) * scales[:, None]
    softmax.overwrite_with_gradient(logits, normalizers, targets, scales)
    return [error(normalizers, wanted[0]), error(logits, wanted[1])]


def odds_against_the_target(bench, vocabulary, size, width):
    """What follows QuACK's product. The last two tokens are so wrong that their odds are huge, and infinite."""
    hidden, weight = bench.weight(5, size, std=1), bench.weight(vocabulary, size, std=size**-0.5)
    hidden[3:] *= 70 / (hidden[3].float() @ weight.float().T).max()
    hidden[4] *= 3
    logits = hidden.float() @ weight.float().T
    targets = torch.tensor([0, vocabulary - 1, logits[2].argmax(), logits[3].median(0)[1], logits[4].argmin()])
    hit = torch.arange(vocabulary, device=bench.device) == (targets := targets.to(bench.device))[:, None]
    exact = (logits - logits[hit][:, None] + 0.1).exp()
    sums = functional.pad(exact, (0, -vocabulary % width), value=7).unflatten(1, (-1, width)).sum(2)
    stored = exact.to(bench.dtype, copy=True)
    losses, totals = odds.finish(stored, sums, width, exact[hit], hidden, weight, targets)
    wanted = functional.cross_entropy(logits, targets, reduction="none")
    assert 60 < wanted[3] < wanted[4] and exact[4].isinf().any()
    return [error(losses / wanted, wanted / wanted), error(stored / totals[:, None], logits.softmax(1) - hit.float())]


def adam_steps(bench, count):
    mine, theirs = (weight := bench.weight(count).float()).clone(), torch.nn.Parameter(weight.clone())
    group = {"lr": 1e-2, "betas": (0.9, 0.95), "eps": 1e-3, "weight_decay": 0.1}
    plain, copy = torch.optim.AdamW([theirs], **group), bench.weight(count)
    state = {"exp_avg": torch.zeros_like(mine), "exp_avg_sq": torch.zeros_like(mine)}
    for step in (1, 2, 3):
        mine.grad, scale = torch.randn_like(mine), torch.rand(1, device=bench.device) / 100
        theirs.grad = mine.grad * scale
        adam.update(mine, copy, state, group | {"step": step, "bias_correction": True}, scale)
        plain.step()
    assert torch.equal(copy, mine.to(bench.dtype))
    errors = [error(mine, theirs.detach()), *(error(state[name], plain.state[theirs][name]) for name in state)]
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
        "attention": attention(ragged, 2, 3, 32),
        "swiglu experts": experts(Bench([150]), 80, 24, True, 4, 2),
        "squared relu experts": experts(ragged, 64, 64, False, 4, 2),
        "odds": odds_against_the_target(full, 301, 272, 48),
        "adam": adam_steps(full, 3001),
        "softmax": softmax_passes(ragged, 10_000),
    }
    print(json.dumps(results))
