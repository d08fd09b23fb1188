"""Mamba-2's chunked scan (SSD).

For each sample and head, with A = -exp(A_log) and a state S that starts at zero, each token computes

    S = exp(dt * A) * S + dt * B x.T
    y = S.T C + D * x

A program takes one head through one segment of whole samples, a chunk at a time, with S in registers. Masks keep the
samples apart, so they may start anywhere in a chunk. The backward pass first scans in both directions, for each
chunk's state and that state's gradient. It then computes all chunks in parallel.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from megaplug_fast.kernels.triton import cards


class Scan(NamedTuple):
    xbc: Tensor
    """The convolution's output, [tokens, heads * head dim + 2 * groups * state dim]."""
    dt: Tensor
    """The step sizes before their bias and softplus, a strided [tokens, heads]."""
    dt_bias: Tensor
    a_log: Tensor
    d_skip: Tensor
    """Mamba's D. Like `dt_bias` and `a_log`, it is [heads]."""
    positions: Tensor
    """Each token's position in its sample."""
    segments: Tensor
    """The cumulative lengths of the segments, [segments + 1]."""
    groups: int
    head_dim: int

    def forward(self) -> Tensor:
        """Return y as [tokens, heads * head dim]."""
        y = self.xbc.new_empty(len(self.xbc), len(self.d_skip) * self.head_dim)
        _forward[self._grid](*self._inputs, self.segments, y, **self._sizes)
        return y

    def backward(self, grad: Tensor, grad_dt: Tensor) -> tuple[Tensor, Tensor]:
        """Fill `grad_dt`, which has the strides of `dt`.

        Return the gradient of `xbc`, and the partial gradients of `dt_bias`, `a_log` and D as [3, chunks, heads].
        """
        heads, num_segments = self._grid
        inputs = self._inputs
        sizes = self._sizes
        tokens = len(grad)
        # Each segment may end in a partial chunk. This bound needs no look at `segments`, which is on the GPU.
        chunks = tokens // sizes["CHUNK"] + num_segments
        states = grad.new_empty(chunks, heads, 2, sizes["STATE_DIM"], self.head_dim)
        chunk_bounds = self.segments.new_zeros(chunks, 2)
        _chunk_states[heads, num_segments, 2](*inputs, self.segments, grad, states, chunk_bounds, **sizes)

        grad_xbc = torch.empty_like(self.xbc)
        partials = grad.new_empty(3, chunks, heads, dtype=torch.float32)
        # The heads of a group share B and C. Each writes its own gradients of them, and they are summed below.
        grad_bc = grad.new_empty(tokens, 2 * self.groups, heads // self.groups, sizes["STATE_DIM"])
        _backward[heads, chunks](*inputs, chunk_bounds, states, grad, grad_xbc, grad_bc, grad_dt, partials, **sizes)
        torch.sum(grad_bc, 2, out=grad_xbc[:, grad.size(1) :].unflatten(1, (2 * self.groups, -1)))
        return grad_xbc, partials

    @property
    def _inputs(self) -> tuple[Tensor, ...]:
        return self.xbc, self.dt, self.dt_bias, self.a_log, self.d_skip, self.positions

    @property
    def _grid(self) -> tuple[int, int]:
        return len(self.d_skip), len(self.segments) - 1

    @property
    def _sizes(self) -> dict[str, Any]:
        heads = len(self.d_skip)
        return {
            "STRIDE": self.dt.stride(0),
            "HEADS": heads,
            "GROUPS": self.groups,
            "HEAD_DIM": self.head_dim,
            "STATE_DIM": (self.xbc.size(1) - heads * self.head_dim) // (2 * self.groups),
            "CHUNK": _chunk_tokens(self.xbc),
            "num_warps": 4,
            "num_stages": 2,
        }


def _chunk_tokens(x: Tensor) -> int:
    """Choose the chunk so that the backward kernel fits the card at the largest heads and states.

    For 64 tokens it takes up to 100 KiB of shared memory in BF16, and 208 in FP32. On an A100 it would also spill
    registers. For 32 tokens it takes 52 and 125 KiB.
    """
    card = cards.card_of(x.device)
    if card.shared_bytes >= 208 * 1024:
        return 64
    return 16 if card.has_little_shared_memory and x.dtype == torch.float32 else 32


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    return tl.dot(left, right, total, input_precision="ieee")


@triton.jit
def _load_xbc(
    xbc: tl.tensor, tokens: tl.tensor, mask: tl.tensor, HEADS: tl.constexpr, GROUPS: tl.constexpr,
    HEAD_DIM: tl.constexpr, STATE_DIM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return this head's x, and its group's B and C."""
    rows = xbc + tokens[:, None] * (HEADS * HEAD_DIM + 2 * GROUPS * STATE_DIM)
    head = tl.program_id(0)
    bc_pointers = rows + HEADS * HEAD_DIM + head // (HEADS // GROUPS) * STATE_DIM + tl.arange(0, STATE_DIM)[None, :]
    x = tl.load(rows + head * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :], mask[:, None], other=0)
    return (
        x,
        tl.load(bc_pointers, mask[:, None], other=0),
        tl.load(bc_pointers + GROUPS * STATE_DIM, mask[:, None], other=0),
    )


@triton.jit
def _decays(raw_dt: tl.tensor, a: tl.tensor, position: tl.tensor, mask: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    """Return dt, the cumulative sum of dt * A within the chunk, and three decays that are zero across samples.

    `decay_in` is from the chunk's start to each token, `decay_out` from each token to the chunk's end, and
    `decay_chunk` from its start to its end.
    """
    index = tl.arange(0, CHUNK)
    small = tl.exp(-tl.abs(raw_dt))
    # This is softplus. A series replaces log(1 + small) where that sum would lose the digits of `small`.
    dt = tl.where(mask, tl.maximum(raw_dt, 0) + tl.where(small < 1e-3, small - small * small / 2, tl.log(1 + small)), 0)
    cumsum = tl.cumsum(dt * a, 0)
    chunk_sum = tl.sum(tl.where(index == CHUNK - 1, cumsum, 0))
    last_position = tl.sum(tl.where(index == CHUNK - 1, position, 0))
    decay_in = tl.where(position > index, tl.exp(cumsum), 0)
    decay_out = tl.where(last_position >= CHUNK - 1 - index, tl.exp(chunk_sum - cumsum), 0)
    return dt, cumsum, decay_in, decay_out, tl.where(last_position >= CHUNK, tl.exp(chunk_sum), 0)


@triton.jit
def _decay_matrix(cumsum: tl.tensor, position: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    """Return [CHUNK, CHUNK] with the decay from token j to token i, or zero unless j <= i in the same sample."""
    distance = tl.arange(0, CHUNK)[:, None] - tl.arange(0, CHUNK)[None, :]
    visible = (distance >= 0) & (distance <= position[:, None])
    return tl.exp(tl.where(visible, cumsum[:, None] - cumsum[None, :], float("-inf")))


@triton.jit
def _state_offsets(chunk: tl.tensor, HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, STATE_DIM: tl.constexpr) -> tl.tensor:
    """Locate this head's state at the chunk's start. The gradient of the state at its end follows it in memory."""
    first = (chunk.to(tl.int64) * HEADS + tl.program_id(0)) * (2 * STATE_DIM * HEAD_DIM)
    return first + tl.arange(0, STATE_DIM)[:, None] * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :]


@triton.jit
def _forward(
    xbc: tl.tensor, dts: tl.tensor, dt_bias: tl.tensor, a_log: tl.tensor, d_skips: tl.tensor, positions: tl.tensor,
    segments: tl.tensor, outputs: tl.tensor, STRIDE: tl.constexpr, HEADS: tl.constexpr, GROUPS: tl.constexpr,
    HEAD_DIM: tl.constexpr, STATE_DIM: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    head = tl.program_id(0)
    start = tl.load(segments + tl.program_id(1))
    end = tl.load(segments + tl.program_id(1) + 1)
    bias = tl.load(dt_bias + head).to(tl.float32)
    d = tl.load(d_skips + head).to(tl.float32)
    a = -tl.exp(tl.load(a_log + head).to(tl.float32))
    state = tl.zeros((STATE_DIM, HEAD_DIM), tl.float32)
    for first in range(start, end, CHUNK):
        tokens = (first + tl.arange(0, CHUNK)).to(tl.int64)
        mask = tokens < end
        x, b, c = _load_xbc(xbc, tokens, mask, HEADS, GROUPS, HEAD_DIM, STATE_DIM)
        raw_dt = tl.load(dts + tokens * STRIDE + head, mask, other=0).to(tl.float32) + bias
        position = tl.load(positions + tokens, mask, other=0)
        dt, cumsum, decay_in, decay_out, decay_chunk = _decays(raw_dt, a, position, mask, CHUNK)
        attention = _dot(c, b.T) * _decay_matrix(cumsum, position, CHUNK) * dt[None, :]
        y = _dot(attention.to(x.dtype), x, _dot(c, state.to(x.dtype)) * decay_in[:, None] + d * x)
        offsets = tokens[:, None] * (HEADS * HEAD_DIM) + head * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :]
        tl.store(outputs + offsets, y, mask[:, None])
        state = _dot(b.T, (x * (dt * decay_out)[:, None]).to(x.dtype), state * decay_chunk)


@triton.jit
def _chunk_states(
    xbc: tl.tensor, dts: tl.tensor, dt_bias: tl.tensor, a_log: tl.tensor, d_skips: tl.tensor, positions: tl.tensor,
    segments: tl.tensor, grads: tl.tensor, states: tl.tensor, chunk_bounds: tl.tensor, STRIDE: tl.constexpr,
    HEADS: tl.constexpr, GROUPS: tl.constexpr, HEAD_DIM: tl.constexpr, STATE_DIM: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """Store each chunk's starting state or, with `reverse`, the gradient of its final state.

    The reverse scan is the same recurrence, with C in place of B and the gradient of y in place of x. A chunk's number
    is its first token // CHUNK plus its segment's index. `chunk_bounds` gets its first token and its segment's end.
    """
    head = tl.program_id(0)
    segment = tl.program_id(1)
    reverse = tl.program_id(2)
    start = tl.load(segments + segment)
    end = tl.load(segments + segment + 1)
    bias = tl.load(dt_bias + head).to(tl.float32)
    a = -tl.exp(tl.load(a_log + head).to(tl.float32))
    state = tl.zeros((STATE_DIM, HEAD_DIM), tl.float32)
    width: tl.constexpr = HEADS * HEAD_DIM + 2 * GROUPS * STATE_DIM
    bc_pointers = (
        xbc
        + HEADS * HEAD_DIM
        + (reverse * GROUPS + head // (HEADS // GROUPS)) * STATE_DIM
        + tl.arange(0, STATE_DIM)[None, :]
    )
    x_pointers = (grads if reverse else xbc) + head * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :]
    stride = HEADS * HEAD_DIM if reverse else width
    chunks = tl.cdiv(end - start, CHUNK)
    for done in range(chunks):
        first = start + tl.where(reverse == 1, chunks - 1 - done, done) * CHUNK
        tokens = (first + tl.arange(0, CHUNK)).to(tl.int64)
        chunk = first // CHUNK + segment
        mask = tokens < end
        x = tl.load(x_pointers + tokens[:, None] * stride, mask[:, None], other=0)
        b = tl.load(bc_pointers + tokens[:, None] * width, mask[:, None], other=0)
        raw_dt = tl.load(dts + tokens * STRIDE + head, mask, other=0).to(tl.float32) + bias
        position = tl.load(positions + tokens, mask, other=0)
        dt, _, decay_in, decay_out, decay_chunk = _decays(raw_dt, a, position, mask, CHUNK)
        tl.store(states + _state_offsets(chunk, HEADS, HEAD_DIM, STATE_DIM) + reverse * (STATE_DIM * HEAD_DIM), state)
        tl.store(chunk_bounds + 2 * chunk + reverse, tl.where(reverse == 1, end, first), head == 0)
        state = _dot(
            b.T, (x * tl.where(reverse == 1, decay_in, dt * decay_out)[:, None]).to(x.dtype), state * decay_chunk
        )


@triton.jit
def _backward(
    xbc: tl.tensor, dts: tl.tensor, dt_bias: tl.tensor, a_log: tl.tensor, d_skips: tl.tensor, positions: tl.tensor,
    chunk_bounds: tl.tensor, states: tl.tensor, grads: tl.tensor, grad_xbc: tl.tensor, grad_bc: tl.tensor,
    grad_dts: tl.tensor, partials: tl.tensor, STRIDE: tl.constexpr, HEADS: tl.constexpr, GROUPS: tl.constexpr,
    HEAD_DIM: tl.constexpr, STATE_DIM: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    head = tl.program_id(0)
    chunk = tl.program_id(1)
    index = tl.arange(0, CHUNK)
    first = tl.load(chunk_bounds + 2 * chunk)
    end = tl.load(chunk_bounds + 2 * chunk + 1)
    partial_pointers = partials + chunk * HEADS + head
    partial_stride = tl.num_programs(1) * HEADS
    # No chunk has this number.
    if first == end:
        tl.store(partial_pointers + partial_stride * tl.arange(0, 4), 0.0, tl.arange(0, 4) < 3)
        return
    bias = tl.load(dt_bias + head).to(tl.float32)
    d = tl.load(d_skips + head).to(tl.float32)
    a = -tl.exp(tl.load(a_log + head).to(tl.float32))
    tokens = (first + index).to(tl.int64)
    mask = tokens < end
    columns = head * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :]
    before = index[:, None] < index[None, :]
    x, b, c = _load_xbc(xbc, tokens, mask, HEADS, GROUPS, HEAD_DIM, STATE_DIM)
    grad = tl.load(grads + tokens[:, None] * (HEADS * HEAD_DIM) + columns, mask[:, None], other=0)
    raw_dt = tl.load(dts + tokens * STRIDE + head, mask, other=0).to(tl.float32) + bias
    position = tl.load(positions + tokens, mask, other=0)
    dt, cumsum, decay_in, decay_out, decay_chunk = _decays(raw_dt, a, position, mask, CHUNK)
    tl.store(partial_pointers + 2 * partial_stride, tl.sum(grad.to(tl.float32) * x))

    # A token's decay acts on every path from a write before it to a read from it on, or to the chunk's end. Each kind
    # of path is summed directly, since differences of cumulative sums would cancel. The first kind lies within the
    # chunk.
    decay_matrix = _decay_matrix(cumsum, position, CHUNK)
    scores = _dot(c, b.T)
    grad_scores = _dot(grad, x.T) * decay_matrix
    attention = (scores * decay_matrix * dt[None, :]).to(x.dtype)
    flows = grad_scores * scores
    grad_dt = tl.sum(flows, 0)
    grad_scores = (grad_scores * dt[None, :]).to(x.dtype)
    paths = _dot((flows * dt[None, :]).to(x.dtype), before.to(x.dtype))

    # The other kinds go through the state at the chunk's end, come from the state at its start, or do both.
    grad_state = tl.load(states + _state_offsets(chunk, HEADS, HEAD_DIM, STATE_DIM) + STATE_DIM * HEAD_DIM)
    written = _dot(b, grad_state) * decay_out[:, None]
    through_state = tl.sum(written * x, 1)
    grad_x = _dot(attention.T, grad, written * dt[:, None] + d * grad)
    tl.store(grad_xbc + tokens[:, None] * (HEADS * HEAD_DIM + 2 * GROUPS * STATE_DIM) + columns, grad_x, mask[:, None])
    state = tl.load(states + _state_offsets(chunk, HEADS, HEAD_DIM, STATE_DIM))
    from_state = tl.sum(_dot(c, state) * grad, 1) * decay_in
    grad_decay = tl.sum(tl.where(before, (through_state * dt)[:, None], paths + from_state[:, None]), 0)
    grad_decay += decay_chunk * tl.sum(grad_state.to(tl.float32) * state)
    grad_raw_dt = tl.where(mask, (grad_dt + through_state + grad_decay * a) * tl.sigmoid(raw_dt), 0)
    tl.store(grad_dts + tokens * STRIDE + head, grad_raw_dt, mask)
    tl.store(partial_pointers, tl.sum(grad_raw_dt))
    tl.store(partial_pointers + partial_stride, tl.sum(grad_decay * dt) * a)

    grad_b_pointers = grad_bc + (tokens[:, None] * (2 * HEADS) + head) * STATE_DIM + tl.arange(0, STATE_DIM)[None, :]
    tl.store(grad_b_pointers, _dot(grad_scores.T, c, _dot(x, grad_state.T) * (dt * decay_out)[:, None]), mask[:, None])
    grad_c = _dot(grad_scores, b, _dot(grad, state.T) * decay_in[:, None])
    tl.store(grad_b_pointers + HEADS * STATE_DIM, grad_c, mask[:, None])
