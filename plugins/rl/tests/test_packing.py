"""How a step's answers are dealt to rows and ranks."""

import random

import pytest

from megaplug_rl.training.packing import PackedRows, Sample


def answers(prompts, count=8):
    generator = random.Random(0)
    scales = [generator.randint(10, 400) for _ in range(prompts)]
    return [
        Sample([prompt + 1] * 20, [1] * generator.randint(scale // 2, scale))
        for prompt, scale in enumerate(scales)
        for _ in range(count)
    ]


def prompts_in(row):
    starts = row["cu_seqlens_q"][0, :-1].long()
    return [token for token in row["tokens"][0, starts].tolist() if token]


@pytest.mark.parametrize(
    ("prompts", "count", "dp_size"), [(32, 32, 1), (32, 32, 4), (8, 16, 8), (9, 14, 2), (1, 12, 4)]
)
def test_every_answer_is_in_one_row_and_the_ranks_get_about_equal_tokens(prompts, count, dp_size):
    samples = answers(prompts)
    rows = PackedRows(samples, count, dp_size, seq_length=4096, multiple=1, is_full=False)
    found = [prompts_in(rows[index]) for index in range(count)]
    assert sorted(prompt for row in found for prompt in row) == [sample.prompt[0] for sample in samples]
    assert max(map(len, found)) == -(-len(samples) // count)
    tokens = [
        sum(int(rows[index]["loss_mask"].sum()) for index in range(rank, count, dp_size)) for rank in range(dp_size)
    ]
    assert sum(tokens) == sum(len(sample.answer) for sample in samples)
    assert max(tokens) < 1.1 * sum(tokens) / dp_size


def test_the_rows_that_run_at_one_time_have_one_length():
    rows = PackedRows(answers(16), 16, 4, seq_length=4096, multiple=1, is_full=False)
    widths = [{rows[start + rank]["tokens"].size(1) for rank in range(4)} for start in range(0, 16, 4)]
    assert all(len(each) == 1 for each in widths) and len(set.union(*widths)) == 4


@pytest.mark.parametrize("dp_size", [1, 4])
def test_a_prompts_answers_go_to_consecutive_rows_of_one_rank(dp_size):
    rows = PackedRows(answers(16), 32, dp_size, seq_length=4096, multiple=1, is_full=False)
    for rank in range(dp_size):
        own = [prompts_in(rows[index]) for index in range(rank, 32, dp_size)]
        assert all(len({*first, *second}) == 1 for first, second in zip(own[::2], own[1::2], strict=True))
