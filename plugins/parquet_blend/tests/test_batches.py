"""Batches, spelled out. test_bridge.py compares them with Bridge's."""

import pytest

ROW = ([10, 11, 12, 13, 20, 21, 22], [0, 1, 1, 1, 0, 1, 0], [0, 4])


def batch(dataset, *indices):
    collated = dataset.collate_fn([dataset[index] for index in indices])
    return {key: value.tolist() if hasattr(value, "tolist") else value for key, value in collated.items()}


def test_alignment_at_read_time_drops_no_token_and_learns_no_padding(start, foreign):
    found = batch(start(seq_length=12, multiple=4, packed_train_data_path=foreign("a.parquet", [ROW])).train, 0)
    assert found["tokens"] == [[10, 11, 12, 13, 20, 21, 22, 1, 1, 1, 1, 1]]
    assert found["labels"] == [[11, 12, 13, 1, 21, 22, 1, 1, 1, 1, 1, 1]]
    assert found["loss_mask"] == [[0, 1, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0]]
    assert (found["cu_seqlens_q"], found["cu_seqlens_q_padded"]) == ([[0, 4, 7, 7]], [[0, 4, 8, 12]])


def test_a_sequence_of_one_token_makes_no_empty_segment(start, foreign):
    path = foreign("a.parquet", [([9, 10, 11, 8], [1, 1, 0, 0], [0, 1, 3])])
    found = batch(start(seq_length=4, packed_train_data_path=path).train, 0)
    assert (found["tokens"], found["cu_seqlens_q"]) == ([[10, 1, 1, 1]], [[0, 1, 4]])


def test_padded_rows_hold_one_conversation_each(start, foreign):
    path = foreign("a.parquet", [ROW])
    train = start(steps=1, seq_length=4, enable_offline_packing=False, packed_train_data_path=path).train
    found = batch(train, *sorted(range(len(train)), key=lambda index: train[index]["input_ids"][0]))
    assert found == {
        "tokens": [[10, 11, 12, 1], [20, 21, 1, 1]],
        "labels": [[11, 12, 13, 1], [21, 22, 1, 1]],
        "loss_mask": [[0, 1, 1, 0], [0, 1, 0, 0]],
        "position_ids": [[0, 1, 2, 3]] * 2,
        "padding_mask": [[False, False, False, True], [False, False, True, True]],
        "attention_mask": None,
        "token_count": [3, 2],
    }


@pytest.mark.parametrize("offline", [True, False])
def test_stored_padding_is_not_counted_as_tokens(start, packed, offline):
    report, _ = packed([{"question": "a", "answer": "two"}], seq_length=64, pad_multiple=32)
    found = batch(start(enable_offline_packing=offline, packed_train_data_path=report.out).train, 0)
    assert found["padding_mask"][0].count(False) == report.tokens < 32
