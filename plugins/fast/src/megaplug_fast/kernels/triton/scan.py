"""Mamba-2's scan. A program walks one head along a run of samples, a chunk at a time, with the state in registers.
The backward pass walks there and back for each chunk's state and that state's gradient, then does all chunks at once.

For each sample and head, from a zero state S:  S = exp(step rate) S + step B x';  y = S'C + D x.
Samples are kept apart by masks, so they may start anywhere in a chunk.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

_CHUNK, _OPTIONS = 64, {"num_warps": 4, "num_stages": 2}


class Scan(NamedTuple):
    mixed: Tensor
    """[tokens, heads * size + 2 * groups * state]: x, B and C."""
    steps: Tensor
    """[tokens, heads], strided, before the bias and the softplus."""
    step_bias: Tensor
    a_log: Tensor
    skip: Tensor
    positions: Tensor
    """Each token's place in its sample."""
    runs: Tensor
    """Where runs of whole samples start, and where the last ends."""
    groups: int
    size: int

    def forward(self) -> Tensor:
        output = self.mixed.new_empty(len(self.mixed), len(self.skip) * self.size)
        _outputs[self._grid](*self[:7], output, **self._sizes)
        return output

    def backward(self, grad: Tensor, grad_steps: Tensor) -> tuple[Tensor, Tensor]:
        """Fill `grad_steps`, whose strides are those of `steps`. Returns the gradient of `mixed`, and the partial
        gradients of the three small weights."""
        (heads, runs), sizes, tokens = self._grid, self._sizes, len(grad)
        chunks = tokens // _CHUNK + runs
        states, spans = grad.new_empty(chunks, heads, 2, sizes["STATE"], self.size), self.runs.new_zeros(chunks, 2)
        _states[heads, runs, 2](*self[:7], grad, states, spans, **sizes)
        grad_mixed, partials = torch.empty_like(self.mixed), grad.new_empty(3, chunks, heads, dtype=torch.float32)
        by_head = grad.new_empty(tokens, 2 * self.groups, heads // self.groups, sizes["STATE"])
        _gradients[heads, chunks](*self[:6], spans, states, grad, grad_mixed, by_head, grad_steps, partials, **sizes)
        torch.sum(by_head, 2, out=grad_mixed[:, grad.size(1) :].unflatten(1, (2 * self.groups, -1)))
        return grad_mixed, partials

    @property
    def _grid(self) -> tuple[int, int]:
        return len(self.skip), len(self.runs) - 1

    @property
    def _sizes(self) -> dict[str, Any]:
        heads = len(self.skip)
        state = (self.mixed.size(1) - heads * self.size) // (2 * self.groups)
        sizes = {"STRIDE": self.steps.stride(0), "HEADS": heads, "GROUPS": self.groups, "SIZE": self.size}
        return sizes | {"STATE": state, "CHUNK": _CHUNK} | _OPTIONS


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    return tl.dot(left, right, total, input_precision="ieee")


@triton.jit
def _inputs(
    mixed: tl.tensor, tokens: tl.tensor, inside: tl.tensor, HEADS: tl.constexpr, GROUPS: tl.constexpr,
    SIZE: tl.constexpr, STATE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """This head's x, and its group's B and C."""
    rows, head = mixed + tokens[:, None] * (HEADS * SIZE + 2 * GROUPS * STATE), tl.program_id(0)
    shared = rows + HEADS * SIZE + head // (HEADS // GROUPS) * STATE + tl.arange(0, STATE)[None, :]
    x = tl.load(rows + head * SIZE + tl.arange(0, SIZE)[None, :], inside[:, None], other=0)
    return x, tl.load(shared, inside[:, None], other=0), tl.load(shared + GROUPS * STATE, inside[:, None], other=0)


@triton.jit
def _decays(raw: tl.tensor, rate: tl.tensor, position: tl.tensor, inside: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    """Each token's step, and its log decay since the chunk's start. Then what is left of the starting state at each
    token, of each token's write at the chunk's end, and of the starting state there."""
    place, small = tl.arange(0, CHUNK), tl.exp(-tl.abs(raw))
    step = tl.where(
        inside, tl.maximum(raw, 0) + tl.where(small < 1e-3, small - small * small / 2, tl.log(1 + small)), 0
    )
    since = tl.cumsum(step * rate, 0)
    whole, last = tl.sum(tl.where(place == CHUNK - 1, since, 0)), tl.sum(tl.where(place == CHUNK - 1, position, 0))
    carried = tl.where(position > place, tl.exp(since), 0)
    lasting = tl.where(last >= CHUNK - 1 - place, tl.exp(whole - since), 0)
    return step, since, carried, lasting, tl.where(last >= CHUNK, tl.exp(whole), 0)


@triton.jit
def _between(since: tl.tensor, position: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    """What is left at each token of each earlier one's write."""
    distance = tl.arange(0, CHUNK)[:, None] - tl.arange(0, CHUNK)[None, :]
    visible = (distance >= 0) & (distance <= position[:, None])
    return tl.exp(tl.where(visible, since[:, None] - since[None, :], float("-inf")))


@triton.jit
def _state_at(chunk: tl.tensor, HEADS: tl.constexpr, SIZE: tl.constexpr, STATE: tl.constexpr) -> tl.tensor:
    """The state at the chunk's start. The gradient of that at its end lies next."""
    first = (chunk.to(tl.int64) * HEADS + tl.program_id(0)) * (2 * STATE * SIZE)
    return first + tl.arange(0, STATE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]


@triton.jit
def _outputs(
    mixed: tl.tensor, steps: tl.tensor, step_bias: tl.tensor, a_log: tl.tensor, skips: tl.tensor, positions: tl.tensor,
    runs: tl.tensor, outputs: tl.tensor, STRIDE: tl.constexpr, HEADS: tl.constexpr, GROUPS: tl.constexpr,
    SIZE: tl.constexpr, STATE: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    head, start, end = tl.program_id(0), tl.load(runs + tl.program_id(1)), tl.load(runs + tl.program_id(1) + 1)
    bias, skip = tl.load(step_bias + head).to(tl.float32), tl.load(skips + head).to(tl.float32)
    rate, state = -tl.exp(tl.load(a_log + head).to(tl.float32)), tl.zeros((STATE, SIZE), tl.float32)
    for first in range(start, end, CHUNK):
        tokens = (first + tl.arange(0, CHUNK)).to(tl.int64)
        inside = tokens < end
        x, write, read = _inputs(mixed, tokens, inside, HEADS, GROUPS, SIZE, STATE)
        raw = tl.load(steps + tokens * STRIDE + head, inside, other=0).to(tl.float32) + bias
        position = tl.load(positions + tokens, inside, other=0)
        step, since, carried, lasting, kept = _decays(raw, rate, position, inside, CHUNK)
        mixing = _dot(read, write.T) * _between(since, position, CHUNK) * step[None, :]
        y = _dot(mixing.to(x.dtype), x, _dot(read, state.to(x.dtype)) * carried[:, None] + skip * x)
        at = tokens[:, None] * (HEADS * SIZE) + head * SIZE + tl.arange(0, SIZE)[None, :]
        tl.store(outputs + at, y, inside[:, None])
        state = _dot(write.T, (x * (step * lasting)[:, None]).to(x.dtype), state * kept)


@triton.jit
def _states(
    mixed: tl.tensor, steps: tl.tensor, step_bias: tl.tensor, a_log: tl.tensor, skips: tl.tensor, positions: tl.tensor,
    runs: tl.tensor, grads: tl.tensor, states: tl.tensor, spans: tl.tensor, STRIDE: tl.constexpr, HEADS: tl.constexpr,
    GROUPS: tl.constexpr, SIZE: tl.constexpr, STATE: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """The way back is the way there, with C for B and the outputs' gradient for x.

    A run's chunks are numbered from its first token's, plus one for each run before it. `spans` gets their bounds.
    """
    head, run, back = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    start, end, bias = tl.load(runs + run), tl.load(runs + run + 1), tl.load(step_bias + head).to(tl.float32)
    rate, state = -tl.exp(tl.load(a_log + head).to(tl.float32)), tl.zeros((STATE, SIZE), tl.float32)
    width: tl.constexpr = HEADS * SIZE + 2 * GROUPS * STATE
    shared = mixed + HEADS * SIZE + (back * GROUPS + head // (HEADS // GROUPS)) * STATE + tl.arange(0, STATE)[None, :]
    own, stride = (
        (grads if back else mixed) + head * SIZE + tl.arange(0, SIZE)[None, :],
        HEADS * SIZE if back else width,
    )
    chunks = tl.cdiv(end - start, CHUNK)
    for done in range(chunks):
        first = start + tl.where(back == 1, chunks - 1 - done, done) * CHUNK
        tokens, chunk = (first + tl.arange(0, CHUNK)).to(tl.int64), first // CHUNK + run
        inside = tokens < end
        x = tl.load(own + tokens[:, None] * stride, inside[:, None], other=0)
        write = tl.load(shared + tokens[:, None] * width, inside[:, None], other=0)
        raw = tl.load(steps + tokens * STRIDE + head, inside, other=0).to(tl.float32) + bias
        position = tl.load(positions + tokens, inside, other=0)
        step, _, carried, lasting, kept = _decays(raw, rate, position, inside, CHUNK)
        tl.store(states + _state_at(chunk, HEADS, SIZE, STATE) + back * (STATE * SIZE), state)
        tl.store(spans + 2 * chunk + back, tl.where(back == 1, end, first), head == 0)
        state = _dot(write.T, (x * tl.where(back == 1, carried, step * lasting)[:, None]).to(x.dtype), state * kept)


@triton.jit
def _gradients(
    mixed: tl.tensor, steps: tl.tensor, step_bias: tl.tensor, a_log: tl.tensor, skips: tl.tensor, positions: tl.tensor,
    spans: tl.tensor, states: tl.tensor, grads: tl.tensor, grad_mixed: tl.tensor, by_head: tl.tensor,
    grad_steps: tl.tensor, partials: tl.tensor, STRIDE: tl.constexpr, HEADS: tl.constexpr, GROUPS: tl.constexpr,
    SIZE: tl.constexpr, STATE: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    head, chunk, place = tl.program_id(0), tl.program_id(1), tl.arange(0, CHUNK)
    first, end = tl.load(spans + 2 * chunk), tl.load(spans + 2 * chunk + 1)
    sums, part = partials + chunk * HEADS + head, tl.num_programs(1) * HEADS
    if first == end:  # no chunk has this number
        tl.store(sums + part * tl.arange(0, 4), 0.0, tl.arange(0, 4) < 3)
        return
    bias, skip = tl.load(step_bias + head).to(tl.float32), tl.load(skips + head).to(tl.float32)
    rate, tokens = -tl.exp(tl.load(a_log + head).to(tl.float32)), (first + place).to(tl.int64)
    inside, columns, before = tokens < end, head * SIZE + tl.arange(0, SIZE)[None, :], place[:, None] < place[None, :]
    x, write, read = _inputs(mixed, tokens, inside, HEADS, GROUPS, SIZE, STATE)
    grad = tl.load(grads + tokens[:, None] * (HEADS * SIZE) + columns, inside[:, None], other=0)
    raw = tl.load(steps + tokens * STRIDE + head, inside, other=0).to(tl.float32) + bias
    position = tl.load(positions + tokens, inside, other=0)
    step, since, carried, lasting, kept = _decays(raw, rate, position, inside, CHUNK)
    tl.store(sums + 2 * part, tl.sum(grad.to(tl.float32) * x))

    # A token's decay acts on every path from a write before it to a read from it on, or to the chunk's end.
    # Each kind of path is summed as it stands: differences of running sums would cancel.
    between, scores = _between(since, position, CHUNK), _dot(read, write.T)
    grad_scores = _dot(grad, x.T) * between
    mixing, flows = (scores * between * step[None, :]).to(x.dtype), grad_scores * scores
    grad_step, grad_scores = tl.sum(flows, 0), (grad_scores * step[None, :]).to(x.dtype)
    paths = _dot((flows * step[None, :]).to(x.dtype), before.to(x.dtype))

    later = tl.load(states + _state_at(chunk, HEADS, SIZE, STATE) + STATE * SIZE)
    written = _dot(write, later) * lasting[:, None]
    through_state = tl.sum(written * x, 1)
    grad_x = _dot(mixing.T, grad, written * step[:, None] + skip * grad)
    tl.store(grad_mixed + tokens[:, None] * (HEADS * SIZE + 2 * GROUPS * STATE) + columns, grad_x, inside[:, None])
    state = tl.load(states + _state_at(chunk, HEADS, SIZE, STATE))
    from_state = tl.sum(_dot(read, state) * grad, 1) * carried
    grad_decay = tl.sum(tl.where(before, (through_state * step)[:, None], paths + from_state[:, None]), 0)
    grad_decay += kept * tl.sum(later.to(tl.float32) * state)
    grad_raw = tl.where(inside, (grad_step + through_state + grad_decay * rate) * tl.sigmoid(raw), 0)
    tl.store(grad_steps + tokens * STRIDE + head, grad_raw, inside)
    tl.store(sums, tl.sum(grad_raw))
    tl.store(sums + part, tl.sum(grad_decay * step) * rate)

    mine = by_head + (tokens[:, None] * (2 * HEADS) + head) * STATE + tl.arange(0, STATE)[None, :]
    tl.store(mine, _dot(grad_scores.T, read, _dot(x, later.T) * (step * lasting)[:, None]), inside[:, None])
    grad_read = _dot(grad_scores, write, _dot(grad, state.T) * carried[:, None])
    tl.store(mine + HEADS * STATE, grad_read, inside[:, None])
