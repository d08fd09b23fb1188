"""A row's boundaries, as the kernels get them."""

from itertools import accumulate, pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megaplug_fast.rows import SHORT_SAMPLE, Row


def row(lengths, tokens=None, filled=None):
    blanks = [range(filled, sum(lengths))] if filled else []
    return Row(torch.tensor([0, *accumulate(lengths)]), tokens or sum(lengths), torch.device("cpu"), blanks)


def test_empty_samples_go_and_uncovered_tokens_become_a_sample():
    found = row([0, 2, 0, 3, 0], tokens=7)
    assert found.cu_seqlens.tolist() == [0, 2, 5, 7] and found.max_seqlen == 3
    assert found.positions.tolist() == [0, 1, 0, 1, 2, 0, 1] and found.sample_ids.tolist() == [0, 0, 1, 1, 1, 2, 2]


@pytest.mark.parametrize(("filled", "longest"), [(700, 400), (None, 7492)])
def test_known_padding_does_not_make_a_row_long(filled, longest):
    found = row([300, 400, 7492], filled=filled)
    assert found.max_seqlen == longest and found.cu_seqlens.tolist()[:3] == [0, 300, 700]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.integers(1, SHORT_SAMPLE), min_size=1, max_size=60), st.integers(1, 9))
def test_joined_runs_cut_only_between_samples_and_are_even(lengths, count):
    whole = row(lengths)
    ends = whole.coalesced(count).cu_seqlens.tolist()
    assert set(ends) <= set(whole.cu_seqlens.tolist()) and (ends[0], ends[-1]) == (0, sum(lengths))
    assert len(ends) - 1 <= count
    assert max(b - a for a, b in pairwise(ends)) <= sum(lengths) / count + max(lengths) + 64


def test_a_row_with_a_long_sample_is_not_joined():
    assert row([5, 5, 5, SHORT_SAMPLE + 1]).coalesced(2).cu_seqlens.tolist() == [0, 5, 10, 15, SHORT_SAMPLE + 16]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.integers(1, 300), min_size=1, max_size=9), st.integers(0, 5))
def test_the_chunks_have_a_fixed_shape_and_list_each_real_one(lengths, spare):
    count = len(lengths) + spare
    cu_seqlens, offsets, indices = row(lengths).chunks(count)
    real = [[segment, index] for segment, length in enumerate(lengths) for index, _ in enumerate(range(0, length, 64))]
    assert cu_seqlens.diff().tolist() == lengths + [0] * spare
    assert offsets.tolist() == [sum(segment < each for segment, _ in real) for each in range(count + 1)]
    assert len(indices) == sum(lengths) // 64 + count >= len(real)
    assert indices.tolist() == real + real[-1:] * (len(indices) - len(real))
