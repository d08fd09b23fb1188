"""Mamba-2's chunked scan (SSD).

For each sample and head, with A = -exp(A_log) and a state S that starts at zero, each token computes

    S = exp(dt * A) * S + dt * B x.T
    y = S.T C + D * x

A row is cut into equal *pieces*, wherever its samples lie. A program takes one head through one piece, a chunk at a
time, with S in registers. Masks keep the samples apart, so they may start anywhere in a chunk. A first kernel sums what
each piece adds to the state, and from those sums a program gets the state at its own start.

The backward pass first scans in both directions, for each chunk's state and that state's gradient. It then computes all
chunks in parallel.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from megaplug_fast.kernels.triton import cards
from megaplug_fast.kernels.triton.sizes import cdiv
from megaplug_fast.rows import sm_count

_PROGRAMS_PER_SM = 4
_MIN_PIECE_CHUNKS = 4
"""With shorter pieces, a program would spend longer on the other pieces' sums than on its own tokens."""


class _Pieces(NamedTuple):
    chunks: int
    """Each piece but the last has this many."""
    sums: Tensor
    """This is the state that a piece would leave if it began from zero, for each of [heads, pieces, directions]."""
    decays: Tensor
    """A state that crosses the piece is multiplied by this. It is zero if a sample starts there."""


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
    groups: int
    head_dim: int

    def forward(self) -> Tensor:
        """Return y as [tokens, heads * head dim]."""
        y = self.xbc.new_empty(len(self.xbc), len(self.d_skip) * self.head_dim)
        pieces = self._sum_pieces(self.xbc, directions=1)
        _forward[pieces.decays.shape[:2]](*self._inputs, *pieces, y, **self._sizes)
        return y

    def backward(self, grad: Tensor, grad_dt: Tensor) -> tuple[Tensor, Tensor]:
        """Fill `grad_dt`, which has the strides of `dt`.

        Return the gradient of `xbc`, and the partial gradients of `dt_bias`, `a_log` and D as [3, chunks, heads].
        """
        heads = len(self.d_skip)
        inputs = self._inputs
        sizes = self._sizes
        tokens = len(grad)
        chunks = cdiv(tokens, sizes["CHUNK"])
        pieces = self._sum_pieces(grad, directions=2)
        states = grad.new_empty(chunks, heads, 2, sizes["STATE_DIM"], self.head_dim)
        _chunk_states[pieces.decays.shape](*inputs, *pieces, grad, states, **sizes)
        del pieces

        grad_xbc = torch.empty_like(self.xbc)
        partials = grad.new_empty(3, chunks, heads, dtype=torch.float32)
        # The heads of a group share B and C. Each writes its own gradients of them, and they are summed below.
        grad_bc = grad.new_empty(tokens, 2 * self.groups, heads // self.groups, sizes["STATE_DIM"])
        _backward[heads, chunks](*inputs, states, grad, grad_xbc, grad_bc, grad_dt, partials, **sizes)
        torch.sum(grad_bc, 2, out=grad_xbc[:, grad.size(1) :].unflatten(1, (2 * self.groups, -1)))
        return grad_xbc, partials

    def _sum_pieces(self, grad: Tensor, directions: int) -> _Pieces:
        """Only the second direction reads `grad`."""
        heads = len(self.d_skip)
        sizes = self._sizes
        chunks = cdiv(len(self.xbc), sizes["CHUNK"])
        most_pieces = max(_PROGRAMS_PER_SM * sm_count(grad.device) // heads, 1)
        piece_chunks = max(cdiv(chunks, most_pieces), _MIN_PIECE_CHUNKS)
        grid = (heads, cdiv(chunks, piece_chunks), directions)
        sums = grad.new_empty(*grid, sizes["STATE_DIM"], self.head_dim, dtype=torch.float32)
        pieces = _Pieces(piece_chunks, sums, sums.new_empty(grid))
        _piece_sums[grid](*self._inputs, *pieces, grad, **sizes)
        return pieces

    @property
    def _inputs(self) -> tuple[Tensor | int, ...]:
        return self.xbc, self.dt, self.dt_bias, self.a_log, self.d_skip, self.positions, len(self.xbc)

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
def _chunk_update(
    xbc: tl.tensor, dts: tl.tensor, positions: tl.tensor, xs: tl.tensor, bias: tl.tensor, a: tl.tensor,
    chunk: tl.tensor, length: tl.tensor, STRIDE: tl.constexpr, HEADS: tl.constexpr, GROUPS: tl.constexpr,
    HEAD_DIM: tl.constexpr, STATE_DIM: tl.constexpr, CHUNK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return B and x, with which the chunk turns a state S into decay * S + B.T @ x, and that decay.

    The second direction is the reverse scan, for the state's gradient. It is the same recurrence, with C in place of B
    and the gradient of y in place of x. So `xs` is `xbc` or that gradient.
    """
    head = tl.program_id(0)
    reverse = tl.program_id(2)
    width: tl.constexpr = HEADS * HEAD_DIM + 2 * GROUPS * STATE_DIM
    tokens = (chunk * CHUNK + tl.arange(0, CHUNK)).to(tl.int64)
    mask = tokens < length
    x_rows = xs + tokens[:, None] * (width - reverse * (2 * GROUPS * STATE_DIM))
    x = tl.load(x_rows + head * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :], mask[:, None], other=0)
    first_column = HEADS * HEAD_DIM + (reverse * GROUPS + head // (HEADS // GROUPS)) * STATE_DIM
    b = tl.load(xbc + tokens[:, None] * width + first_column + tl.arange(0, STATE_DIM)[None, :], mask[:, None], other=0)
    raw_dt = tl.load(dts + tokens * STRIDE + head, mask, other=0).to(tl.float32) + bias
    position = tl.load(positions + tokens, mask, other=0)
    dt, _, decay_in, decay_out, decay_chunk = _decays(raw_dt, a, position, mask, CHUNK)
    return b, (x * tl.where(reverse == 1, decay_in, dt * decay_out)[:, None]).to(x.dtype), decay_chunk


@triton.jit
def _own_chunks(piece_chunks: tl.tensor, length: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    """Return the first chunk of this program's piece, and the one after its last."""
    start = tl.program_id(1) * piece_chunks
    return start, tl.minimum(start + piece_chunks, tl.cdiv(length, CHUNK))


@triton.jit
def _piece_entry(piece: tl.tensor, HEAD_DIM: tl.constexpr, STATE_DIM: tl.constexpr) -> tl.tensor:
    """Locate a piece's decay and its sum, for this program's head and direction."""
    index = (tl.program_id(0) * tl.num_programs(1) + piece) * tl.num_programs(2) + tl.program_id(2)
    return index, (index * STATE_DIM + tl.arange(0, STATE_DIM)[:, None]) * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :]


@triton.jit(do_not_specialize=["length", "piece_chunks"])
def _piece_sums(
    xbc: tl.tensor, dts: tl.tensor, dt_bias: tl.tensor, a_log: tl.tensor, d_skips: tl.tensor, positions: tl.tensor,
    length: tl.tensor, piece_chunks: tl.tensor, sums: tl.tensor, decays: tl.tensor, grads: tl.tensor,
    STRIDE: tl.constexpr, HEADS: tl.constexpr, GROUPS: tl.constexpr, HEAD_DIM: tl.constexpr, STATE_DIM: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """Walk against the scan's direction, and stop at a sample's boundary, since nothing beyond it counts."""
    reverse = tl.program_id(2)
    start, end = _own_chunks(piece_chunks, length, CHUNK)
    bias = tl.load(dt_bias + tl.program_id(0)).to(tl.float32)
    a = -tl.exp(tl.load(a_log + tl.program_id(0)).to(tl.float32))
    xs = grads if reverse else xbc
    total = tl.zeros((STATE_DIM, HEAD_DIM), tl.float32)
    decay = tl.full((), 1, tl.float32)
    chunk = tl.where(reverse == 1, start, end - 1)
    while (decay != 0) & (start <= chunk) & (chunk < end):
        b, x, decay_chunk = _chunk_update(
            xbc, dts, positions, xs, bias, a, chunk, length, STRIDE, HEADS, GROUPS, HEAD_DIM, STATE_DIM, CHUNK
        )
        total += decay * _dot(b.T, x)
        decay *= decay_chunk
        chunk += 2 * reverse - 1
    index, offsets = _piece_entry(tl.program_id(1), HEAD_DIM, STATE_DIM)
    tl.store(decays + index, decay)
    tl.store(sums + offsets, total)


@triton.jit
def _incoming_state(sums: tl.tensor, decays: tl.tensor, HEAD_DIM: tl.constexpr, STATE_DIM: tl.constexpr) -> tl.tensor:
    """Add up the pieces that come before this one in the scan's direction, from the nearest on."""
    step = 2 * tl.program_id(2) - 1
    state = tl.zeros((STATE_DIM, HEAD_DIM), tl.float32)
    decay = tl.full((), 1, tl.float32)
    piece = tl.program_id(1) + step
    while (decay != 0) & (piece >= 0) & (piece < tl.num_programs(1)):
        index, offsets = _piece_entry(piece, HEAD_DIM, STATE_DIM)
        state += decay * tl.load(sums + offsets)
        decay *= tl.load(decays + index)
        piece += step
    return state


@triton.jit(do_not_specialize=["length", "piece_chunks"])
def _forward(
    xbc: tl.tensor, dts: tl.tensor, dt_bias: tl.tensor, a_log: tl.tensor, d_skips: tl.tensor, positions: tl.tensor,
    length: tl.tensor, piece_chunks: tl.tensor, sums: tl.tensor, decays: tl.tensor, outputs: tl.tensor,
    STRIDE: tl.constexpr, HEADS: tl.constexpr, GROUPS: tl.constexpr, HEAD_DIM: tl.constexpr, STATE_DIM: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    head = tl.program_id(0)
    start, end = _own_chunks(piece_chunks, length, CHUNK)
    bias = tl.load(dt_bias + head).to(tl.float32)
    d = tl.load(d_skips + head).to(tl.float32)
    a = -tl.exp(tl.load(a_log + head).to(tl.float32))
    state = _incoming_state(sums, decays, HEAD_DIM, STATE_DIM)
    for chunk in range(start, end):
        tokens = (chunk * CHUNK + tl.arange(0, CHUNK)).to(tl.int64)
        mask = tokens < length
        x, b, c = _load_xbc(xbc, tokens, mask, HEADS, GROUPS, HEAD_DIM, STATE_DIM)
        raw_dt = tl.load(dts + tokens * STRIDE + head, mask, other=0).to(tl.float32) + bias
        position = tl.load(positions + tokens, mask, other=0)
        dt, cumsum, decay_in, decay_out, decay_chunk = _decays(raw_dt, a, position, mask, CHUNK)
        attention = _dot(c, b.T) * _decay_matrix(cumsum, position, CHUNK) * dt[None, :]
        y = _dot(attention.to(x.dtype), x, _dot(c, state.to(x.dtype)) * decay_in[:, None] + d * x)
        offsets = tokens[:, None] * (HEADS * HEAD_DIM) + head * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :]
        tl.store(outputs + offsets, y, mask[:, None])
        state = _dot(b.T, (x * (dt * decay_out)[:, None]).to(x.dtype), state * decay_chunk)


@triton.jit(do_not_specialize=["length", "piece_chunks"])
def _chunk_states(
    xbc: tl.tensor, dts: tl.tensor, dt_bias: tl.tensor, a_log: tl.tensor, d_skips: tl.tensor, positions: tl.tensor,
    length: tl.tensor, piece_chunks: tl.tensor, sums: tl.tensor, decays: tl.tensor, grads: tl.tensor, states: tl.tensor,
    STRIDE: tl.constexpr, HEADS: tl.constexpr, GROUPS: tl.constexpr, HEAD_DIM: tl.constexpr, STATE_DIM: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """Store each chunk's starting state or, in the reverse direction, the gradient of its final state."""
    reverse = tl.program_id(2)
    start, end = _own_chunks(piece_chunks, length, CHUNK)
    bias = tl.load(dt_bias + tl.program_id(0)).to(tl.float32)
    a = -tl.exp(tl.load(a_log + tl.program_id(0)).to(tl.float32))
    xs = grads if reverse else xbc
    state = _incoming_state(sums, decays, HEAD_DIM, STATE_DIM)
    for done in range(end - start):
        chunk = tl.where(reverse == 1, end - 1 - done, start + done)
        b, x, decay_chunk = _chunk_update(
            xbc, dts, positions, xs, bias, a, chunk, length, STRIDE, HEADS, GROUPS, HEAD_DIM, STATE_DIM, CHUNK
        )
        tl.store(states + _state_offsets(chunk, HEADS, HEAD_DIM, STATE_DIM) + reverse * (STATE_DIM * HEAD_DIM), state)
        state = _dot(b.T, x, state * decay_chunk)


@triton.jit(do_not_specialize=["length"])
def _backward(
    xbc: tl.tensor, dts: tl.tensor, dt_bias: tl.tensor, a_log: tl.tensor, d_skips: tl.tensor, positions: tl.tensor,
    length: tl.tensor, states: tl.tensor, grads: tl.tensor, grad_xbc: tl.tensor, grad_bc: tl.tensor,
    grad_dts: tl.tensor, partials: tl.tensor, STRIDE: tl.constexpr, HEADS: tl.constexpr, GROUPS: tl.constexpr,
    HEAD_DIM: tl.constexpr, STATE_DIM: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    head = tl.program_id(0)
    chunk = tl.program_id(1)
    index = tl.arange(0, CHUNK)
    partial_pointers = partials + chunk * HEADS + head
    partial_stride = tl.num_programs(1) * HEADS
    bias = tl.load(dt_bias + head).to(tl.float32)
    d = tl.load(d_skips + head).to(tl.float32)
    a = -tl.exp(tl.load(a_log + head).to(tl.float32))
    tokens = (chunk * CHUNK + index).to(tl.int64)
    mask = tokens < length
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
